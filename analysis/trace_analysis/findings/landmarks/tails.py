"""Whether heavy tails could have made a move. A freak is an innovation far out in a tail.

In a random walk, one freak looks exactly like a jump. Only the other innovations can tell them
apart, by showing whether the tails are heavy, and a short series shows little. The priors and
allowances here were set by simulation, at 60 points, so that Student's t with 3 degrees of freedom
gives under 10% of false alarms while jumps of 8 deviations in normal noise are still found.
"""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.special

from trace_analysis.findings.landmarks.noise import FLOOR
from trace_analysis.findings.landmarks.trend import Trend

_DOFS = np.array([1.5, 2.2, 3, 4, 6, 10, 20, 30])[:, None]
_PRIORS = np.array([0.1, 0.5, 3, 0.5, 0.05, 0.05, 0.05, 500])
_SUDDEN = 4  # checkpoints; a shorter piece of the trend may be a freak that the line followed
# Times the cube root of the number of points, in deviations. Even t with 3 degrees of freedom has
# a freak this large in only 1% of series, so a larger move is an event and says nothing of tails.
_EVENT = 4.2
_HELP = 3.5  # in deviations: what the other innovations of a wide move may add to a freak
_ORDINARY = 1.3  # in deviations: the part of a step that needs no freak
_MOST_FREAKS, _SEVERAL_ALLOWANCE, _NONE_ALLOWANCE = 6, 100, 1.2


def _allowance(count: int) -> float:
    """For heavy tails that `count` points fail to show."""
    return 1.5 + 4000 / max(count, 60)


class _Tails(NamedTuple):
    """Student's distributions that the innovations may have, as columns, and how likely each is."""

    dofs: np.ndarray
    scales: np.ndarray
    posterior: np.ndarray

    def beyond(self, sizes: np.ndarray, times: np.ndarray | int = 1) -> np.ndarray:
        """The chance that `times` given innovations all exceed each of `sizes`."""
        return self.posterior @ (2 * scipy.special.stdtr(self.dofs, -sizes / self.scales)) ** times


def _other_innovations(trend: Trend, first: int, last: int) -> np.ndarray:
    """Sizes, less the largest between two points. Sudden moves count, or tails would look short."""
    innovations, lengths = trend.whiten(trend.values - trend.line), np.diff(trend.knots)
    sudden = 1 + np.flatnonzero(np.repeat(lengths <= _SUDDEN, lengths))
    sudden = sudden[(sudden <= first) | (sudden > last)]
    drift = scipy.ndimage.median_filter(np.diff(trend.line), 2 * _SUDDEN + 1, mode="nearest")
    moves = (np.diff(trend.values) - drift)[sudden - 1] / trend.size.relative[sudden]
    innovations[sudden] = moves / trend.sigma[trend.likeliest]
    largest = first + 1 + np.abs(innovations[first + 1 : last + 1]).argmax()
    # Under the floor lie rounding and the line's misfit to a clean curve, which have no tails.
    sizes = np.abs(np.delete(innovations, [0, largest])).clip(FLOOR / trend.sigma[trend.likeliest])
    return sizes[sizes <= max(_EVENT * len(innovations) ** (1 / 3), np.median(sizes))]


def _tails_of(innovations: np.ndarray, doubt: float) -> _Tails:
    """`doubt` is the variance of the logarithm of their unit, which widens the tails further."""
    squares, variances = np.maximum(innovations**2, 1e-4), np.ones_like(_DOFS)
    for _ in range(8):
        weights = 1 / (_DOFS + squares / variances)
        variances = np.sum(weights * squares, 1, keepdims=True) / weights.sum(1, keepdims=True)
    densities = -(_DOFS + 1) / 2 * np.log1p(squares / (_DOFS * variances))
    densities -= scipy.special.betaln(_DOFS / 2, 0.5) + np.log(_DOFS * variances) / 2
    posterior = scipy.special.softmax(densities.sum(1) + np.log(_PRIORS))
    return _Tails(1 / np.hypot(1 / _DOFS, 2 * doubt), np.sqrt(variances), posterior)


def chance_by_heavy_tails(trend: Trend, contrast: np.ndarray, first: int, last: int) -> float:
    """That freaks, anywhere in the series, make a change of value this large between two points.

    Any of three things rules that out: the tails are too light for one freak of this size, the move
    has too many large steps, or it stands when its steps are cut to an ordinary size.
    """
    count, width, doubt = len(trend.axis), last - first, trend.doubt(first, last)
    unit = trend.sigma * trend.size.relative[first + 1 : last + 1].max()  # for each memory
    change, error = np.abs(trend.heights @ contrast) / unit, trend.errors(contrast) / unit
    tails = _tails_of(_other_innovations(trend, first, last), doubt)
    # Where many points bear on a contrast, its error is small and one of them moves it little.
    leverage = np.minimum(1, error**2)
    helped = _HELP * np.sqrt(np.minimum(error**2 - leverage, width - 1))
    one = _allowance(count) * count * tails.beyond(np.maximum(change - helped, 0) / leverage)

    steps = np.sign(trend.line[last] - trend.line[first]) * np.diff(trend.values[first : last + 1])
    runners_up = np.sort(steps)[::-1][1:_MOST_FREAKS].clip(0) / unit[trend.likeliest]
    others = np.arange(1, len(runners_up) + 1)
    ways = count * scipy.special.comb(width - 1, others)
    several = np.min(ways * tails.beyond(runners_up, others + 1), initial=np.inf)

    # The step before the move counts too, since a move may be the way back from a freak.
    steps = np.abs(np.diff(trend.values[max(0, first - 1) : last + 1])) / unit[:, None]
    cut = change - leverage * np.maximum(steps - _ORDINARY, 0).sum(1)
    none = _NONE_ALLOWANCE * count * 2 * scipy.special.stdtr(0.5 / doubt, -cut / error)
    return float(min(_SEVERAL_ALLOWANCE * several, trend.posterior @ np.minimum(one, none)))
