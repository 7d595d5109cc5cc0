"""Heads and blocks, ranked by the change in their scores and ablation costs between two steps."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import scipy.special

from trace_analysis.findings import roles
from trace_analysis.findings.landmarks.search import FALSE_ALARMS, MIN_POINTS
from trace_analysis.findings.mechanisms.records import Candidate, Shift
from trace_analysis.findings.watching import error_of_change
from trace_analysis.store.metrics import Key, Series
from trace_analysis.store.stored_run import StoredRun

HEADS = "heads"
_LEAST_STRENGTH, _SHARE_OF_BEST = 0.1, 0.5
# A head has a role if its score rose by so much, to so much, and to so many times an even spread.
_ROLE_RISE, _ROLE_SCORE, _ROLE_TIMES_EVEN = 0.15, 0.3, 2.0
_FEEDS, _MOST_FEEDERS = 0.1, 4  # the share of a score that ablating a feeder takes away
Span = tuple[int, int]


def key_of(part: str, metric: str) -> Key:
    """The induction score is measured on repeats of random tokens, and so on no split."""
    return Key(HEADS, metric, "val" * (metric != "induction"), label=part)


def _at(run: StoredRun, key: Key, span: Span) -> np.ndarray:
    series = run.metrics[key]
    return series.values[np.searchsorted(series.steps, span)]


def _jitter(series: Series, span: Span) -> float:
    """The error that noise from one checkpoint to the next gives a difference, near a span."""
    first, last = np.searchsorted(series.steps, span)
    values = series.values[max(0, first - MIN_POINTS) : last + MIN_POINTS + 1]
    bends = np.diff(values[np.isfinite(values)], 2)
    return 1.4826 * float(np.median(np.abs(bends))) / 3**0.5 if len(bends) >= MIN_POINTS else 0.0


def _shift(run: StoredRun, key: Key, span: Span, level: float) -> Shift:
    series, (start, end) = run.metrics[key], _at(run, key, span).tolist()
    sampling, dof = error_of_change(series, functools.partial(run.parts, key), *span)
    error = float(np.hypot(sampling, _jitter(series, span)))
    is_clear = abs(end - start) > -scipy.special.stdtrit(dof, level / 2) * error
    return Shift(key.metric, start, end, error, bool(is_clear and not series.notes.keys() & span))


def _role(run: StoredRun, head: str, shifts: Sequence[Shift], span: Span) -> Shift | None:
    def is_role(shift: Shift) -> bool:
        name = HEADS, f"uniform({shift.metric})", head
        even = next(key for key in run.metrics if (key.signal, key.metric, key.label) == name)
        least = max(_ROLE_SCORE, _ROLE_TIMES_EVEN * _at(run, even, span)[1])
        return shift.end - shift.start >= _ROLE_RISE and shift.end >= least

    scores = [shift for shift in shifts if shift.clear and not shift.is_cost]
    return max(filter(is_role, scores), key=lambda shift: shift.size, default=None)


def _feeders(run: StoredRun, head: str, role: Shift, step: int) -> tuple[str, ...]:
    reliance = run.array(HEADS, f"reliance({role.metric})", step)
    if reliance is None or reliance.stderr is None:
        return ()
    names = reliance.coords["ablated"].tolist()
    falls, errors = (x[:, names.index(head)] for x in (reliance.value, reliance.stderr))
    least = np.maximum(max(_FEEDS * role.end, _SHARE_OF_BEST * np.nanmax(falls)), 3 * errors)
    return tuple(names[i] for i in np.argsort(-falls) if falls[i] >= least[i])[:_MOST_FEEDERS]


def _candidate(
    run: StoredRun, part: str, shifts: Sequence[Shift], span: Span, unit: float
) -> Candidate:
    score = max((shift.size for shift in shifts if not shift.is_cost), default=0.0)
    cost = sum(shift.size for shift in shifts if shift.is_cost)
    found = Candidate(part, score + (cost and cost / unit), tuple(shifts))
    if role := _role(run, part, shifts, span):
        return dataclasses.replace(
            found, role=role.metric, fed_by=_feeders(run, part, role, span[1])
        )
    return found


def _ranked(run: StoredRun, keys: Sequence[Key], span: Span) -> tuple[Candidate, ...]:
    """Where most parts changed alike, none leads but those that took a role."""
    shifts: dict[str, list[Shift]] = {}
    for key in keys:
        if np.isfinite(_at(run, key, span)).all():
            shifts.setdefault(key.label, []).append(
                _shift(run, key, span, FALSE_ALARMS / len(keys))
            )
    loss = Key(HEADS, "loss", "val")
    unit = abs(float(np.diff(_at(run, loss, span))[0])) if loss in run.metrics else 0.0
    unit = max([unit, *(s.size for own in shifts.values() for s in own if s.is_cost)])
    found = [_candidate(run, part, own, span, unit) for part, own in shifts.items()]
    least = max([_LEAST_STRENGTH, *(_SHARE_OF_BEST * one.strength for one in found)])
    strong = [one for one in found if one.strength >= least]
    leading = [one for one in strong if one.evidence and 2 * len(strong) <= len(found)]
    return tuple(
        dataclasses.replace(one, leads=bool(one.role) or one in leading)
        for one in sorted(found, key=lambda one: -one.strength)
    )


def ranked_parts(run: StoredRun, span: Span) -> tuple[tuple[Candidate, ...], tuple[Candidate, ...]]:
    """The heads and the blocks."""
    keys = [key for key in run.metrics if key.signal == HEADS and key.label]
    of_heads = [key for key in keys if key.metric == "ablation" or roles.is_head_score(key.metric)]
    of_blocks = [key for key in keys if key.metric == "block_ablation"]
    return _ranked(run, of_heads, span), _ranked(run, of_blocks, span)
