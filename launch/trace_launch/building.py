"""From settings to a task, a model and an optimiser, which may be Hugging Face's or a user's."""

import dataclasses
import functools
import inspect
from collections.abc import Collection
from typing import Any

from trace_analysis.signals.registry import import_function
from trace_data import Task, alchemy_task
from trace_data.diaries import diaries_task
from trace_data.task import at_last_position
from trace_data.token_ids import induction_task
from trace_jax import Model
from trace_jax.errors import require
from trace_jax.models.model import profile_of
from trace_jax.models.transformer import transformer
from trace_jax.training.optimiser import clipped, learning_rate, named_optimiser
from trace_jax.training.recipe import OptimiserConfig
from trace_launch.config import Config
from trace_launch.data import build_episodes, source_of
from trace_launch.pretrained import (
    is_pretrained,
    pretrained_model,
    reads_words,
    token_task,
    words_task,
)

_GENERATORS = {"diaries": diaries_task, "induction": induction_task}
_RATE_FLAGS = ("learning_rate", "warmup_steps", "schedule", "decay_steps", "final_learning_rate")


def with_model_noted(task: Task, model: Model) -> Task:
    """No setting of a run describes a pretrained model, so its report's notes do."""
    if (profile := profile_of(model)) is None:
        return task
    return dataclasses.replace(task, notes=list(dict.fromkeys([profile.description, *task.notes])))


def build_task(config: Config, streams: bool = True) -> Task:
    data = config.data
    if generate := _GENERATORS.get(source_of(data)):
        return generate(data.sentences, data.data_seed)
    if source_of(data) != "own" and not reads_words(config):
        return token_task(config, streams)
    require(
        not data.window, "--window needs a --tokenizer or token ids. For words, use --max_words."
    )
    require(not data.max_examples, "--max_examples needs a --tokenizer or token ids.")
    if source_of(data) == "alchemy":
        return alchemy_task(
            *build_episodes(data), encoding=data.encoding, support_order=data.support_order
        )
    if source_of(data) == "language":
        return words_task(data)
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
        return pretrained_model(config.run)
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
