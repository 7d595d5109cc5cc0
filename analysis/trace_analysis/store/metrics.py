"""Measured values: rows and arrays as a signal gives them, and series over steps."""

import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Key(NamedTuple):
    """Names a series."""

    signal: str
    metric: str
    split: str = ""
    layer: str = ""
    label: str = ""

    @property
    def path(self) -> str:
        return "/".join(filter(None, self))


class Row(NamedTuple):
    """A line of `metrics.csv`, less its step and signal."""

    metric: str
    split: str
    layer: str
    label: str
    value: float
    stderr: float
    note: str

    def key(self, signal: str) -> Key:
        return Key(signal, self.metric, self.split, self.layer, self.label)


class Array(NamedTuple):
    """A reading with named dimensions. `stderr` and `flagged` have its shape, where it has them."""

    metric: str
    split: str
    layer: str
    dims: Sequence[str]
    coords: dict[str, np.ndarray]
    value: np.ndarray
    stderr: np.ndarray | None
    flagged: np.ndarray | None
    note: str


class Result(NamedTuple):
    """What one signal found at one checkpoint."""

    rows: list[Row]
    arrays: Sequence[Array] = ()
    parts: Mapping[int, Sequence[float]] = {}  # by the row's index; see `Reading.parts`


class Measured(NamedTuple):
    step: int
    signal: str
    row: Row


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    notes: dict[int, str]  # by step, where there is one

    def where(self, kept: Any) -> "Series":
        return Series(self.steps[kept], self.values[kept], self.errors[kept], self.notes)


Metrics = dict[Key, Series]


def collect(measured: Iterable[Measured]) -> Metrics:
    """Each series must come in order of step."""
    numbers: dict[Key, array.array[float]] = {}
    notes: dict[Key, dict[int, str]] = {}
    for step, signal, row in measured:
        key = row.key(signal)
        numbers.setdefault(key, array.array("d")).extend((step, row.value, row.stderr))
        if row.note:
            notes.setdefault(key, {})[step] = row.note
    metrics = {}
    for key, flat in numbers.items():
        steps, values, errors = np.frombuffer(flat).reshape(-1, 3).T
        metrics[key] = Series(steps.astype(int), values, errors, notes.get(key, {}))
    return metrics
