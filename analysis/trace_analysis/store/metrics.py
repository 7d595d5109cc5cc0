"""A run's measurements as series."""

import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trace_analysis.store.index import Row


class Key(NamedTuple):
    signal: str
    metric: str
    split: str = ""
    layer: str = ""
    label: str = ""


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    notes: dict[int, str]  # by step, where there is one


Metrics = dict[Key, Series]


def collect(rows: Iterable[tuple[int, str, Row]]) -> Metrics:
    numbers: dict[Key, array.array[float]] = {}
    notes: dict[Key, dict[int, str]] = {}
    for step, signal, row in rows:
        key = Key(signal, *row[:4])
        numbers.setdefault(key, array.array("d")).extend((step, row.value, row.stderr))
        if row.note:
            notes.setdefault(key, {})[step] = row.note
    columns = {key: np.frombuffer(flat).reshape(-1, 3).T for key, flat in numbers.items()}
    return {
        key: Series(c[0].astype(int), c[1], c[2], notes.get(key, {})) for key, c in columns.items()
    }
