"""Long logged series, thinned for drawing so that every spike and every gap is still seen."""

import itertools

import numpy as np

from trace_analysis.store.results import Series


def thinned(series: Series, buckets: int) -> Series:
    """Keeps the least, the greatest and one undefined value of each bucket of steps, and the ends.

    A quarter of the buckets grow geometrically, for a logarithmic axis.
    """
    count = len(series.steps)
    even, early = np.linspace(0, count, 3 * buckets // 4), np.geomspace(1, count, buckets // 4)
    is_finite = np.isfinite(series.values)
    lows, highs = (np.where(is_finite, series.values, never) for never in (np.inf, -np.inf))
    kept = [0, count - 1]
    for start, stop in itertools.pairwise(np.union1d(even.round(), early.round()).astype(int)):
        own = slice(start, stop)
        kept += [start + lows[own].argmin(), start + highs[own].argmax()]
        if not is_finite[own].all():
            kept.append(start + is_finite[own].argmin())
    return series.where(np.unique(kept))
