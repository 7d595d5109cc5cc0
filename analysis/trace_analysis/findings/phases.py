"""Phases: the landmarks that fall together in time, each with what it must be judged against."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.causes import training_of
from trace_analysis.findings.changes import chance_by_sampling, enclosing, trusted
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import (
    Course,
    Evidence,
    Moment,
    Phase,
    Point,
    Watched,
    point_at,
)
from trace_analysis.signals.display import is_gain
from trace_analysis.store.results import Key, Series
from trace_analysis.store.stored_run import StoredRun

_MOST_GROUPS = 5  # beyond these, only a span that must lead starts one
_MOST_SHARED = 0.25  # of either span, between a leader that need not lead and an earlier one
_LONGEST = 3  # a span that is more times as long as a group's does not single that group out


def phases_of(
    glossary: Glossary, moments: Sequence[Moment], watched: Sequence[Watched]
) -> tuple[tuple[Phase, ...], tuple[Evidence, ...]]:
    """Each training's phases in order of time, and the landmarks in none, as any dull one is."""
    every = [_of_stage(glossary, moment) for moment in moments if moment.stage]
    every += [found for series in watched for found in _of_landmarks(glossary, series)]
    every.sort(key=lambda found: _rank(found, moments))
    spans = [
        Span(
            found.before,
            found.after,
            must_lead=any(found.is_of(moment) for moment in moments),
            may_lead=not found.restates_loss and not _is_aside(glossary.run, found),
            stands_alone=not (found.is_internal and found.key.label),
            lasts_until=found.course[1].step if found.kind == "onset" else None,
        )
        for found in every
    ]
    trainings = collections.defaultdict(list)
    for index, found in enumerate(every):
        if found.occasion is None:
            trainings[training_of(found.key)].append(index)
    phases, placed = [], set[int]()
    for training, own in trainings.items():
        for group in gathered([spans[index] for index in own]):
            placed.update(own[index] for index in group)
            lead, *_ = evidence = tuple(every[own[index]] for index in group)
            scores = () if training else _scores_between(glossary, lead.before, lead.after)
            phases.append(Phase(lead.before, lead.after, evidence, tuple(scores)))
    return tuple(phases), tuple(found for i, found in enumerate(every) if i not in placed)


def _is_aside(run: StoredRun, found: Evidence) -> bool:
    """A log has spikes by the dozen. Beside checkpoints, only its gains and losses lead phases."""
    is_minor = found.kind == "spike" or (bool(run.measured) and found.subject != "outputs")
    return found.key in run.logged and is_minor


def _only_returns(run: StoredRun, key: Key, first: Point, start: Point, end: Point) -> bool:
    """Whether a move sets out from the far side of the first value, and gets no clear way past."""
    way = np.sign(end.value - start.value)
    if way * (first.value - start.value) < abs(end.value - start.value) / 4:
        return False
    parts = functools.partial(run.parts, key)
    is_past = way * (end.value - first.value) > 0
    return not is_past or (
        chance_by_sampling(run.metrics[key], parts, first.step, end.step) > FALSE_ALARMS
    )


