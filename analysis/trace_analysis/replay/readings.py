"""From what a signal returns to what the store holds."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.signals.display import Watch
from trace_analysis.signals.signal import UNDEFINED, Earlier, Reading, Signal
from trace_analysis.store.results import Array, Key, Result, Row
from trace_jax.errors import require


def _named_reading(metric: str, found: Any) -> Reading:
    """`found` is a value, or an estimate that starts with a value and its error."""
    value, stderr, *_ = (*found, None) if isinstance(found, tuple) else (found, None)
    return Reading(metric, value, stderr)


def as_readings(signal: Signal, returned: Any) -> list[Reading]:
    if isinstance(returned, Mapping):
        return [_named_reading(metric, found) for metric, found in returned.items()]
    readings = [returned] if isinstance(returned, Reading) else returned
    require(
        isinstance(readings, list | tuple | Iterator),
        f"The signal {signal.name!r} must return a dict of scalars or a list of Readings.",
    )
    return list(readings)


def check_earlier_names(signal: Signal, readings: Sequence[Reading], earlier: Earlier) -> None:
    """They say which values to keep once a checkpoint is deleted, so a wrong one would lose some.

    A metric may be left out where there is nothing to compare with.
    """
    metrics = list(dict.fromkeys(reading.metric for reading in readings))
    for name, which in signal.needs_earlier.items():
        is_due = earlier.gaps and getattr(earlier, which) is not None
        require(
            not is_due or any(metric.startswith(name) for metric in metrics),
            f"The needs_earlier of {signal.name!r} has {name!r}, which begins none of its metrics: "
            f"{', '.join(metrics)}. Correct the name, or give that metric as NaN where it is "
            "undefined.",
        )


def _number(value: Any) -> float:
    """With no more digits than the value has."""
    return float(str(value)) if value.dtype.kind == "f" else float(value)


def _rows(reading: Reading) -> Iterator[Row]:
    labels = reading.labels or ("",)
    require(
        np.size(reading.value) == len(labels),
        f"The metric {reading.metric!r} has shape {np.shape(reading.value)} and "
        f"{len(reading.labels)} labels. Give a scalar, or a Reading with a label for each entry, "
        "or with dims that name its axes.",
    )

    def each(values: Any) -> np.ndarray:
        return np.broadcast_to(np.reshape(values, -1), len(labels))

    values, errors = each(reading.value), each(np.nan if reading.stderr is None else reading.stderr)
    flags = {note: each(raised) for note, raised in reading.flags.items()}
    for index, label in enumerate(labels):
        value, stderr = _number(values[index]), _number(errors[index])
        notes = [note for note, raised in flags.items() if raised[index]]
        if not math.isfinite(value):
            reasons = [note for note in notes if note.startswith(UNDEFINED)]
            value, stderr, notes = math.nan, math.nan, reasons or [UNDEFINED + reading.undefined]
        where = reading.metric, reading.split, reading.layer, str(label)
        yield Row(*where, value, stderr, "; ".join(notes))


def _storable(values: Any) -> np.ndarray:
    """NumPy's files have no bfloat16."""
    array = np.asarray(values)
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)


def _array(reading: Reading) -> Array:
    value, dims = _storable(reading.value), reading.dims
    require(
        value.ndim == len(dims),
        f"The metric {reading.metric!r} has shape {value.shape} and the dims {dims}. Name each "
        "axis once.",
    )
    coords = {dim: np.array(ticks) for dim, ticks in reading.coords}
    for dim, ticks in coords.items():
        size = value.shape[dims.index(dim)]
        require(
            ticks.shape == (size,) and ticks.dtype != object and len(set(ticks)) == size,
            f"The axis {dim!r} of {reading.metric!r} has {size} entries. Give it as many distinct "
            "numbers or strings in coords.",
        )
    raised = {note: np.broadcast_to(flag, value.shape) for note, flag in reading.flags.items()}
    notes = [note for note, flag in raised.items() if flag.any()]
    if not (finite := np.isfinite(value)).all():
        value, notes = np.where(finite, value, np.nan), [*notes, UNDEFINED + reading.undefined]
    stderr = reading.stderr
    return Array(
        reading.metric,
        reading.split,
        reading.layer,
        dims,
        coords,
        value,
        stderr=None if stderr is None else np.broadcast_to(_storable(stderr), value.shape),
        flagged=np.any(list(raised.values()), axis=0) if raised else None,
        note="; ".join(notes),
    )


def _real(reading: Reading) -> Reading:
    """A masked entry is undefined. A complex value is real if its imaginary part is 0."""
    value = reading.value
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(np.result_type(value, float)), np.nan)
    if np.iscomplexobj(value) and not reading.dims:
        require(
            not np.nan_to_num(np.imag(value)).any(),
            f"The metric {reading.metric!r} is complex. Give its real and imaginary parts, or its "
            "magnitude.",
        )
        value = np.real(value)
    return dataclasses.replace(reading, value=value)


def _parts(reading: Reading, first_row: int) -> dict[int, list[float]]:
    """By the index of each row. Four digits are plenty for an error."""
    parts, count = np.asarray(reading.parts, float), len(reading.labels) or 1
    require(
        parts.ndim and parts.size == count * parts.shape[-1],
        f"The parts of {reading.metric!r} have shape {parts.shape}. Give the value's shape and "
        "then an axis of groups.",
    )
    return {
        first_row + index: [float(f"{part:.4g}") for part in row]
        for index, row in enumerate(parts.reshape(count, -1))
        if np.isfinite(row).all()
    }


def as_result(readings: Sequence[Reading], watch: Sequence[Watch] = ()) -> Result:
    """Parts are kept for the series that are searched, which with no `watch` is all of them."""
    readings, searched = [_real(r) for r in readings], {(w.metric, w.split) for w in watch}
    rows: list[Row] = []
    parts: dict[int, list[float]] = {}
    for reading in (reading for reading in readings if not reading.dims):
        if reading.parts is not None and (not watch or (reading.metric, reading.split) in searched):
            parts |= _parts(reading, len(rows))
        rows += _rows(reading)
    arrays = [_array(reading) for reading in readings if reading.dims]
    names = [row.key("") for row in rows] + [Key("", a.metric, a.split, a.layer) for a in arrays]
    for name, count in collections.Counter(names).items():
        require(
            count == 1,
            f"A signal gives {name.path} {count} times at one step. Tell the readings apart by "
            "their metric, split, layer or labels.",
        )
    return Result(rows, arrays, parts)
