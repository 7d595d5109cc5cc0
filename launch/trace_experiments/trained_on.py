"""The examples that a run was trained on, read as its trainer read them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trace_data import Split, TrainingData, read_training_data, training_data_of
from trace_experiments.experiment import Experiment
from trace_experiments.spec import DataFile
from trace_jax.checkpoints.trainer_settings import settings_of
from trace_jax.errors import local_path, require
from trace_jax.models.model import profile_of
from trace_jax.training.resuming import likeliest_reading

OWN_SPLIT = "train"  # in place of a file
_COMPARED_RECORDS = 256
_TOKENS = {"all": "every token", "answers": "only the answers"}


class Reader(Protocol):
    def __call__(
        self, path: Path, *, scored: str | None, window: int | None, columns: Mapping[str, str]
    ) -> TrainingData: ...


def _columns(file: DataFile) -> dict[str, str]:
    pairs = [item.partition("=") for item in file.data_columns]
    require(all(column for *_, column in pairs), "Give data_columns as prompt=COLUMN.")
    return {role: column for role, _, column in pairs}


def _sample(data: TrainingData) -> Split:
    places = np.random.default_rng(0).permutation(len(data))[:_COMPARED_RECORDS]
    return data.take(places).split


def read_file(experiment: Experiment, file: DataFile, read: Reader) -> TrainingData:
    """What the user does not say comes from the Trainer's arguments, or else from its log."""
    task, path = experiment.study.task, local_path(file.data)
    if file.data == OWN_SPLIT and not path.is_file():
        return training_data_of(task.splits["train"], task)
    trajectory = experiment.checkpoints
    require(
        trajectory is not None or not (file.scored or file.max_length),
        "trace-jax trained this run, so it knows how the data were read. Leave out `scored` and "
        "`max_length`.",
    )
    settings = None if trajectory is None else settings_of(trajectory)
    window = file.max_length or (settings.max_length if settings else None)

    def reading(scored: str | None) -> TrainingData:
        return read(path, scored=scored, window=window, columns=_columns(file))

    known = file.scored or (settings.scored if settings else None)
    if known or not settings or trajectory is None:
        return reading(known)
    readings = {scored: reading(scored) for scored in _TOKENS}
    samples = {scored: _sample(data) for scored, data in readings.items()}
    if np.array_equal(samples["all"].weights, samples["answers"].weights):
        return readings["all"]
    if best := likeliest_reading(experiment.study.model, trajectory, samples):
        data, note = readings[best], f"The logged loss shows that {_TOKENS[best]} had a loss."
    else:
        data = reading(None)
        note = "The Trainer's arguments and log do not show which tokens had a loss (--scored)."
    return dataclasses.replace(data, notes=[*data.notes, note])


def from_python(experiment: Experiment, data: Any) -> TrainingData | None:
    """Of the `data` of `explain` or `fork`."""
    task, profile = experiment.study.task, profile_of(experiment.study.model)
    if data is None or isinstance(data, TrainingData):
        return data
    if isinstance(data, Split):
        return training_data_of(data, task)
    require(
        isinstance(data, str | Path),
        f"data is a {type(data).__name__}. Give a file, 'train', a trace_data.Split or a "
        "trace_data.TrainingData.",
    )

    def read(
        path: Path, *, scored: str | None, window: int | None, columns: Mapping[str, str]
    ) -> TrainingData:
        tokenizer = task.tokenizer or experiment.described.get("checkpoints")
        require(
            profile and tokenizer and experiment.checkpoints is not None,
            "Only a Hugging Face model's checkpoints and a task with a tokenizer say how to read "
            f"{path}. Give data='train', or what trace_data.read_training_data returns.",
        )
        assert profile is not None and tokenizer is not None
        how = {"objective": profile.objective, "classes": profile.classes, "scored": scored}
        return read_training_data(path, tokenizer, window=window or profile.context, **how)  # type: ignore[arg-type]

    return read_file(experiment, DataFile(str(data)), read)
