"""The moments in which performance changed, and the heads, blocks and tokens that moved with each.

Heads and blocks are compared at the checkpoints around a moment, in two ways: whose attention
changed, and which the model needs.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from trace_analysis.findings.changes import enclosing, error_of_change
from trace_analysis.findings.glossary import Glossary, is_head
from trace_analysis.findings.landmarks.search import FALSE_ALARMS, MIN_POINTS
from trace_analysis.findings.records import Candidate, Explanation, Moment, Shift, Watched, point_at
from trace_analysis.findings.stages import Stage
from trace_analysis.findings.swings import jitter_of_change
from trace_analysis.findings.tokens import TokenLosses
from trace_analysis.signals.display import is_performance
from trace_analysis.store.results import Key, Series

_MOST_MOMENTS = 6
_BEGUN = 0.1  # of the way from a series' low values to a stage's threshold
_LEAST_STRENGTH, _SHARE_OF_BEST = 0.1, 0.5
# A head has a role if its score rose by so much, to so much, and to so many times an even spread.
_ROLE_RISE, _ROLE_SCORE, _ROLE_TIMES_EVEN = 0.15, 0.3, 2.0
_FEEDS, _MOST_FEEDERS = 0.1, 4  # the share of a score that ablating a feeder takes away
Span = tuple[int, int]


def moments_of(
    glossary: Glossary, stages: Sequence[Stage], watched: Sequence[Watched]
) -> list[Moment]:
    """Every stage, and each transition that does not overlap one that is already taken."""
    found = [moment for stage in stages for moment in _rise_to(stage, glossary)]
    for moment in _transitions(watched, glossary):
        is_new = all(moment.before >= m.after or moment.after <= m.before for m in found)
        if is_new and len(found) < _MOST_MOMENTS:
            found.append(moment)
    return sorted(found, key=lambda moment: (moment.after, moment.before))


def _rise_to(stage: Stage, glossary: Glossary) -> Iterator[Moment]:
    run = glossary.run
    key, end = stage.key(run.metrics), stage.completion(run.metrics, run.steps_per_unit)
    if key is None or end is None or not is_performance(glossary.metric(key)):
        return
    series, sign = run.metrics[key], -1 if stage.falling else 1
    steps, values, *_ = series.where((series.steps < end) & np.isfinite(series.values))
    if len(steps):
        # A long wait may lie above the first values, as a chance level does.
        waited = np.interp(np.linspace(steps[0], steps[-1], 100), steps, sign * values)
        low = np.quantile(waited, _BEGUN)
        waiting = sign * values <= max(low, low + _BEGUN * (sign * stage.threshold - low))
        yield Moment(f"Stage {stage.name}", key, int(steps[waiting][-1]), end, stage.name)


def _transitions(watched: Sequence[Watched], glossary: Glossary) -> Iterator[Moment]:
    """Of performance, with no dull cause and not on training data: the loss first, labels last."""
    series = [
        w
        for w in watched
        if is_performance(glossary.metric(w.key))
        and w.key.split != "train"
        and w.key in glossary.run.measured
    ]
    for one in sorted(series, key=lambda w: (bool(w.key.label), w.key != glossary.loss)):
        for change in sorted(one.changes, key=lambda change: -abs(change.size)):
            if change.cause is None:
                yield Moment(one.title, one.key, change.before, change.after)


def explanations(
    glossary: Glossary,
    moments: Sequence[Moment],
    tokens: TokenLosses | None,
    folders: Mapping[str, str],
) -> tuple[Explanation, ...]:
    """Of the moments that have parts or tokens measured on both sides. `folders` are by skill.

    A moment's parts are those measured on its own skill, or else its folder, or else the splits.
    """
    by_skill: dict[str, list[Key]] = {}
    for key in filter(_part, glossary.with_role("attention", "ablation")):
        by_skill.setdefault(glossary.skill_of(key), []).append(key)
    found = []
    for moment in moments:
        skill = glossary.skill_of(moment.key)
        keys = by_skill.get(skill) or by_skill.get(folders.get(skill, "")) or by_skill.get("", [])
        heads = {_part(x) for x in keys if is_head(x) or glossary.metric(x).role == "attention"}
        of_heads = [key for key in keys if _part(key) in heads]
        of_blocks = [key for key in keys if _part(key) not in heads]
        grids = [glossary.run.metrics[key].steps for key in keys]
        steps = functools.reduce(np.intersect1d, grids) if grids else np.array([])
        gain = None
        if tokens and (ends := enclosing(tokens.steps, moment.before, moment.after)):
            gain = tokens.gain(*ends)
        if span := enclosing(steps, moment.before, moment.after):
            ranked = _ranked(glossary, of_heads, span), _ranked(glossary, of_blocks, span)
            found.append(Explanation(moment, span, *ranked, gain))
        elif gain:
            found.append(Explanation(moment, None, (), (), gain))
    return tuple(found)


def _part(key: Key) -> str:
    """The head, block or layer that a series is of."""
    return key.label or key.layer


def _ranked(glossary: Glossary, keys: Sequence[Key], span: Span) -> tuple[Candidate, ...]:
    shifts: dict[str, list[Shift]] = {}
    for key in keys:
        if np.isfinite(_at(glossary.run.metrics[key], span)).all():
            shift = _shift(glossary, key, span, FALSE_ALARMS / len(keys))
            shifts.setdefault(_part(key), []).append(shift)
    costs = [shift for own in shifts.values() for shift in own if shift.is_cost]
    unit = 0.0
    if costs:
        unit = max(_change_in_loss(glossary, costs[0].key, span), *(cost.size for cost in costs))
    found = [_candidate(glossary, part, own, span, unit) for part, own in shifts.items()]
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


def _at(series: Series, span: Span) -> np.ndarray:
    return series.values[np.searchsorted(series.steps, span)]


def _jitter(series: Series, span: Span, sampling: float) -> float:
    """The error that noise from one checkpoint to the next gives a difference, near a span."""
    first, last = np.searchsorted(series.steps, span)
    values = series.values[max(0, first - MIN_POINTS) : last + MIN_POINTS + 1]
    bends = np.diff(values[np.isfinite(values)], 2)
    if len(bends) < MIN_POINTS:  # most of them would be the move itself
        return jitter_of_change(values[np.isfinite(values)], sampling)
    return 1.4826 * float(np.median(np.abs(bends))) / 3**0.5


def _shift(glossary: Glossary, key: Key, span: Span, level: float) -> Shift:
    series = glossary.run.metrics[key]
    start, end = _at(series, span).tolist()
    sampling, dof = error_of_change(series, functools.partial(glossary.run.parts, key), *span)
    error = float(np.hypot(sampling, _jitter(series, span, sampling)))
    is_beyond_error = abs(end - start) > -scipy.special.stdtrit(dof, level / 2) * error
    is_clear = bool(is_beyond_error and not series.notes.keys() & span)
    return Shift(key, glossary.metric(key), start, end, error, is_clear)


def _change_in_loss(glossary: Glossary, cost: Key, span: Span) -> float:
    """On the ablation's own examples if its signal gives a loss, and else of the run's loss."""
    losses = glossary.with_role("loss")
    own = (key for key in losses if (key.signal, key.split) == (cost.signal, cost.split))
    if (loss := next(own, glossary.loss)) is None:
        return 0.0
    start, end = (point_at(glossary.run.metrics[loss], step) for step in span)
    return abs(end.value - start.value) if start and end else 0.0


def _candidate(
    glossary: Glossary, part: str, shifts: Sequence[Shift], span: Span, unit: float
) -> Candidate:
    scores = [shift for shift in shifts if not shift.is_cost]
    held = [score for score in scores if _describes(glossary, score, span[1])]
    taken = [score for score in held if score.clear and score.end - score.start >= _ROLE_RISE]
    role = max(taken, key=lambda score: score.size, default=None)
    cost = next((shift.size for shift in shifts if shift.is_cost), 0)
    return Candidate(
        part,
        max((score.size for score in scores), default=0.0),
        tuple(shifts),
        role=role.metric if role else "",
        fed_by=_feeders(glossary, role, span[1]) if role else (),
        holds_role=bool(held),
        change_in_need=cost and cost / unit,
    )


def _describes(glossary: Glossary, score: Shift, step: int) -> bool:
    """Whether it ends high, and well above an even spread of attention, which is its baseline."""
    evens = (glossary.run.metrics[key] for key in glossary.companions(score.key, "baseline"))
    least = [_ROLE_TIMES_EVEN * point.value for even in evens if (point := point_at(even, step))]
    return score.end >= max([_ROLE_SCORE, *least])


def _feeders(glossary: Glossary, role: Shift, step: int) -> tuple[str, ...]:
    head, arrays = _part(role.key), glossary.arrays("reliance")
    own = (key for key in arrays if (key.signal, glossary.metric(key).of) == role.key[:2])
    reliance = next((glossary.array(key, step) for key in own), None)
    if reliance is None or head not in reliance.coords["head"]:
        return ()
    names, heads = (reliance.coords[dim].tolist() for dim in reliance.dims)
    stderr = np.zeros_like(reliance.value) if reliance.stderr is None else reliance.stderr
    falls, errors = (x[:, heads.index(head)] for x in (reliance.value, np.nan_to_num(stderr)))
    least = np.maximum(max(_FEEDS * role.end, _SHARE_OF_BEST * np.nanmax(falls)), 3 * errors)
    return tuple(names[i] for i in np.argsort(-falls) if falls[i] >= least[i])[:_MOST_FEEDERS]


def _outstanding(sizes: Mapping[str, float]) -> set[str]:
    """Where most parts are alike, none stands out."""
    least = max([_LEAST_STRENGTH, *(_SHARE_OF_BEST * size for size in sizes.values())])
    large = {part for part, size in sizes.items() if size >= least}
    return large if 2 * len(large) <= len(sizes) else set()


def _final_cost(part: Candidate) -> float:
    return part.cost.end if part.cost else 0.0


def by_need(parts: Sequence[Candidate]) -> list[Candidate]:
    return sorted(parts, key=_final_cost, reverse=True)


def suspicion(head: Candidate) -> float:
    """How well worth a fork it is. Either kind of change is a hint, which the fork then tests."""
    return head.strength + head.change_in_need


def suspects(heads: Sequence[Candidate]) -> list[Candidate]:
    """Those that took a role or stand out in `suspicion`."""
    strong = _outstanding({head.part: suspicion(head) for head in heads})
    return [h for h in heads if h.role or (h.part in strong and any(s.clear for s in h.shifts))]


class Pattern(NamedTuple):
    title: str
    tokens: list[str]
    shares: np.ndarray  # [steps, heads, queries, keys]


class Patterns(NamedTuple):
    steps: list[int]
    heads: list[str]
    examples: list[Pattern]


def patterns_of(glossary: Glossary, explained: Sequence[Explanation]) -> Patterns | None:
    """Where each head attended: at the first and the last checkpoint, and around each moment."""
    if not (keys := glossary.arrays("pattern")):
        return None
    signal = keys[0].signal  # another's examples may be of other steps and heads
    measured = [record.step for record in glossary.run.records(signal)]
    around = {step for one in explained for step in one.measured or () if step in measured}
    steps = sorted({measured[0], measured[-1], *around})
    heads, examples = [], []
    for key in (key for key in keys if key.signal == signal):
        arrays = [found for step in steps if (found := glossary.array(key, step))]
        if len(arrays) == len(steps):
            heads, tokens = (arrays[-1].coords[name].tolist() for name in ("head", "query"))
            shares = np.stack([found.value for found in arrays])
            examples.append(Pattern(glossary.metric(key).title, tokens, shares))
    return Patterns(steps, heads, examples) if examples else None


def highest_scores(glossary: Glossary) -> Iterator[Key]:
    """For each attention score, the head that has most of it at the last checkpoint."""
    by_metric: dict[tuple[str, str], dict[Key, float]] = {}
    for key in glossary.with_role("attention"):
        series = glossary.run.metrics[key]
        if key.label and np.isfinite(series.values[-1]) and series.steps[-1] not in series.notes:
            by_metric.setdefault(key[:2], {})[key] = series.values[-1]
    yield from (max(scores, key=scores.__getitem__) for scores in by_metric.values())
