"""Heads and blocks between two steps: whose attention changed, and which the model needs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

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


def _describes(run: StoredRun, head: str, score: Shift, span: Span) -> bool:
    name = HEADS, f"uniform({score.metric})", head
    even = next(key for key in run.metrics if (key.signal, key.metric, key.label) == name)
    return bool(score.end >= max(_ROLE_SCORE, _ROLE_TIMES_EVEN * _at(run, even, span)[1]))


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
    scores = [shift for shift in shifts if not shift.is_cost]
    held = [score for score in scores if _describes(run, part, score, span)]
    taken = [score for score in held if score.clear and score.end - score.start >= _ROLE_RISE]
    role = max(taken, key=lambda score: score.size, default=None)
    cost = sum(shift.size for shift in shifts if shift.is_cost)
    return Candidate(
        part,
        max((score.size for score in scores), default=0.0),
        tuple(shifts),
        role=role.metric if role else "",
        fed_by=_feeders(run, part, role, span[1]) if role else (),
        holds_role=bool(held),
        change_in_need=cost and cost / unit,
    )


def _outstanding(sizes: Mapping[str, float]) -> set[str]:
    """Where most parts are alike, none stands out."""
    least = max([_LEAST_STRENGTH, *(_SHARE_OF_BEST * size for size in sizes.values())])
    large = {part for part, size in sizes.items() if size >= least}
    return large if 2 * len(large) <= len(sizes) else set()


def _final_cost(part: Candidate) -> float:
    return part.cost.end if part.cost else 0.0


def by_need(parts: Sequence[Candidate]) -> list[Candidate]:
    return sorted(parts, key=_final_cost, reverse=True)


def _ranked(run: StoredRun, keys: Sequence[Key], span: Span) -> tuple[Candidate, ...]:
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
    strong = _outstanding({one.part: one.strength for one in found})
    needed = _outstanding({one.part: unit and _final_cost(one) / unit for one in found})
    return tuple(
        dataclasses.replace(
            one,
            leads=bool(one.role or (one.score and one.part in strong)),
            needed=bool(one.part in needed and one.cost and one.cost.end > 2 * one.cost.error),
        )
        for one in sorted(by_need(found), key=lambda one: -one.strength)
    )


def suspicion(head: Candidate) -> float:
    """How well worth a fork it is. Either kind of change is a hint, which the fork then tests."""
    return head.strength + head.change_in_need


def suspects(heads: Sequence[Candidate]) -> list[Candidate]:
    """Those that took a role or stand out in `suspicion`."""
    strong = _outstanding({head.part: suspicion(head) for head in heads})
    return [h for h in heads if h.role or (h.part in strong and any(s.clear for s in h.shifts))]


def ranked_parts(run: StoredRun, span: Span) -> tuple[tuple[Candidate, ...], tuple[Candidate, ...]]:
    """The heads and the blocks."""
    keys = [key for key in run.metrics if key.signal == HEADS and key.label]
    of_heads = [key for key in keys if key.metric == "ablation" or roles.is_head_score(key.metric)]
    of_blocks = [key for key in keys if key.metric == "block_ablation"]
    return _ranked(run, of_heads, span), _ranked(run, of_blocks, span)
