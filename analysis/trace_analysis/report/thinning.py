"""Long series, thinned for drawing so that every spike and every gap is still seen."""

import itertools

import numpy as np

from trace_analysis.store.results import Series


def _edges(count: int, buckets: int) -> np.ndarray:
    """From 0 to `count`. A quarter of the buckets grow geometrically, for a logarithmic axis."""
    even, early = np.linspace(0, count, 3 * buckets // 4), np.geomspace(1, count, buckets // 4)
    return np.union1d(even.round(), early.round()).astype(int)


def envelope(
    x: np.ndarray, low: np.ndarray, high: np.ndarray, buckets: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A band that covers the given one, with a point in the middle of each bucket."""
    if len(x) <= 2 * buckets:
        return x, low, high
    edges = _edges(len(x), buckets)
    firsts, lasts = edges[:-1], edges[1:] - 1
    middles = np.r_[x[0], (x[firsts] + x[lasts])[1:-1] / 2, x[-1]]
    return middles, np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)


def thinned(series: Series, buckets: int) -> Series:
    """Keeps the least, the greatest and one undefined value of each bucket, and the ends."""
    count = len(series.steps)
    is_finite = np.isfinite(series.values)
    lows, highs = (np.where(is_finite, series.values, never) for never in (np.inf, -np.inf))
    kept = [0, count - 1]
    for start, stop in itertools.pairwise(_edges(count, buckets)):
        own = slice(start, stop)
        kept += [start + lows[own].argmin(), start + highs[own].argmax()]
        if not is_finite[own].all():
            kept.append(start + is_finite[own].argmin())
    return series.where(np.unique(kept))
