"""How far a series goes to and fro between checkpoints, which more examples do not lessen.

A swing is how far a value lies outside the range of its two neighbours. A curve that never turns
has none, however steep it is, so swings measure noise without a model of the trend.
"""

import functools
from collections.abc import Sequence

import numpy as np

_LEAST_POINTS = 5  # with fewer, one true turn would pass for the usual swing
_POINTS_FOR_AN_EVENT = 6  # one swing in so many may be a spike or a true turn, and is left out
_SEVERAL, _FOR_A_QUARTILE = 3, 4
_LARGE_JITTER = 0.1  # of the largest value
_SIMULATED_SERIES, _SIMULATED_POINTS = 20_000, 40
_USUAL_BEND = 0.6745 * np.sqrt(6)  # the median size of white noise's second differences
CLEARLY = 1.96  # standard errors, for a test at 5%


def _swings(values: np.ndarray) -> np.ndarray:
    """[..., N] to [..., N - 2]."""
    before, middle, after = values[..., :-2], values[..., 1:-1], values[..., 2:]
    return np.abs(middle - middle.clip(np.minimum(before, after), np.maximum(before, after)))


def usual_swing(values: np.ndarray) -> float:
    """The upper quartile of the swings, which is about the deviation of white noise."""
    if len(values) < _LEAST_POINTS:
        return 0.0
    return float(np.quantile(_swings(values), 0.75, method="lower"))


def _roughness(values: np.ndarray) -> np.ndarray:
    swings = np.sort(_swings(values))
    kept = swings.shape[-1] - swings.shape[-1] // _POINTS_FOR_AN_EVENT
    return np.sqrt(np.mean(swings[..., :kept] ** 2, axis=-1))


def _without_one_event(values: np.ndarray) -> float:
    """The roughness without the largest swing, as of a true turn, or its point, as of a spike."""
    swings = _swings(values)
    worst = int(swings.argmax())
    rests = np.delete(swings, worst), _swings(np.delete(values, worst + 1))
    return float(np.sqrt(min(np.mean(rest**2) for rest in rests)))


@functools.cache
def _of_white_noise(count: int) -> tuple[float, float]:
    """Its mean roughness at a deviation of 1, and the factor that allows for `count` being small.

    With that factor, its last value differs `CLEARLY` from its first in 5% of series.
    """
    noise = np.random.default_rng(0).standard_normal((_SIMULATED_SERIES, count))
    roughness = _roughness(noise)
    scores = np.abs(noise[:, -1] - noise[:, 0]) / np.sqrt(2) / roughness.clip(1e-12)
    return float(roughness.mean()), float(np.quantile(scores, 0.95) * roughness.mean() / CLEARLY)


def jitter(values: np.ndarray, explained: float = 0.0) -> float:
    """The deviation of the noise in finite `values`, beyond the `explained` one of their examples.

    It is raised for being estimated from few points, so that it can be used as if it were known.
    One turn or spike in a series that is otherwise as smooth as its errors may be jitter if it is
    small, but is no evidence of large jitter.
    """
    if len(values) < 3:
        return 0.0
    usual, caution = _of_white_noise(int(np.clip(len(values), _LEAST_POINTS, _SIMULATED_POINTS)))
    if explained and len(values) <= _LEAST_POINTS:
        # Such caution would hide nearly any change that is not steady. The errors must serve.
        caution = 1.0
    found = caution * max(0.0, float(_roughness(values)) / usual - explained)
    if len(values) >= _LEAST_POINTS and _without_one_event(values) / usual < explained:
        return min(found, max(_LARGE_JITTER * float(np.abs(values).max()), _SEVERAL * explained))
    return found


def jitter_of_change(values: np.ndarray, sampling: float) -> float:
    """That of the difference of two `values`, beyond its `sampling` error."""
    return 2**0.5 * jitter(values, sampling / 2**0.5)


def typical_jitter(alike: Sequence[np.ndarray]) -> float:
    """The upper quartile over series of one kind, which many tell well even from few points."""
    found = [
        _roughness(values) / _of_white_noise(min(len(values), _SIMULATED_POINTS))[0]
        for values in alike
        if len(values) >= _LEAST_POINTS
    ]
    return float(np.quantile(found, 0.75)) if len(found) >= _FOR_A_QUARTILE else 0.0


def unevenness(values: np.ndarray) -> float:
    """The deviation of noise that is too small to turn a steep curve, and so makes no swing."""
    if len(values) < _LEAST_POINTS:
        return 0.0
    return float(np.quantile(np.abs(np.diff(values, 2)), 0.5, method="lower") / _USUAL_BEND)


def resolution(values: np.ndarray) -> float:
    """The smallest swing, if there are several: the unit of counts, or of rounded values."""
    swings = _swings(values)
    return float(swings[swings > 0].min()) if np.count_nonzero(swings) >= _SEVERAL else 0.0
