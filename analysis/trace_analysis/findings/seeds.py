"""Across seeds: an interval for each landmark, and for the lead of one signal over another."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from trace_analysis.findings.records import Change, Findings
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


class SharedLandmark(NamedTuple):
    name: str
    title: str  # of its series
    by_seed: dict[int, Change]  # for the seeds that have it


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


def _matched(seeds: Sequence[Sequence[Change]]) -> list[dict[int, Change]]:
    """One series' landmarks of one kind, as events that each map seeds to theirs; largest first.

    Where a loss falls twice, the larger fall can be the first in one seed and the second in the
    next. So the landmarks are paired with those of the seed that has most, by time and by size.
    """
    places = [np.array([(c.before + c.after, abs(c.size)) for c in own]) for own in seeds]
    reference, scale = max(places, key=len), np.concatenate([*filter(len, places)]).max(0)
    events: list[dict[int, Change]] = [{} for _ in reference]
    for seed, own in enumerate(places):
        if len(own):
            costs = np.sum(((own[:, None] - reference) / scale) ** 2, -1)
            for index, event in zip(*scipy.optimize.linear_sum_assignment(costs), strict=True):
                events[event][seed] = seeds[seed][index]
    return sorted(events, key=lambda event: -sum(abs(change.size) for change in event.values()))


def shared_landmarks(findings: Sequence[Findings]) -> Iterator[SharedLandmark]:
    """What some seed never measured is left out, or it would count as one where none came."""
    titles = [{series.title for series in one.transitions} for one in findings]
    kinds: dict[tuple[str, str], list[list[Change]]] = {}
    for seed, one in enumerate(findings):
        for series in (s for s in one.transitions if all(s.title in own for own in titles)):
            for change in series.landmarks:
                name = turn_name(series.title, change.kind, change.size > 0)
                kinds.setdefault((name, series.title), [[] for _ in findings])[seed].append(change)
    for (name, title), seeds in kinds.items():
        for rank, event in enumerate(_matched(seeds), 1):
            yield SharedLandmark(name + f" (no. {rank} by size)" * (rank > 1), title, event)


def _turns(findings: Sequence[Findings]) -> list[dict[str, _Turn]]:
    """Each seed's landmarks and stages."""
    seeds: list[dict[str, _Turn]] = [{} for _ in findings]
    for name, _, by_seed in shared_landmarks(findings):
        for seed, change in by_seed.items():
            half_width = (change.after - change.before) / 2
            seeds[seed][name] = _Turn(change.before + half_width, half_width)
    for turns, own in zip(seeds, findings, strict=True):
        for stage, step in own.stages.items():
            if step is not None and all(stage in one.stages for one in findings):
                turns[turn_name(stage, "stage", True)] = _Turn(step, 0)
    return seeds


def across_seeds(findings: Sequence[Findings]) -> AcrossSeeds:
    seeds, times = _turns(findings), {}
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
