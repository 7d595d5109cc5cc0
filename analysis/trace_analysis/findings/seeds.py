"""Across seeds: which of their landmarks are one event, when each came, and which came first.

Landmarks are one event if they are alike in size and in time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from trace_analysis.findings.glossary import Glossary, head_with, is_head
from trace_analysis.findings.records import LEVEL_CHANGES, Change, Findings, Watched
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.store.results import Key, Series

# How many times as large, and as late since the first step, as another that it is like.
_SIZE_FACTOR, _TIME_FACTOR = 3, 2
# For a landmark whose first leg goes down, and up.
_VERBS = {
    **dict.fromkeys(LEVEL_CHANGES, ("falls", "rises")),
    "onset": ("starts to fall", "starts to rise"),
    "spike": ("spikes down", "spikes"),
    **dict.fromkeys(("peak", "trough"), ("has a trough", "peaks")),
}
_INTERPOLATED = "a seed was not measured here, and is interpolated"
Stages = Mapping[str, int | None]  # when each was complete


class Sighting(NamedTuple):
    seed: int  # its run's place in the group
    key: Key
    change: Change


class Event(NamedTuple):
    name: str
    sightings: list[Sighting]  # at most one in each seed
    by_role: bool  # it is of a head, which may have another number in each seed

    @property
    def key(self) -> Key:
        """Of the curve that shows it."""
        key = self.sightings[0].key
        return key._replace(label=self.name) if self.by_role else key


def turn_name(title: str, kind: str, is_up: bool) -> str:
    """As "Validation loss falls", for a kind of landmark or a stage."""
    return f"{title} {'is complete' if kind == 'stage' else _VERBS[kind][is_up]}"


def _title_by_role(series: Watched, findings: Findings, glossary: Glossary) -> str:
    """A score is itself a role. For another measure, a head is known by its role or its layer."""
    head = series.key.label
    candidates = [one for x in findings.explanations for one in x.heads if one.part == head]
    taken = [one.role_score for one in candidates if one.role_score]
    if glossary.metric(series.key).role == "attention":
        which = "a head"
    elif taken:
        which = head_with(taken[-1].declared)
    else:
        which = f"a head in layer {head.removeprefix('L').partition('H')[0]}"
    return series.title.replace(f": {head}", f" of {which}").replace(f"/{head}", "")


def _distances(changes: Sequence[Change], start: int, by_role: bool) -> np.ndarray:
    """[N, N], and infinite between two that are not alike.

    Of many heads, those nearest in time would agree on it by selection. So they go by size alone.
    """
    before, after, size = np.array([(c.before, c.after, abs(c.size)) for c in changes]).T
    in_time, in_size = (
        np.abs(np.log(values[:, None] / values)) / np.log(factor)
        for values, factor in (((before + after) / 2 - start, _TIME_FACTOR), (size, _SIZE_FACTOR))
    )
    touch = (before[:, None] <= after) & (after[:, None] >= before)
    distances = in_size if by_role else np.hypot(in_time, in_size)
    return np.where((in_size <= 1) & ((in_time <= 1) | touch), distances, np.inf)


def _matched(found: Sequence[Sighting], start: int, by_role: bool) -> list[list[Sighting]]:
    """Landmarks of one kind as events, the largest on average first.

    An event is one landmark, with the nearest that is like it in each other seed. The event that
    most seeds have is taken first, and of several the closest.
    """
    distances = _distances([one.change for one in found], start, by_role)
    seeds = np.array([one.seed for one in found])
    by_seed = [np.flatnonzero(seeds == seed) for seed in np.unique(seeds)]
    events = []
    while np.isfinite(distances).any():
        nearest = np.stack([own[distances[:, own].argmin(1)] for own in by_seed], axis=1)
        gaps = np.take_along_axis(distances, nearest, 1)
        alike = np.isfinite(gaps)
        best = np.lexsort([gaps.sum(1, where=alike), -alike.sum(1)])[0]
        members = nearest[best, alike[best]]
        events.append([found[index] for index in members])
        distances[members] = distances[:, members] = np.inf
    return sorted(events, key=lambda event: -np.mean([abs(one.change.size) for one in event]))


def events_of(
    findings: Sequence[Findings], glossaries: Sequence[Glossary], start: int
) -> Iterator[Event]:
    """Logs are left out. So is what some seed never measured, or it would seem to lack it."""
    measured = set.intersection(*({s.title for s in one.transitions} for one in findings))
    kinds: dict[tuple[str, bool], list[Sighting]] = {}
    for seed, one in enumerate(findings):
        for series in (s for s in one.transitions if s.title in measured and s.key.signal != LOG):
            by_role = len(findings) > 1 and is_head(series.key)
            title = _title_by_role(series, one, glossaries[seed]) if by_role else series.title
            for change in series.landmarks:
                kind = turn_name(title, change.kind, change.size > 0), by_role
                kinds.setdefault(kind, []).append(Sighting(seed, series.key, change))
    for (name, by_role), found in kinds.items():
        for rank, sightings in enumerate(_matched(found, start, by_role), 1):
            numbered = name if rank == 1 else f"{name} (no. {rank} by size)"
            yield Event(numbered, sightings, by_role)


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
