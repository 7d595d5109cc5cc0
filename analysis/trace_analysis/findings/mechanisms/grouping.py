"""Which tokens are learned at the same time. Shapes: K steps, N tokens.

Any clustering divides a smooth spread of times into as many groups as it is asked for. So k-means
only proposes where to divide, and a division stands if few tokens are learned in between.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.cluster.vq
import scipy.optimize

from trace_analysis.findings.landmarks.trend import axis_of

_LEAST_SCORE, _MOST_IN_VALLEY = 3.5, 0.6  # in standard errors, and as a share of the lower peak
_LEAST_SHARE, _LEAST_TOKENS = 0.02, 10
_LEAST_GAIN, _GAIN_OVER_NOISE = 0.1, 4  # of the gain of tokens that gain much; times its own jitter
_MOST_CENTRES, _MOST_CLUSTERED = 4, 4096
# Tokens that share an early gain may part later, so times are also counted from where the mean
# loss had made these shares of its fall.
_STARTS = (0.0, 0.5, 0.8)


class _Valley(NamedTuple):
    score: float
    time: float


def falls_of(losses: np.ndarray) -> np.ndarray:
    """[K - 1, N]: how far the nearest curve that never rises falls in each interval."""
    fits = [scipy.optimize.isotonic_regression(curve, increasing=False).x for curve in losses.T]
    return -np.diff(np.transpose(fits), axis=0)


def are_learned(losses: np.ndarray, falls: np.ndarray) -> np.ndarray:
    """[N]: whether the loss fell by more than it wanders, and stayed down."""
    gains, jitter = falls.sum(0), np.median(np.abs(np.diff(losses, 2, axis=0)), axis=0)
    least = np.maximum(_LEAST_GAIN * np.quantile(gains, 0.99), _GAIN_OVER_NOISE * jitter)
    return (gains > least) & (losses[0] - np.median(losses[-3:], axis=0) > gains / 2)


def _centres(times: np.ndarray) -> Iterator[tuple[float, float]]:
    """Neighbouring pairs, for each number of clusters."""
    sample = np.quantile(times, np.linspace(0, 1, min(len(times), _MOST_CLUSTERED)))
    for count in range(2, _MOST_CENTRES + 1):
        start = np.linspace(np.quantile(sample, 0.01), np.quantile(sample, 0.99), count)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster
            centres, _ = scipy.cluster.vq.kmeans2(sample, start, minit="matrix")
        yield from itertools.pairwise(np.sort(centres).tolist())


def _valley(times: np.ndarray, examples: np.ndarray, early: float, late: float) -> _Valley:
    """Tokens are counted in equal windows. Errors count examples, since their tokens are alike."""

    def near(time: float) -> np.ndarray:
        return np.bincount(examples, np.abs(times - time) < (late - early) / 6)

    middle = min(np.linspace(early, late, 7)[2:-2].tolist(), key=lambda time: near(time).sum())
    peak, valley = min(near(early), near(late), key=np.sum), near(middle)
    if valley.sum() > _MOST_IN_VALLEY * peak.sum():
        return _Valley(0.0, middle)
    error = max(np.std(peak - valley) * len(peak) ** 0.5, (peak.sum() + valley.sum() + 1) ** 0.5)
    return _Valley(float((peak.sum() - valley.sum()) / error), middle)


def _earlier_side(
    falls: np.ndarray, middles: np.ndarray, examples: np.ndarray, least: float
) -> np.ndarray | None:
    """[N]: which tokens lie before the clearest valley, if there is one."""
    made, rng = np.cumsum(falls.sum(1)), np.random.default_rng(0)
    # Without this, every gap between checkpoints would be a valley.
    blur = 2 * rng.random(len(examples)) - 1
    for start in sorted({int(np.searchsorted(made, share * made[-1])) for share in _STARTS}):
        later = falls[start:]
        # A token with little left to gain by then was learned before.
        is_left = later.sum(0) > _LEAST_GAIN * falls.sum(0)
        if is_left.sum() < 2 * least:
            break
        times = middles[start:] @ later[:, is_left] / later[:, is_left].sum(0) + blur[is_left]
        found = (_valley(times, examples[is_left], *pair) for pair in _centres(times))
        sound = [v for v in found if least <= np.sum(times < v.time) <= len(times) - least]
        if sound and max(sound).score > _LEAST_SCORE:
            earlier = ~is_left
            earlier[is_left] = times < max(sound).time
            return earlier
    return None


def span_of(falls: np.ndarray) -> tuple[int, int]:
    """The two steps, by index, between which these tokens make the middle half of their gain."""
    made = np.cumsum(falls.sum(1))
    first, last = np.searchsorted(made, [made[-1] / 4, 3 * made[-1] / 4])
    return int(first), int(last) + 1


def groups_of(steps: np.ndarray, falls: np.ndarray, examples: np.ndarray) -> list[np.ndarray]:
    """The tokens of each group, in order of time. `examples` [N] numbers each one's example."""
    axis, least = axis_of(steps), max(_LEAST_TOKENS, _LEAST_SHARE * falls.shape[1])
    middles = (axis[1:] + axis[:-1]) / 2

    def divided(tokens: np.ndarray) -> list[np.ndarray]:
        earlier = _earlier_side(falls[:, tokens], middles, examples[tokens], least)
        if earlier is None:
            return [tokens]
        early, late = tokens[earlier], tokens[~earlier]
        is_one_time = span_of(falls[:, early]) == span_of(falls[:, late])
        return [tokens] if is_one_time else divided(early) + divided(late)

    return divided(np.arange(falls.shape[1])) if falls.shape[1] else []