def _recovers(glossary: Glossary, key: Key, start: Point, end: Point) -> bool:
    """Whether less of a gain is new than is won back, and than had been gained before."""
    series, way = trusted(glossary, key), np.sign(end.value - start.value)
    earlier = np.sort(way * series.values[series.steps < start.step])
    if len(earlier) < 3 or not is_gain(glossary.metric(key), way):
        return False
    best = earlier[-max(3, len(earlier) // 10)]  # so that no lucky value sets it
    new, regained, old = (
        way * end.value - best,
        best - way * start.value,
        best - way * series.values[0],
    )
    return bool(new < min(regained, old))


def _first(series: Series) -> Point:
    at = np.flatnonzero(np.isfinite(series.values))[0]
    return Point(int(series.steps[at]), float(series.values[at]))


def _of_landmarks(glossary: Glossary, watched: Watched) -> Iterator[Evidence]:
    run, key = glossary.run, watched.key
    for change in watched.landmarks:
        first, (start, end, *rest) = _first(run.metrics[key]), change.course
        yield Evidence(
            title=watched.title,
            key=key,
            subject=glossary.subject(key),
            kind=change.kind,
            before=change.before,
            after=change.after,
            course=change.course,
            p_value=change.p_value,
            flagged=change.flagged,
            first=first,
            baselines=tuple(glossary.baselines(key, end.step)),
            only_returns=not rest and _only_returns(run, key, first, start, end),
            restates_loss=bool(watched.restates_loss),
            recovers=not rest and _recovers(glossary, key, start, end),
            occasion=change.occasion,
        )


def _of_stage(glossary: Glossary, moment: Moment) -> Evidence:
    series, ends = glossary.run.metrics[moment.key], (moment.before, moment.after)
    return Evidence(
        title=moment.stage,
        key=moment.key,
        subject=glossary.subject(moment.key),
        kind="stage",
        before=moment.before,
        after=moment.after,
        course=tuple(point for step in ends if (point := point_at(series, step))),
        p_value=None,
        flagged=any(step in series.notes for step in ends),
        first=_first(series),
        baselines=tuple(glossary.baselines(moment.key, moment.after)),
    )


def _scores_between(glossary: Glossary, before: int, after: int) -> Iterator[Course]:
    """The loss and the accuracy, at the nearest steps that enclose a span."""
    for key, title in glossary.scores.items():
        series = glossary.run.metrics[key]
        if ends := enclosing(series.steps, before, after):
            first, last = (point_at(series, step) for step in ends)
            if first and last and first.step < last.step:
                yield Course(title, first, last, None)


def _rank(found: Evidence, moments: Sequence[Moment]) -> tuple[object, ...]:
    """Those that say most come first, and so give a phase its span and its name."""
    is_moment = any(found.is_of(moment) for moment in moments)
    return (
        found.kind != "stage",
        not is_moment,
        found.restates_loss,
        found.is_internal,
        found.subject == "needs",
        bool(found.key.label),
        found.p_value or 0,
    )


class Span(NamedTuple):
    before: float
    after: float
    must_lead: bool = False  # it joins no group but one of nearly its own span
    may_lead: bool = True
    stands_alone: bool = True  # its group is kept even if no other member could have led
    lasts_until: float | None = None  # of an onset, whose span holds only the start of its move


def _inside(one: Span, other: Span) -> float:
    """The share of `one` that lies within `other`."""
    shared = min(one.after, other.after) - max(one.before, other.before)
    if one.after == one.before:
        return float(shared >= 0)
    return max(0, shared) / (one.after - one.before)


def _fit(span: Span, leader: Span) -> float:
    """0 unless it may join the leader's group."""
    own, theirs = _inside(span, leader), _inside(leader, span)
    if span.must_lead:
        fits = min(own, theirs) >= 0.5
    else:
        is_short = span.after - span.before <= _LONGEST * (leader.after - leader.before)
        fits = own >= 0.5 or (theirs >= 0.5 and is_short)
    if not fits and span.lasts_until is not None:
        return _fit(span._replace(after=span.lasts_until, lasts_until=None), leader)
    return own + theirs if fits else 0.0


def gathered(spans: Sequence[Span]) -> list[list[int]]:
    """Groups of indices in order of time, each with its leader first. Earlier `spans` lead first.

    Each is compared with a leader and never with another member, so a chain of overlapping spans
    cannot join two groups into one.
    """
    leaders: list[int] = []
    for index, span in enumerate(spans):
        others = [spans[leader] for leader in leaders]
        if any(_fit(span, other) for other in others):
            continue
        is_apart = all(max(_inside(span, x), _inside(x, span)) <= _MOST_SHARED for x in others)
        if span.must_lead or (span.may_lead and is_apart and len(leaders) < _MOST_GROUPS):
            leaders.append(index)
    groups = {leader: [leader] for leader in leaders}
    for index, span in enumerate(spans):
        fits = {leader: _fit(span, spans[leader]) for leader in leaders}
        if index not in groups and any(fits.values()):
            groups[max(fits, key=fits.__getitem__)].append(index)
    kept = [
        [leader, *others]
        for leader, *others in groups.values()
        if spans[leader].stands_alone or any(spans[other].may_lead for other in others)
    ]
    return sorted(kept, key=lambda group: spans[group[0]].before + spans[group[0]].after)
