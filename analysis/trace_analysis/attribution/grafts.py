"""The scores of grafts: one end of a span, with some parts taken from the other.

Shapes: N examples.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from trace_analysis.attribution.score import metric_of, score_of, scorer_of
from trace_analysis.attribution.span import Span
from trace_analysis.findings.parts import SideEffect
from trace_analysis.signals.study import Study
from trace_data import Skill

_ROUNDING = 1e-5  # of a score, in float32


class Ratio(NamedTuple):
    """Either is None where it is undefined."""

    value: float | None
    error: float | None


def ratio(numerators: np.ndarray, denominators: np.ndarray) -> Ratio:
    """Of the sums over independent examples or folds, with its error to first order."""
    total, count = float(denominators.sum()), len(denominators)
    if not total or not math.isfinite(value := float(numerators.sum()) / total):
        return Ratio(None, None)
    spread = float(np.linalg.norm(numerators - value * denominators)) / abs(total)
    return Ratio(value, spread * math.sqrt(count / (count - 1)) if count > 1 else None)


def is_beyond(change: Ratio, errors: float, size: float) -> bool:
    """Whether it exceeds so many of its errors, and the rounding of a score of that size."""
    least = errors * change.error if change.error else 0
    return bool(abs(change.value or 0) > max(least, _ROUNDING * abs(size)))


class Grafts:
    """The examples are in two halves: a group is chosen on the first, and scored on the second."""

    def __init__(self, study: Study, skill: Skill, span: Span) -> None:
        self.skill, self.score, self._span = skill, score_of(study, skill, folds=2), span
        self.choosing, self.scoring = 0, len(self.score.folds) - 1  # the same, for one example
        self.start, self.end = self.score.values(span.done([])), self.score.values(span.undone([]))
        self.change = ratio(self.end - self.start, self.score.weights)
        self._losses: dict[tuple[frozenset[str], int], np.ndarray] = {}

    def _lost(self, parts: Sequence[str], half: int) -> np.ndarray:
        if (key := (frozenset(parts), half)) not in self._losses:
            values = self.score.values(self._span.undone(parts), [half])
            self._losses[key] = (self.end - values)[self.score.folds[half]]
        return self._losses[key]

    def necessity(self, parts: Sequence[str], half: int | None = None) -> Ratio:
        """The share of the change that is lost when the end has these parts' old weights."""
        halves = range(len(self.score.folds)) if half is None else [half]
        lost = np.concatenate([self._lost(parts, one) for one in halves])
        examples = np.concatenate([self.score.folds[one] for one in halves])
        return ratio(lost, (self.end - self.start)[examples])

    def addition(self, parts: Sequence[str], fewer: Sequence[str], half: int) -> Ratio:
        """How much more of the score `parts` take back than `fewer` do, paired by example."""
        more = self._lost(parts, half) - self._lost(fewer, half)
        return ratio(more, self.score.weights[self.score.folds[half]])

    def sufficiency(self, parts: Sequence[str]) -> Ratio:
        """The share that is gained when the start has their new weights."""
        return ratio(self.score.values(self._span.done(parts)) - self.start, self.end - self.start)


def side_effects(
    study: Study, skills: Sequence[Skill], span: Span, parts: Sequence[str]
) -> list[SideEffect]:
    """What the old weights of `parts` do to each of `skills`, on the same examples at each end."""
    if not skills:
        return []
    scorer, found = scorer_of(study, skills), []
    scores = scorer(span.done([])), scorer(span.undone([])), scorer(span.undone(parts))
    for skill, (start, weights), (end, _), (graft, _) in zip(skills, *scores, strict=True):
        errors = scipy.stats.t.isf(0.025 / len(skills), max(1, len(skill) - 1))
        before, after = float(start.mean()), float(end.mean())
        changes = ratio(graft - end, weights), ratio(graft - start, weights)
        clear = [is_beyond(change, errors, after) for change in changes]
        harmed = all(clear) and bool(graft.mean() < min(before, after))
        named = skill.name, metric_of(skill), len(skill)
        found.append(SideEffect(*named, before, after, *changes[0], clear[0], harmed))
    return found
