"""Each part's term of the integral of a score's gradient along the straight path of a span.

This is loss change allocation (Lan et al. 2019). The terms of a partition must sum to the change in
the score, which is known exactly. So each stretch of the path checks its own quadrature, and the
worst is halved until they all agree. Shapes: F folds, P parts that moved.
"""

import functools
from typing import NamedTuple

import numpy as np

from trace_analysis.attribution.partition import DISCRETE
from trace_analysis.attribution.score import Score
from trace_analysis.attribution.span import Span
from trace_analysis.findings.parts import TOLERANCE

_NODES, _MOST_STRETCHES = 5, 6  # Gauss-Legendre points on a stretch


class Allocation(NamedTuple):
    terms: dict[str, np.ndarray]  # [F], by part
    changes: np.ndarray  # [F], which sum to the score's
    points: int  # of the quadrature


class _Stretch(NamedTuple):
    start: float
    end: float
    terms: np.ndarray  # [F, P]
    error: float


def allocated(score: Score, span: Span) -> Allocation:
    folds = range(len(score.folds))
    in_partition = np.array([name in span.regions.partition for name in span.moved])

    def by_fold(values: np.ndarray) -> np.ndarray:
        return np.array([values[fold].sum() for fold in score.folds]) / len(values)

    @functools.cache
    def score_at(progress: float) -> np.ndarray:
        return by_fold(score.values(span.at(progress)))

    def slopes_at(progress: float) -> list[np.ndarray]:
        point = span.at(progress)
        cells = (score.gradient_in(span.smooth, point, [x], span.cell_slopes) for x in folds)
        return list(map(span.slopes, cells))

    def stretch(start: float, end: float) -> _Stretch:
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        half = (end - start) / 2
        slopes = [slopes_at(start + half * (1 + node)) for node in nodes.tolist()]
        terms = half * np.tensordot(weights, slopes, 1)
        misses = terms @ in_partition - (score_at(end) - score_at(start))
        # The folds' misses may cancel by chance, which would say nothing of the parts' terms.
        return _Stretch(start, end, terms, max(abs(misses.sum()), float(np.linalg.norm(misses))))

    first = by_fold(score.values(span.done([])))
    changes, stretches = score_at(1.0) - first, [stretch(0.0, 1.0)]
    allowed = TOLERANCE * abs(changes.sum())
    while sum(one.error for one in stretches) > allowed and len(stretches) < _MOST_STRETCHES:
        *stretches, (start, end, *_) = sorted(stretches, key=lambda one: one.error)
        stretches += [stretch(start, (start + end) / 2), stretch((start + end) / 2, end)]
    terms = dict(zip(span.moved, np.sum([one.terms for one in stretches], 0).T, strict=True))
    if DISCRETE in terms:  # the path begins with their jump
        terms[DISCRETE] = score_at(0.0) - first
    return Allocation(terms, changes, _NODES * len(stretches))
