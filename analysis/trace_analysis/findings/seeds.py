"""Across seeds: an interval for each landmark, and for the lead of one signal over another."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from trace_analysis.findings.recurring import Event, turn_name
from trace_analysis.store.metrics import Series

_INTERPOLATED = "a seed was not measured here, and is interpolated"
Stages = Mapping[str, int | None]  # when each was complete


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean and its 95% t interval, which takes at least two seeds."""

    seeds: int
    mean: float
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Time(Interval):
    """Over the `seeds` in which the landmark is confirmed, or the stage complete."""

    resolution: float  # the mean half-width of the gaps between checkpoints that hold the change


@dataclasses.dataclass(frozen=True)
class Lag(Interval):
    """Paired within each seed, and positive when `second` comes later.

    Seeds share one grid of checkpoints, so their agreement says nothing about where in a gap a
    change lies. A lag is `clear` only if its interval excludes 0 and it exceeds the resolution.
    """

    first: str
    second: str
    clear: bool


@dataclasses.dataclass(frozen=True)
class AcrossSeeds:
    """In steps."""

    runs: int
    times: dict[str, Time]
    lags: list[Lag]


class _Turn(NamedTuple):
    middle: float
    half_width: float


def seed_error(values: Any) -> Any:
    """The standard error of the mean over the leading axis; NaN for a single seed."""
    return np.std(values, 0, ddof=1) / len(values) ** 0.5 if len(values) > 1 else np.nan


def interval(values: Sequence[float]) -> Interval:
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(len(values), mean, None, None)
    reach = float(scipy.special.stdtrit(len(values) - 1, 0.975) * seed_error(values))
    return Interval(len(values), mean, mean - reach, mean + reach)


def _within(values: Sequence[float], least: float, most: float) -> Interval:
    """For times on one grid, whose true mean cannot lie outside two bounds.

    Times that tie have no interval: the grid hides how they differ.
    """
    found = interval(values)
    if found.low is None or found.high is None or min(values) == max(values):
        return Interval(found.seeds, found.mean, None, None)
    return Interval(found.seeds, found.mean, max(least, found.low), min(most, found.high))


def mean_over_seeds(seeds: Sequence[Series]) -> Series | None:
    """With the standard error over the seeds, and all their notes.

    It has every step at which any was measured, within the span that all cover, if there is one.
    """
    if len(seeds) == 1:
        return seeds[0]
    steps = functools.reduce(np.union1d, (seed.steps for seed in seeds))
    first, last = max(seed.steps[0] for seed in seeds), min(seed.steps[-1] for seed in seeds)
    if first > last:
        return None
    steps = steps[(steps >= first) & (steps <= last)]
    values = np.stack([np.interp(steps, seed.steps, seed.values) for seed in seeds])
    notes = {int(s): _INTERPOLATED for seed in seeds for s in np.setdiff1d(steps, seed.steps)}
    notes |= {step: note for seed in seeds for step, note in seed.notes.items()}
    return Series(steps, values.mean(0), seed_error(values), notes)


def _turns(events: Sequence[Event], stages: Sequence[Stages]) -> list[dict[str, _Turn]]:
    """Each seed's landmarks and stages."""
    seeds: list[dict[str, _Turn]] = [{} for _ in stages]
    for event in events:
        for seed, _, change in event.sightings:
            half_width = (change.after - change.before) / 2
            seeds[seed][event.name] = _Turn(change.before + half_width, half_width)
    for turns, own in zip(seeds, stages, strict=True):
        for stage, step in own.items():
            if step is not None and all(stage in other for other in stages):
                turns[turn_name(stage, "stage", True)] = _Turn(step, 0)
    return seeds


def across_seeds(
    events: Sequence[Event], stages: Sequence[Stages], start: int, end: int
) -> AcrossSeeds:
    """Of runs that were measured from step `start` to step `end`."""
    seeds, times = _turns(events, stages), {}
    for name in dict.fromkeys(itertools.chain(*seeds)):
        middles, half_widths = zip(*(turns[name] for turns in seeds if name in turns), strict=True)
        found = _within(middles, start, end)
        times[name] = Time(**vars(found), resolution=float(np.mean(half_widths)))
    times = dict(sorted(times.items(), key=lambda item: item[1].mean))
    lags = []
    for first, second in itertools.combinations(times, 2):
        gaps = [t[second].middle - t[first].middle for t in seeds if first in t and second in t]
        if len(gaps) >= 2:
            lag = _within(gaps, start - end, end - start)
            may_be_0 = lag.low is not None and lag.high is not None and lag.low <= 0 <= lag.high
            resolution = max(times[first].resolution, times[second].resolution)
            clear = not may_be_0 and abs(lag.mean) > resolution
            lags.append(Lag(**vars(lag), first=first, second=second, clear=clear))
    return AcrossSeeds(len(stages), times, lags)
