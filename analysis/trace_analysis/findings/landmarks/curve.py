"""A series made ready for the search, on the scale that suits it."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage

from trace_analysis.findings.landmarks import noise

# Ratios of the largest value to the smallest. Values up to 1 may be a share, and need a wider one.
_WIDE, _WIDE_FOR_A_SHARE = 5, 300
_TOWERING = 50  # the ratio of the largest value to the median
# Powers of the level that noise may grow with. That of a share grows with the root.
_AT_ALL, _PROPORTIONAL = 0.15, 0.65
_LEAST_APART = 3  # the ratio between two levels that can show such a power
_SKEWED, _POINTS_FOR_SKEW = 1.5, 40  # how much further noise reaches up than down


class Curve(NamedTuple):
    steps: np.ndarray  # from 0
    values: np.ndarray  # in units of the largest, or the logarithm of that
    errors: np.ndarray | None = None
    is_logarithm: bool = False


def curve_of(
    steps: np.ndarray, values: np.ndarray, errors: np.ndarray | None, logarithmic: bool | None
) -> Curve:
    """The values are finite and not all the same. Only positive ones have a logarithm."""
    unit, steps = np.abs(values).max(), steps.astype(float) - float(steps[0])
    scaled, errors = noise.dithered(values / unit), None if errors is None else errors / unit
    is_positive = min(values.min(), scaled.min()) > 0
    if is_positive and (_suits_logarithm(values) if logarithmic is None else logarithmic):
        return Curve(steps, np.log(scaled), None if errors is None else errors / scaled, True)
    return Curve(steps, scaled, errors)


def _suits_logarithm(values: np.ndarray) -> bool:
    """Whether positive values have a wide range, and noise that multiplies them."""
    ratio = values.max() / values.min()
    if ratio < _WIDE or len(values) < 5:
        return False
    if _is_skewed(values) and _grows_with_level(values, _AT_ALL):
        return True
    may_be_share = values.max() <= 1 and ratio < _WIDE_FOR_A_SHARE
    towers = values.max() > _TOWERING * np.median(values)
    return not may_be_share and (towers or _grows_with_level(values, _PROPORTIONAL))


def _is_skewed(values: np.ndarray) -> bool:
    scatter = values - scipy.ndimage.median_filter(values, 15, mode="nearest")
    down, up = np.quantile(scatter, [0.1, 0.9])
    return bool(len(values) >= _POINTS_FOR_SKEW and up > _SKEWED * -down > 0)


def _grows_with_level(values: np.ndarray, power: float) -> bool:
    """Whether the highest third of the points is rougher than the lowest, by that `power`.

    On a long plateau both lie at one level, and chance alone would make either the rougher.
    """
    order = np.argsort(values[1:-1])
    thirds = np.array_split(np.stack([values[1:-1], np.abs(np.diff(values, 2))])[:, order], 3, 1)
    (low, quiet), (high, rough) = (np.median(thirds[end], axis=1) for end in (0, -1))
    return bool(rough > quiet * max(high / low, _LEAST_APART) ** power)
