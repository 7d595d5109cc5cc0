"""From settings to a task, a model and an optimiser."""

import dataclasses
import functools
import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trace_analysis.signals.imports import import_function
from trace_data import (
    FRAMES,
    Sentence,
    Task,
    alchemy_task,
    generate_corpus,
    generate_episodes,
    language_task,
    read_corpus,
    read_episodes,
)
from trace_data.absynth.frames import read_frames
from trace_data.alchemy.episodes import KINDS, Episodes
from trace_data.corpus import SPLIT_NAMES
from trace_data.corpus_readers import Files
from trace_data.induction import induction_task
from trace_data.task import at_last_position
from trace_data.token_ids import holds_ids, ids_task
from trace_jax import Model
from trace_jax.errors import require, unknown
from trace_jax.models.transformer import transformer
from trace_jax.training.optimiser import OptimiserConfig, clipped, learning_rate, named_optimiser
from trace_launch import pretrained
from trace_launch.config import Config, DataConfig, listed

_TASKS = ("absynth", "induction", *KINDS)
_RATE_FLAGS = ("learning_rate", "warmup_steps", "schedule", "decay_steps", "final_learning_rate")


def source_of(data: DataConfig) -> str:
    """`own`, `alchemy`, `induction` or `language`."""
    given = [
        flag
        for flag, on in (
            ("--corpus", data.corpus),
            ("--episodes", data.episodes),
            ("--task", ":" in data.task),
        )
        if on
    ]
    require(len(given) < 2, f"Give only one of {' and '.join(given)}.")
    if ":" in data.task:
        return "own"
    if data.task not in _TASKS:
        raise unknown("task", data.task, _TASKS)
    if data.task == "induction" and not given:
        return "induction"
    return "alchemy" if data.episodes or (data.task in KINDS and not data.corpus) else "language"


def corpus_files(text: str) -> Files:
    """From files with commas between them, each perhaps after its split, as in `val=FILE`."""
    items = [text] if Path(text).expanduser().is_file() else listed(text)
    by_split: dict[str, list[str]] = {}
    for item in items:
        split, _, file = item.partition("=")
        if split in SPLIT_NAMES and file:
            by_split.setdefault(split, []).append(file)
    require(
        sum(map(len, by_split.values())) in (0, len(items)),
        "Name the split of every --corpus file, as in --corpus=train=FILE, or of none.",
    )
    return by_split or items


def build_sentences(data: DataConfig) -> list[Sentence]:
    how = {"format": data.corpus_format, "text_column": data.text_column, "tokens": data.tokens}
    if data.corpus:
        return read_corpus(corpus_files(data.corpus), **how)
    require(not any(how.values()), "--corpus_format, --text_column and --tokens need a --corpus.")
    frames = read_frames(data.frames) if data.frames else FRAMES
    return generate_corpus(data.sentences, lexicon=data.lexicon, frames=frames, seed=data.data_seed)


def build_episodes(data: DataConfig) -> tuple[Episodes, Episodes]:
    if not data.episodes:
        return generate_episodes(data.task, data.hops, seed=data.data_seed)
    paths = listed(data.episodes)
    require(len(paths) == 2, f"--episodes takes two files, as TRAIN,VAL; it got {len(paths)}.")
    return read_episodes(paths[0]), read_episodes(paths[1])


def _corpus_name(data: DataConfig) -> str:
    return ", ".join(Path(file).name for file in listed(data.corpus))


def reads_words(config: Config) -> bool:
    """Whether text gets a vocabulary of its own, and not a tokenizer's or ready-made ids."""
    ids = config.data.corpus and holds_ids(corpus_files(config.data.corpus))
    return not (ids or config.data.tokenizer or pretrained.is_pretrained(config.run))


def _token_task(config: Config) -> Task:
    data = config.data
    require(
        data.corpus,
        "This model needs text to be measured on. Give --corpus=FILE, or your own --task.",
    )
    name = _corpus_name(data)
    if holds_ids(files := corpus_files(data.corpus)):
        usual = pretrained.default_window(config.run)
        return ids_task(files, window=data.window, usual=usual, seed=data.data_seed, name=name)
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
