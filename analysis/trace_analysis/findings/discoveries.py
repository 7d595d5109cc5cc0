"""Which of many series' landmarks to believe, so that 5% of a report's discoveries are false."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trace_analysis.findings.landmarks.search import FALSE_ALARMS, MIN_POINTS
from trace_analysis.findings.records import Watched

# Series with a label can number hundreds. They share this much of the allowance between them, so
# that they cannot drown the few without one.
_LABELLED_SHARE = 0.25
# Under heavy tails the smallest p-values are too small, and the rule at full level lets in 10%.
LEVEL = FALSE_ALARMS / 2


def thresholds(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each series, the p-value to beat by Benjamini and Hochberg's rule, with `weights`.

    `p_values` has each series' smallest, and `weights` sum to 1. A series' further landmarks are
    held to the same threshold (Benjamini and Bogomolov 2014).
    """
    ranks = np.arange(1, len(p_values) + 1)
    passing = np.sort(p_values / weights) <= LEVEL * ranks
    return np.minimum(LEVEL * ranks[passing].max(initial=0) * weights, FALSE_ALARMS)


def _weights(watched: Sequence[Watched]) -> np.ndarray:
    labelled = np.array([bool(series.key.label) for series in watched])
    weights = np.where(
        labelled,
        _LABELLED_SHARE / max(1, labelled.sum()),
        (1 - _LABELLED_SHARE) / max(1, (~labelled).sum()),
    )
    return weights / weights.sum()


def controlled(watched: Sequence[Watched]) -> list[Watched]:
    """With the landmarks that do not survive moved to `candidates`."""
    tested = [series for series in watched if series.points >= MIN_POINTS]
    if not tested:
        return list(watched)
    smallest = [min((found.p_value for found in s.landmarks), default=1.0) for s in tested]
    limits = thresholds(np.array(smallest), _weights(tested))
    limit = {series.key: limit for series, limit in zip(tested, limits, strict=True)}
    return [
        dataclasses.replace(
            series,
            landmarks=tuple(x for x in series.landmarks if x.p_value <= limit[series.key]),
            candidates=tuple(x for x in series.landmarks if x.p_value > limit[series.key]),
        )
        for series in watched
    ]
