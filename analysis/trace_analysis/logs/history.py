"""One run's columns as series: in order of step, and without what a resume abandoned."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trace_analysis.logs.log import Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.logs.steps import Steps, is_epoch, is_measure
from trace_analysis.logs.table import Column, Table, distinct, is_clock, listed
from trace_analysis.store.results import Series

_ERROR_SUFFIXES = ("_stderr", "/stderr", "_sem", "_se")
# Row numbers, progress bars, and the placeholder that Lightning logs.
_NO_METRIC = re.compile(r"Unnamed: \d+|index|(total|max)_steps|percentage|remaining_time|hp_metric")
# What the Trainer logs when it ends. Its `train_loss` is the mean over the whole run.
_CLOSING = ("train_loss", "total_flos", "train_samples_per_second", "train_steps_per_second")


class Points(NamedTuple):
    """Each is [points], in the order of logging."""

    rows: np.ndarray
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    def where(self, kept: np.ndarray) -> "Points":
        return Points(*(part[kept] for part in self))

    def backwards(self) -> "Points":
        return Points(-self.rows[::-1], *(part[::-1] for part in self[1:]))


def log_of(run: str, table: Table, steps: Steps) -> Log:
    points, notes = _points(table, steps)
    points = _without_closing(points)
    clocks = [points.pop(name) for name in list(points) if is_clock(name)]
    if not points:
        return Log(run, str(table.source), {})
    lead = _lead(points)
    moves = np.diff(points[lead].steps)
    if (moves < 0).sum() > (moves > 0).sum():
        points = {name: own.backwards() for name, own in points.items()}
        clocks = [clock.backwards() for clock in clocks]
    if (row := _second_look(points, points[lead].rows[-1])) is not None:
        points = {name: own.where(own.rows != row) for name, own in points.items()}
        notes.append("An evaluation after training repeats an earlier one, and is left out.")
    resumes: set[int] = set()
    returns = points[lead].where(np.empty(0, int))
    if _is_chronological(points[lead].steps):
        returns = points[lead].where(_returns(points[lead].steps))
        resumes = _resumes(points[lead], returns, clocks, table.starts)
    series, replaced = {}, []
    for name, own in points.items():
        kept = own.where(~_is_abandoned(own, returns, points[lead].rows[0]))
        if len(kept.rows):
            series[name] = _last_at_each_step(kept)
        if is_measure(name) and len(kept.rows) and _disagrees(kept, series[name], resumes):
            replaced.append(name)
    if resumes:
        note = f"Training was resumed, and went on at step {listed(sorted(resumes))}."
        if len(returns.rows):
            dropped = len(points[lead].rows) - len(series[lead].steps)
            note += f" The later values stand, and {dropped:,} earlier ones of {lead} are left out."
        notes.append(note)
    if replaced:
        notes.append(f"Where {listed(replaced)} has several values at a step, the last stands.")
    all_notes = (*table.notes, *steps.notes, *notes, *_ended_early(series))
    return Log(run, str(table.source), series, tuple(sorted(resumes)), all_notes)


def _points(table: Table, steps: Steps) -> tuple[dict[str, Points], list[str]]:
    """Of metrics and clocks, with notes."""
    errors = {
        name: name + suffix
        for name in table.numbers
        for suffix in _ERROR_SUFFIXES
        if name + suffix in table.numbers
    }
    others = {*steps.names, *errors.values()}
    points, borrowed, stepless = {}, [], []
    for name, column in table.numbers.items():
        is_wanted = is_measure(name) or is_epoch(name) or is_clock(name)
        if name in others or not is_wanted or _NO_METRIC.fullmatch(name):
            continue
        at = steps.column.at(column.rows)
        if np.isnan(at).all():
            at = _steps_before(steps.column, column.rows)
            borrowed += [name] if is_measure(name) and np.isfinite(at).any() else []
        known = np.isfinite(at)
        if not known.all() and is_measure(name):
            stepless.append(name)
        error = table.numbers[errors[name]].at(column.rows) if name in errors else at * np.nan
        if known.any():
            points[name] = Points(column.rows, at, column.values, error).where(known)
    notes = []
    if borrowed:
        notes.append(f"{listed(borrowed)}: logged with no step, so put at the step before.")
    if stepless:
        notes.append(f"{listed(stepless)}: values that have no step are left out.")
    return points, notes


def _steps_before(steps: Column, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([[np.nan], steps.values])[np.searchsorted(steps.rows, rows)]


def _without_closing(points: dict[str, Points]) -> dict[str, Points]:
    """Less the Trainer's summary, and any evaluation after it that repeats an earlier one.

    That one is logged at the last step, but may be of the best checkpoint, which was loaded again.
    """
    for prefix in ("", "train/"):
        has = {name.removeprefix(prefix) for name in points if name.startswith(prefix)}
        if {"train_loss", "train_runtime"} <= has and has & {"loss", *_CLOSING[1:]}:
            end = points[prefix + "train_loss"]
            summary = [prefix + name for name in _CLOSING]
            return {
                name: _without_encore(own, end.rows[-1], end.steps[-1])
                for name, own in points.items()
                if name not in summary
            }
    return points


def _without_encore(points: Points, end_row: int, end_step: int) -> Points:
    before = points.where(points.rows < end_row)
    is_after = (points.rows > end_row) & (points.steps == end_step)
    return points.where(
        ~(is_after & ((end_step in before.steps) | np.isin(points.values, before.values)))
    )


def _second_look(points: Mapping[str, Points], end_row: int) -> int | None:
    """The row in which a saved model is scored again, as by Lightning's `validate` after `fit`.

    It follows the training's own last evaluation, and its step is not that of the model.
    """
    for name, own in points.items():
        is_second = (own.rows > end_row).sum() == 2 and own.steps[-1] <= own.steps[-2] + 1
        if is_second and meaning_of(name).kind == "loss" and own.values[-1] in own.values[:-2]:
            return int(own.rows[-1])
    return None


def _ended_early(series: Mapping[str, Series]) -> Iterator[str]:
    """Notes on a training loss that stops while the learning rate goes on."""
    rates = (own for name, own in series.items() if meaning_of(name).kind == "rate")
    end = max((own.steps[-1] for own in rates), default=0)
    for name, own in series.items():
        is_loss = meaning_of(name) == meaning_of("loss") and len(own.steps) > 1
        if is_loss and end - own.steps[-1] > 2 * np.diff(own.steps).max():
            yield (
                f"{name} has no value after step {own.steps[-1]:,}, though training went on to "
                f"step {end:,}. Some writers save NaN as null or as an empty cell."
            )


def _lead(points: Mapping[str, Points]) -> str:
    """The metric that shows how training went on: the loss, if it is among the most often logged.

    Others may go back with no resume, as an evaluation does that is logged late or done again.
    """
    counts = {name: len(distinct(own.steps)) for name, own in points.items()}
    most = max((count for name, count in counts.items() if is_measure(name)), default=0)

    def merit(name: str) -> tuple[bool, bool, bool, int, int]:
        is_dense = is_measure(name) and 2 * counts[name] > most
        is_training = meaning_of(name).split not in ("val", "test")
        return is_dense, "loss" in name.lower(), is_training, counts[name], -len(points[name].rows)

    return max(points, key=merit)


def _is_chronological(steps: np.ndarray) -> bool:
    """A table may be sorted by something else, or have rows that were added later."""
    falls = (np.diff(steps) < 0).sum()
    if len(distinct(steps)) < len(steps):
        return bool(falls <= max(2, len(steps) / 4))
    return bool(falls <= len(steps) / 20 and steps[-1] == steps.max())


def _returns(steps: np.ndarray) -> np.ndarray:
    """The places where the step goes back, or stands still in a log where that is no habit."""
    moves = np.diff(steps)
    repeats = (moves == 0) & (steps[1:] != steps[-1]) & (steps[1:] != steps[0])
    is_habit = repeats.sum() > max(2, len(steps) / 100)
    return 1 + np.flatnonzero((moves < 0) | (repeats & ~is_habit))


def _resumes(
    lead: Points, returns: Points, clocks: list[Points], starts: tuple[int, ...]
) -> set[int]:
    """The first step after each sign of one, unless a later resume went back further."""
    rows = [*returns.rows, *starts]
    for clock in clocks:
        ticks = np.diff(clock.values)
        # The time of each step also falls, but often. A clock that is set right falls by little.
        falls = ticks < -np.median(ticks[ticks > 0]) if (ticks > 0).any() else ticks > 0
        if (ticks < 0).sum() <= max(1, len(ticks) / 10):
            rows += list(clock.rows[1:][falls])
    places = np.searchsorted(lead.rows, rows).astype(int)
    places = places[(places > 0) & (places < len(lead.rows))]
    lowest_ahead = np.minimum.accumulate(lead.steps[::-1])[::-1]
    return {int(lead.steps[x]) for x in places if lead.steps[x] == lowest_ahead[x]}


def _is_abandoned(points: Points, returns: Points, first_row: int) -> np.ndarray:
    """[points]. What precedes the lead's `first_row` is a block of a table sorted by metric."""
    lowest_ahead = np.minimum.accumulate(np.append(returns.steps, np.inf)[::-1])[::-1]
    limits = lowest_ahead[np.searchsorted(returns.rows, points.rows, side="right")]
    return (points.steps > limits) & (points.rows >= first_row)


def _last_at_each_step(points: Points) -> Series:
    steps, from_end = np.unique(points.steps[::-1], return_index=True)
    return Series(
        steps.astype(int), points.values[::-1][from_end], points.errors[::-1][from_end], {}
    )


def _disagrees(points: Points, series: Series, resumes: set[int]) -> bool:
    """Whether a value gave way to another, and no resume accounts for it."""
    own = points.where(~np.isin(points.steps, list(resumes)))
    standing = series.values[np.searchsorted(series.steps, own.steps)]
    return not np.array_equal(own.values, standing, equal_nan=True)
