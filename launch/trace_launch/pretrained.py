"""The command line's way to a Hugging Face model: its config, its tokenizer and its text."""

import dataclasses
from pathlib import Path

from trace_data import Sentence, Task, subword_task
from trace_data.tokenizer import FILES, load_tokenizer
from trace_data.windows import WINDOW
from trace_jax import Model, from_pretrained
from trace_jax.checkpoints import sources
from trace_jax.errors import TraceError, require
from trace_jax.models.pretrained.model import PretrainedModel
from trace_launch.config import Config, RunConfig, listed
from trace_launch.early_checks import refuse_adapters


def _last_revision(run: RunConfig) -> str:
    return "".join(listed(run.revisions)[-1:]).partition("=")[0]


def is_pretrained(run: RunConfig) -> bool:
    """Whether the checkpoints say which model they are of, and no other was named."""
    if run.model or not run.checkpoints:
        return False
    source = sources.located(run.checkpoints)
    if isinstance(source, Path):
        refuse_adapters(source)
    return isinstance(source, str) or sources.config_of(source) is not None


def pretrained_model(run: RunConfig) -> Model:
    ignored = listed(run.ignore_options)
    return from_pretrained(run.checkpoints, revision=_last_revision(run), ignore_options=ignored)


def with_model_noted(task: Task, model: Model) -> Task:
    """No setting of a run describes a pretrained model, so its report's notes do."""
    if not isinstance(model, PretrainedModel):
        return task
    arch = model.architecture
    sizes = f"{arch.layers} layers of width {arch.width:,} and {arch.heads} heads"
    note = f"The model is {arch.family}, with {sizes}."
    return dataclasses.replace(task, notes=list(dict.fromkeys([note, *task.notes])))


def _tokenizer_source(config: Config) -> sources.Source:
    return sources.located(config.data.tokenizer or config.run.checkpoints)


def tokenizer_file(config: Config) -> Path | None:
    """The one that was named, or else the checkpoints' own."""
    given = config.data.tokenizer
    if not (given or config.run.checkpoints):
        return None
    source = _tokenizer_source(config)
    if given and isinstance(source, Path) and source.is_file():
        return source
    revision = "" if given else _last_revision(config.run)
    # Asking for the others brings them to lie beside the first, where they are read.
    found, *_ = [sources.beside_weights(source, name, revision) for name in FILES]
    return found


def start_tokens(config: Config) -> list[int]:
    """What the tokenizer, if there is one, puts before every text."""
    return load_tokenizer(file).start if (file := tokenizer_file(config)) else []


def default_window(run: RunConfig) -> int:
    model = pretrained_model(run) if is_pretrained(run) else None
    return min(WINDOW, model.architecture.context) if isinstance(model, PretrainedModel) else WINDOW


def subwords_of(sentences: list[Sentence], config: Config, name: str) -> Task:
    data, tokenizer = config.data, tokenizer_file(config)
    if tokenizer is None:
        raise TraceError(
            f"{_tokenizer_source(config)} has no tokenizer.json. Give the model's tokenizer, as "
            "--tokenizer=FOLDER or --tokenizer=hf://ORG/NAME, or token ids as --corpus=ids.npy."
        )
    unwritten = [word for sentence in sentences if not sentence.text for word in sentence.tokens]
    require(
        not (unwritten and all(map(str.isdecimal, unwritten))),
        f"{name} holds lists of numbers, which a tokenizer would read as digits. If they are token "
        "ids, save them with numpy.save, as --corpus=ids.npy. If they are text, give it as `text`.",
    )
    return subword_task(
        sentences,
        tokenizer,
        window=data.window or default_window(config.run),
        seed=data.data_seed,
        name=name,
        max_examples=data.max_examples,
    )
