"""Across seeds: an interval for each landmark, and for the lead of one signal over another."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from trace_analysis.findings.records import Findings
from trace_analysis.store.metrics import Metrics, Series

# For a landmark whose first leg goes down, and up.
_VERBS = {
    "transition": ("falls", "rises"),
    "onset": ("starts to fall", "starts to rise"),
    "spike": ("spikes down", "spikes"),
    **dict.fromkeys(("peak", "trough"), ("has a trough", "peaks")),
}


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean and its 95% t interval, which takes at least two seeds."""

    seeds: int
    mean: float
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Time(Interval):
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


def mean_over_seeds(seeds: Sequence[Metrics]) -> Metrics:
    """At the steps that every seed has, with the standard error over seeds and all their notes."""
    if len(seeds) == 1:
        return seeds[0]
    mean = {}
    for key in seeds[0]:
        if all(key in seed for seed in seeds):
            every = [seed[key] for seed in seeds]
            steps = functools.reduce(np.intersect1d, (series.steps for series in every))
            values = np.stack([series.values[np.isin(series.steps, steps)] for series in every])
            notes = {step: note for series in every for step, note in series.notes.items()}
            if len(steps):
                mean[key] = Series(steps, values.mean(0), seed_error(values), notes)
    return mean


def turn_name(title: str, kind: str, is_up: bool) -> str:
    """As "Validation loss falls", for a kind of landmark or a stage."""
    return f"{title} {'is complete' if kind == 'stage' else _VERBS[kind][is_up]}"


def _turns(findings: Findings, every: Sequence[Findings]) -> dict[str, _Turn]:
    """Each series' largest landmark of each kind and direction, and each stage.

    What some seed never measured is left out, or that seed would count as one where it never came.
    """
    turns = {}
    for series in findings.transitions:
        if all(series.title in {other.title for other in one.transitions} for one in every):
            for change in sorted(series.landmarks, key=lambda change: abs(change.size)):
                name = turn_name(series.title, change.kind, change.size > 0)
                ends = change.before, change.after
                turns[name] = _Turn(sum(ends) / 2, (change.after - change.before) / 2)
    for stage, step in findings.stages.items():
        if step is not None and all(stage in one.stages for one in every):
            turns[turn_name(stage, "stage", True)] = _Turn(step, 0)
    return turns


def across_seeds(findings: Sequence[Findings]) -> AcrossSeeds:
    seeds, times = [_turns(one, findings) for one in findings], {}
    for name in dict.fromkeys(itertools.chain(*seeds)):
        middles, half_widths = zip(*(turns[name] for turns in seeds if name in turns), strict=True)
        times[name] = Time(**vars(interval(middles)), resolution=float(np.mean(half_widths)))
    times = dict(sorted(times.items(), key=lambda item: item[1].mean))
    lags = []
    for first, second in itertools.combinations(times, 2):
        gaps = [t[second].middle - t[first].middle for t in seeds if first in t and second in t]
        if len(gaps) >= 2:
            lag = interval(gaps)
            assert lag.low is not None and lag.high is not None
            resolution = max(times[first].resolution, times[second].resolution)
            clear = lag.low * lag.high > 0 and abs(lag.mean) > resolution
            lags.append(Lag(**vars(lag), first=first, second=second, clear=clear))
    return AcrossSeeds(len(findings), times, lags)
