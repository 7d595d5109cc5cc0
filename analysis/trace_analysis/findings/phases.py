"""Phases: the landmarks that fall together in time, each with what it must be judged against."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings import meanings, roles
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.mechanisms.records import Moment
from trace_analysis.findings.records import (
    Baseline,
    Course,
    Evidence,
    Phase,
    Point,
    Subject,
    Watched,
)
from trace_analysis.findings.shown import plots_of, references_of, scores_of
from trace_analysis.findings.spans import Span, gathered
from trace_analysis.findings.watching import chance_by_sampling
from trace_analysis.store.metrics import Key, Series
from trace_analysis.store.stored_run import StoredRun

_AS_FAR, _OFTEN = 0.8, 6  # a share of a turn's size; and moves, which make three round trips


def _point(series: Series, step: int) -> Point | None:
    at = np.flatnonzero((series.steps == step) & np.isfinite(series.values))
    return Point(step, float(series.values[at[0]])) if len(at) else None


def subject_of(run: StoredRun, key: Key) -> Subject:
    if not run.index.signals[key.signal].built_in:
        return "own"
    if roles.is_ablation(key):
        return "needs"
    return "outputs" if key.signal in roles.PERFORMANCE else "inside"


def baselines_of(run: StoredRun, key: Key, step: int) -> Iterator[Baseline]:
    """The dashed lines of its figures, and a probe's control task, at one step."""
    drawn = [
        reference
        for signal, plot in plots_of(run)
        if signal == key.signal and key.metric in plot.metrics
        for reference in references_of(run.metrics, signal, plot, [key])[key]
    ]
    is_own = subject_of(run, key) == "own"
    for other in dict.fromkeys([*drawn, *([] if is_own else roles.controls_of(key))]):
        if other in run.metrics and (point := _point(run.metrics[other], step)):
            name = roles.spelled(other.metric) if is_own else meanings.baseline_name(other.metric)
            yield Baseline(name, point.value)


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


def _recurs(series: Series, size: float) -> bool:
    """Noise that flips between two levels and later stops can pass the test of a turn."""
    return bool(np.sum(np.abs(np.diff(series.values)) >= _AS_FAR * abs(size)) >= _OFTEN)


def _first(series: Series) -> Point:
    at = np.flatnonzero(np.isfinite(series.values))[0]
    return Point(int(series.steps[at]), float(series.values[at]))


def _of_landmarks(run: StoredRun, watched: Watched) -> Iterator[Evidence]:
    for change in watched.landmarks:
        key, first, (start, end, *rest) = (
            watched.key,
            _first(run.metrics[watched.key]),
            change.course,
        )
        yield Evidence(
            title=watched.title,
            key=key,
            subject=subject_of(run, key),
            kind=change.kind,
            before=change.before,
            after=change.after,
            course=change.course,
            p_value=change.p_value,
            flagged=change.flagged,
            first=first,
            baselines=tuple(baselines_of(run, key, end.step)),
            only_returns=not rest and _only_returns(run, key, first, start, end),
            restates_loss=bool(watched.restates_loss),
            recurs=bool(rest) and _recurs(run.metrics[key], end.value - start.value),
        )


def _of_stage(run: StoredRun, moment: Moment) -> Evidence:
    series, ends = run.metrics[moment.key], (moment.before, moment.after)
    return Evidence(
        title=moment.stage,
        key=moment.key,
        subject=subject_of(run, moment.key),
        kind="stage",
        before=moment.before,
        after=moment.after,
        course=tuple(point for step in ends if (point := _point(series, step))),
        p_value=None,
        flagged=any(step in series.notes for step in ends),
        first=_first(series),
        baselines=tuple(baselines_of(run, moment.key, moment.after)),
    )


def scores_between(run: StoredRun, before: int, after: int) -> Iterator[Course]:
    """The validation loss and accuracy, at the nearest steps that enclose a span."""
    for key, title in scores_of(run).items():
        if (series := run.metrics.get(key)) is not None:
            steps = series.steps
            ends = steps[steps <= before].max(initial=-1), steps[steps >= after][:1].sum()
            first, last = (_point(series, int(step)) for step in ends)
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


def phases_of(
    run: StoredRun, moments: Sequence[Moment], watched: Sequence[Watched]
) -> tuple[tuple[Phase, ...], tuple[Evidence, ...]]:
    """The phases in order of time, and the landmarks that belong to none."""
    every = [_of_stage(run, moment) for moment in moments if moment.stage]
    every += [found for series in watched for found in _of_landmarks(run, series)]
    every.sort(key=lambda found: _rank(found, moments))
    spans = [
        Span(
            found.before,
            found.after,
            must_lead=any(found.is_of(moment) for moment in moments),
            may_lead=not (found.restates_loss or found.recurs),
            stands_alone=not (found.is_internal and found.key.label),
            lasts_until=found.course[1].step if found.kind == "onset" else None,
        )
        for found in every
    ]
    groups, phases = gathered(spans), []
    for group in groups:
        before, after = every[group[0]].before, every[group[0]].after
        scores = tuple(scores_between(run, before, after))
        phases.append(Phase(before, after, tuple(every[index] for index in group), scores))
    placed = {index for group in groups for index in group}
    return tuple(phases), tuple(found for i, found in enumerate(every) if i not in placed)
