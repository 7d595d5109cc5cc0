"""From settings to a task, a model and an optimiser, which may be Hugging Face's or a user's."""

import dataclasses
import functools
import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trace_analysis.signals.registry import import_function
from trace_data import (
    Sentence,
    Task,
    alchemy_task,
    language_task,
    subword_task,
)
from trace_data.task import at_last_position
from trace_data.token_ids import WINDOW, holds_ids, ids_task, induction_task
from trace_data.tokenizer import FILES, load_tokenizer
from trace_experiments.spec import listed
from trace_jax import Model, from_pretrained
from trace_jax.checkpoints import huggingface
from trace_jax.errors import TraceError, require
from trace_jax.models.huggingface import PretrainedModel
from trace_jax.models.transformer import transformer
from trace_jax.training.optimiser import clipped, learning_rate, named_optimiser
from trace_jax.training.recipe import OptimiserConfig
from trace_launch.config import Config, DataConfig, RunConfig
from trace_launch.data import (
    build_episodes,
    build_sentences,
    corpus_files,
    refuse_adapters,
    source_of,
)

_RATE_FLAGS = ("learning_rate", "warmup_steps", "schedule", "decay_steps", "final_learning_rate")


def _last_revision(run: RunConfig) -> str:
    return "".join(listed(run.revisions)[-1:]).partition("=")[0]


def is_pretrained(run: RunConfig) -> bool:
    """Whether the checkpoints say which model they are of, and no other was named."""
    if run.model or not run.checkpoints:
        return False
    source = huggingface.located(run.checkpoints)
    if isinstance(source, Path):
        refuse_adapters(source)
    return isinstance(source, str) or huggingface.config_of(source) is not None


def _pretrained_model(run: RunConfig) -> Model:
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


def _tokenizer_source(config: Config) -> huggingface.Source:
    return huggingface.located(config.data.tokenizer or config.run.checkpoints)


def _tokenizer_file(config: Config) -> Path | None:
    """The one that was named, or else the checkpoints' own."""
    given = config.data.tokenizer
    if not (given or config.run.checkpoints):
        return None
    source = _tokenizer_source(config)
    if given and isinstance(source, Path) and source.is_file():
        return source
    revision = "" if given else _last_revision(config.run)
    # Asking for the others brings them to lie beside the first, where they are read.
    found, *_ = [huggingface.beside_weights(source, name, revision) for name in FILES]
    return found


def _start_tokens(config: Config) -> list[int]:
    """What the tokenizer, if there is one, puts before every text."""
    return load_tokenizer(file).start if (file := _tokenizer_file(config)) else []


def _default_window(run: RunConfig) -> int:
    model = _pretrained_model(run) if is_pretrained(run) else None
    return min(WINDOW, model.architecture.context) if isinstance(model, PretrainedModel) else WINDOW


def _subwords_of(sentences: list[Sentence], config: Config, name: str) -> Task:
    data, tokenizer = config.data, _tokenizer_file(config)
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
        window=data.window or _default_window(config.run),
        seed=data.data_seed,
        name=name,
        max_examples=data.max_examples,
    )


def _corpus_name(data: DataConfig) -> str:
    return ", ".join(Path(file).name for file in listed(data.corpus))


def reads_words(config: Config) -> bool:
    """Whether text gets a vocabulary of its own, and not a tokenizer's or ready-made ids."""
    data = config.data
    if data.tokenizer or (data.corpus and holds_ids(corpus_files(data.corpus))):
        return False
    return not (is_pretrained(config.run) or _tokenizer_file(config))


def _token_task(config: Config) -> Task:
    data = config.data
    require(
        data.corpus,
        "This model needs text to be measured on. Give --corpus=FILE, or your own --task.",
    )
    name = _corpus_name(data)
    if holds_ids(files := corpus_files(data.corpus)):
        return ids_task(
            files,
            window=data.window,
            usual=_default_window(config.run),
            start=functools.partial(_start_tokens, config),
            max_examples=data.max_examples,
            seed=data.data_seed,
            name=name,
        )
    # Words are only what labels are given to, so text without spaces needs no splitting.
    sentences = build_sentences(dataclasses.replace(data, tokens="words"))
    return _subwords_of(sentences, config, name)


def build_task(config: Config) -> Task:
    data = config.data
    if source_of(data) == "induction":
        return induction_task(data.sentences, data.data_seed)
    if source_of(data) != "own" and not reads_words(config):
        return _token_task(config)
    require(
        not data.window, "--window needs a --tokenizer or token ids. For words, use --max_words."
    )
    require(not data.max_examples, "--max_examples needs a --tokenizer or token ids.")
    if source_of(data) == "alchemy":
        return alchemy_task(
            *build_episodes(data), encoding=data.encoding, support_order=data.support_order
        )
    if source_of(data) == "language":
        return language_task(
            build_sentences(data),
            objective=data.objective,
            max_words=data.max_words,
            max_vocabulary=data.max_vocabulary,
            seed=data.data_seed,
            name=_corpus_name(data) or "ABSynth",
        )
    task = import_function(data.task)()
    require(
        isinstance(task, Task),
        f"{data.task} must return a trace_data.Task, not {type(task).__name__}.",
    )
    if config.run.model or is_pretrained(config.run):
        return task
    require(
        task.vocabulary
        and task.classes
        and getattr(task.splits["train"].inputs, "ndim", 0) in (2, 3),
        "The built-in transformer needs token ids [examples, positions] and integer targets. "
        "For this task, give your own --model.",
    )
    return at_last_position(task) if task.splits["train"].weights.ndim == 1 else task


def build_model(config: Config, task: Task) -> Model:
    if is_pretrained(config.run):
        return _pretrained_model(config.run)
    if not config.run.model:
        return transformer(config.transformer, task.vocabulary, task.classes)
    function = import_function(config.run.model)
    model: Any = None if inspect.isclass(function) else function(task)
    require(
        isinstance(model, Model),
        f"{config.run.model} must be a function from the task to a trace_jax.Model. Wrap your "
        "network with trace_jax.from_linen, from_nnx or from_function.",
    )
    return model


def build_optimiser(recipe: OptimiserConfig, given: Collection[str]) -> Any:
    """Your function gets the schedule of rates if it takes an argument, and `weight_decay` by name.

    A flag among `given` that it could not receive is refused, so that none is quietly ignored.
    """
    if recipe.is_named:
        return named_optimiser(recipe)
    found = import_function(recipe.optimiser)
    takes = inspect.signature(found).parameters if callable(found) else {}
    takes_rate = bool(takes.keys() - {"weight_decay"})
    unread = [flag for flag in _RATE_FLAGS if flag in given and not takes_rate]
    if recipe.weight_decay and "weight_decay" not in takes:
        unread.append("weight_decay")
    require(
        not unread,
        f"{recipe.optimiser} would ignore --{' and --'.join(unread)}. Leave that out, or make it a "
        "function of (learning_rate, weight_decay).",
    )
    if callable(found):
        rate = [functools.partial(learning_rate, recipe)] if takes_rate else []
        found = found(
            *rate, **{"weight_decay": recipe.weight_decay} if "weight_decay" in takes else {}
        )
    require(
        hasattr(found, "init") and hasattr(found, "update"),
        f"{recipe.optimiser} must give an optax transformation, not {type(found).__name__}.",
    )
    return clipped(recipe, found)
