"""The rival to a transition or an onset: a curve that only slows down, or only speeds up.

On a logarithmic grid an exponential decay looks like an S and a straight ramp like an onset, so the
rivals are functions of the step itself. Every decay, logarithm and power law below 1 is a positive
mixture of exponential decays, which makes them one non-negative regression.
"""

import numpy as np
import scipy.optimize
import scipy.special

from trace_analysis.findings.landmarks.knots import SIDE_TESTS, places_tried
from trace_analysis.findings.landmarks.trend import Trend

_SEARCHED = 0.4  # the share of all places at which a smooth curve is steep enough to mislead
_DECAYS_FOR_A_DECADE = 6
_POWERS, _GROWTH_RATES = np.array([1.25, 1.5, 2, 2.5, 3]), np.array([1, 2, 3.5, 5])


def _families(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising curves [C, N] that slow down, and that speed up. Both have the straight line."""
    time = (steps - steps[0]) / (steps[-1] - steps[0])
    decades = np.log10(4 / time[1])
    rates = np.logspace(-0.5, decades, int(_DECAYS_FOR_A_DECADE * (decades + 1)))
    slowing = -np.expm1(-rates[:, None] * time)
    speeding = [time ** _POWERS[:, None], np.expm1(_GROWTH_RATES[:, None] * time)]
    return np.vstack([time, slowing]), np.vstack([time, -time, *speeding])


def _misfit(columns: np.ndarray, target: np.ndarray) -> float:
    unit = columns / np.linalg.norm(columns, axis=1, keepdims=True).clip(1e-300)
    compressed = np.asarray(np.linalg.qr(np.vstack([unit, target]).T, "r"))
    _, misfit = scipy.optimize.nnls(compressed[:, :-1], compressed[:, -1], maxiter=10_000)
    return float(misfit**2)


def chance_if_smooth(trend: Trend, start: int, first: int, last: int, stop: int) -> float:
    """That a ramp from `first` to `last` adds as much to a smooth curve from `start` to `stop`."""
    window = slice(start, stop + 1)
    sign = np.sign(trend.line[last] - trend.line[first])
    ramp = np.interp(trend.axis[window], trend.axis[[first, last]], [0, 1])
    level = np.ones_like(ramp)
    target = trend.whiten(sign * trend.values[window], start)
    fits = []
    for curves in _families(trend.steps[window].astype(float)):
        columns = trend.whiten(np.vstack([level, -level, curves, ramp]), start)
        fits.append((_misfit(columns[:-1], target), _misfit(columns, target)))
    without, with_ramp = np.min(fits, axis=0)
    chance = 2 * scipy.special.stdtr(
        0.5 / trend.doubt(first, last), -np.sqrt(max(0, without - with_ramp))
    )
    # On an even grid no smooth curve has the landmark's shape, so its own test paid for the search.
    strides = np.diff(trend.steps[window])
    is_even = np.median(strides[-3:]) / 2 <= np.median(strides[:3]) <= 2 * np.median(strides[-3:])
    return float(
        chance
        * (SIDE_TESTS if is_even else _SEARCHED * places_tried(len(trend.axis), last - first))
    )
