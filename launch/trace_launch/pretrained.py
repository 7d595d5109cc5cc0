"""The command line's way to a Hugging Face model: its config, its tokenizer and its text."""

import dataclasses
from pathlib import Path

from trace_data import Sentence, Task, subword_task
from trace_data.token_ids import WINDOW
from trace_jax import Model, from_pretrained
from trace_jax.checkpoints import sources
from trace_jax.errors import require
from trace_jax.models.pretrained.model import PretrainedModel
from trace_launch.config import Config, RunConfig, listed

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def _last_revision(run: RunConfig) -> str:
    return "".join(listed(run.revisions)[-1:]).partition("=")[0]


def is_pretrained(run: RunConfig) -> bool:
    """Whether the checkpoints say which model they are of, and no other was named."""
    if run.model or not run.checkpoints:
        return False
    source = sources.located(run.checkpoints)
    require(
        isinstance(source, str) or not sources.beside_weights(source, "adapter_config.json"),
        f"{source} holds PEFT adapters, not whole models. Merge each into its base model with "
        "merge_and_unload, and save that.",
    )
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


def _tokenizer_file(config: Config) -> Path:
    given = config.data.tokenizer
    source = sources.located(given or config.run.checkpoints)
    if isinstance(source, Path) and source.is_file():
        return source
    revision = "" if given else _last_revision(config.run)
    # Asking for the others brings them to lie beside the first, where they are read.
    found, *_ = [sources.beside_weights(source, name, revision) for name in _TOKENIZER_FILES]
    require(
        found,
        f"{source} has no tokenizer.json. Give the model's tokenizer, as --tokenizer=FOLDER or "
        "--tokenizer=hf://ORG/NAME, or token ids as --corpus=ids.npy.",
    )
    return found or Path()


def default_window(run: RunConfig) -> int:
    model = pretrained_model(run) if is_pretrained(run) else None
    return min(WINDOW, model.architecture.context) if isinstance(model, PretrainedModel) else WINDOW


def subwords_of(sentences: list[Sentence], config: Config, name: str) -> Task:
    window = config.data.window or default_window(config.run)
    tokenizer, seed = _tokenizer_file(config), config.data.data_seed
    return subword_task(sentences, tokenizer, window=window, seed=seed, name=name)
