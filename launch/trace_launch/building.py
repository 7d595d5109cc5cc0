"""From settings to a task, a model and an optimiser."""

import dataclasses
import functools
import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trace_analysis.signals.imports import import_function
from trace_data import (
    Task,
    alchemy_task,
    language_task,
)
from trace_data.induction import induction_task
from trace_data.task import at_last_position
from trace_data.token_ids import holds_ids, ids_task
from trace_jax import Model
from trace_jax.errors import require
from trace_jax.models.transformer import transformer
from trace_jax.training.optimiser import clipped, learning_rate, named_optimiser
from trace_jax.training.recipe import OptimiserConfig
from trace_launch import pretrained
from trace_launch.config import Config, DataConfig, listed
from trace_launch.data_sources import build_episodes, build_sentences, corpus_files, source_of

_RATE_FLAGS = ("learning_rate", "warmup_steps", "schedule", "decay_steps", "final_learning_rate")


def _corpus_name(data: DataConfig) -> str:
    return ", ".join(Path(file).name for file in listed(data.corpus))


def reads_words(config: Config) -> bool:
    """Whether text gets a vocabulary of its own, and not a tokenizer's or ready-made ids."""
    data = config.data
    if data.tokenizer or (data.corpus and holds_ids(corpus_files(data.corpus))):
        return False
    return not (pretrained.is_pretrained(config.run) or pretrained.tokenizer_file(config))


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
            usual=pretrained.default_window(config.run),
            start=functools.partial(pretrained.start_tokens, config),
            max_examples=data.max_examples,
            seed=data.data_seed,
            name=name,
        )
    # Words are only what labels are given to, so text without spaces needs no splitting.
    sentences = build_sentences(dataclasses.replace(data, tokens="words"))
    return pretrained.subwords_of(sentences, config, name)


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
    if config.run.model or pretrained.is_pretrained(config.run):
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
    if pretrained.is_pretrained(config.run):
        return pretrained.pretrained_model(config.run)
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
    unread += ["weight_decay"] * bool(recipe.weight_decay and "weight_decay" not in takes)
    require(
        not unread,
        f"{recipe.optimiser} would ignore --{' and --'.join(unread)}. Leave that out, or make it a "
        "function of (learning_rate, weight_decay).",
    )
    if callable(found):
        rate = [functools.partial(learning_rate, recipe)] * takes_rate
        found = found(
            *rate, **{"weight_decay": recipe.weight_decay} if "weight_decay" in takes else {}
        )
    require(
        hasattr(found, "init") and hasattr(found, "update"),
        f"{recipe.optimiser} must give an optax transformation, not {type(found).__name__}.",
    )
    return clipped(recipe, found)
