"""Which column of a log counts its steps, and the step of each record."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trace_analysis.logs.table import Column, Table, distinct, is_clock, listed, plain
from trace_data.errors import DataError, require

REMEDY = "Name the column of steps with --step_column, or `step=` in Python."
_WANDB_STEPS = ("_step", "Step")  # which count calls of `wandb.log`, unless those were given a step
_EPOCH = re.compile(r"epochs?")
_COUNT = r"(steps?|iters?|iterations?|updates?|itr)"
_BY_PREFERENCE = (
    re.compile(rf"(\w+_)?global_?{_COUNT}"),
    re.compile(
        rf"((current|train|training|trainer|optimizer|optim|opt|completed|num|n)_)?{_COUNT}"
        r"(_(num|number|id|idx|count))?"
    ),
    re.compile(r"_step"),
    re.compile(r"(checkpoint|ckpt)(_step)?|revision|batch(es)?(_idx)?"),
    _EPOCH,
)
# After any other, as in `loss/step` or `accuracy/epoch`, the last word says how often it is logged.
_OWNERS = re.compile(
    r"((train(ing|er)?|eval(uation)?|val(id(ation)?)?|test|progress|state|info|misc|meta|metrics"
    r"|stats|logs?|data|optim(izer)?|global|time)[/.])*[^/.]*",
    re.IGNORECASE,
)
_LARGEST = 2**53


class Steps(NamedTuple):
    column: Column
    names: list[str]  # of the columns that they were read from
    notes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=2**12)
def _rank(name: str) -> int | None:
    """The lower, the surer it is that a column of this name counts updates."""
    if not _OWNERS.fullmatch(name) and not plain(name).startswith("global"):
        return None
    word = "_step" if name in _WANDB_STEPS else plain(name)
    return next((rank for rank, form in enumerate(_BY_PREFERENCE) if form.fullmatch(word)), None)


def is_counter(name: str) -> bool:
    return _rank(name) is not None


def is_epoch(name: str) -> bool:
    return _rank(name) == _BY_PREFERENCE.index(_EPOCH)


def is_measure(name: str) -> bool:
    return not is_counter(name) and not is_clock(name)


def measured_rows(table: Table) -> np.ndarray:
    rows = [column.rows for name, column in table.numbers.items() if is_measure(name)]
    return distinct(np.concatenate([np.empty(0, int), *rows]))


def step_names(table: Table, given: str | None) -> list[str]:
    """Several only if they agree wherever they share a record, as train/step and eval/step may."""
    if given is not None:
        names = [name for name in table.numbers if name.lower() == given.lower()]
        require(
            names,
            f"{table.source} has no column of numbers named {given!r}. It has "
            f"{listed(table.numbers, 12)}. {REMEDY}",
        )
        return [given] if given in names else names[:1]
    rows = measured_rows(table)
    ranked = [
        [name for name in table.numbers if _rank(name) == rank]
        for rank in range(len(_BY_PREFERENCE))
    ]
    candidates = {tuple(names): _joined(table, names).at(rows) for names in ranked if names}
    require(
        candidates,
        f"{table.source}: no column is known to count steps. Those with numbers are "
        f"{listed(table.numbers, 12) or 'none'}. {REMEDY}",
    )

    def merit(names: tuple[str, ...]) -> tuple[bool, bool]:
        known = candidates[names][np.isfinite(candidates[names])]
        return len(distinct(known)) > 1, 2 * len(known) >= len(rows)

    best = max(candidates, key=merit)  # of equals, the first
    names = [name for name in best if np.ptp(table.numbers[name].values) != 0] or list(best)
    joined = _joined(table, names)
    for name in names:
        column = table.numbers[name]
        if not np.array_equal(joined.at(column.rows), column.values, equal_nan=True):
            raise DataError(f"{table.source}: the step could be {' or '.join(names)}. {REMEDY}")
    return names


def _joined(table: Table, names: Iterable[str]) -> Column:
    columns = [table.numbers[name] for name in names]
    rows, first = np.unique(np.concatenate([x.rows for x in columns]), return_index=True)
    return Column(rows, np.concatenate([x.values for x in columns])[first])


def counted(table: Table, names: list[str]) -> Column:
    """As the log has them. pandas writes NaN for a step that a record lacks."""
    column = _joined(table, names)
    return column.where(np.isfinite(column.values))


def steps_of(table: Table, given: str | None) -> Steps:
    names = step_names(table, given)
    column, name = counted(table, names), names[0]
    require(
        len(column.rows) and np.abs(column.values).max() < _LARGEST,
        f"{table.source}: {name!r} holds no steps. {REMEDY}",
    )
    if is_epoch(name):
        return _from_epochs(table, column, names)
    fractions = column.values[column.values % 1 != 0]
    if len(fractions):
        raise DataError(
            f"{table.source}: {name!r} holds {fractions[0]:g}, and a step is a whole number. "
            f"Write it with no mark between thousands. Or: {REMEDY}"
        )
    notes = []
    if given is None and name not in _WANDB_STEPS:
        for other in sorted(set(_WANDB_STEPS) & set(table.numbers)):
            notes.append(f"Steps are read from {name}, since {other} may count calls of wandb.log.")
    elif given is None:
        notes.append(f"Steps are read from {name}, which in wandb may count calls of wandb.log.")
    epochs = [x for other, x in table.numbers.items() if is_epoch(other)]
    if epochs and (offsets := _offsets_of_epochs(column, epochs[0])).any():
        column = Column(column.rows, column.values + offsets)
        notes.append(f"{name} starts again in each epoch, so it is counted on from the last.")
    return Steps(column, names, tuple(notes))


def _offsets_of_epochs(steps: Column, epochs: Column) -> np.ndarray:
    """[records]. A count that falls as the epoch rises is one within the epoch, and no resume."""
    rises = np.diff(epochs.at(steps.rows)) > 0
    restarts = rises & (np.diff(steps.values) < 0)
    if 2 * restarts.sum() <= rises.sum() or restarts.sum() * 2 > len(restarts):
        return np.zeros(len(steps.rows))
    # A count from 0 goes on one interval after its last value.
    moves = np.diff(steps.values)
    interval = np.median(moves[moves > 0]).round() if (moves > 0).any() else 1
    lengths = steps.values[:-1] + interval * (steps.values[1:] == 0)
    return np.concatenate([[0], np.cumsum(lengths * restarts)])


def _from_epochs(table: Table, epochs: Column, names: list[str]) -> Steps:
    """Unless steps are whole epochs, the epoch stays a series of its own."""
    measures = [column for name, column in table.numbers.items() if is_measure(name)]
    densest = max(measures, key=lambda column: len(column.rows), default=epochs)
    if 4 * (np.diff(epochs.at(densest.rows)) == 0).sum() >= len(densest.rows):
        counts = np.searchsorted(densest.rows, epochs.rows, side="right").astype(float)
        if epochs.values[0] > epochs.values[-1]:
            counts = len(densest.rows) + 1 - counts
        note = "The log has no steps, and several records to an epoch. Steps count its records."
        return Steps(Column(epochs.rows, counts), [], (note,))
    if not (epochs.values % 1).any():
        return Steps(epochs, names, ("Steps are epochs.",))
    gap = np.diff(distinct(epochs.values)).min(initial=1)
    scale = 10 ** min(1 + int(np.ceil(-np.log10(gap) - 1e-6)), 9)  # ten or more to the least gap
    note = f"Steps are counted by the epoch: {scale:,} of them stand for one epoch."
    return Steps(Column(epochs.rows, np.round(epochs.values * scale)), [], (note,))
