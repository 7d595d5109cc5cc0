"""Two rivals of a landmark besides normal noise: a smooth curve, and a freak.

A freak is an innovation far out in a tail.

Shapes: N points, C curves.
"""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special

from trace_analysis.findings.landmarks.noise import FLOOR
from trace_analysis.findings.landmarks.trend import Trend, places_tried

# A landmark's main test pays for the search. Each side condition counts as only this many tries.
SIDE_TESTS = 4

_SEARCHED = 0.4  # the share of all places at which a smooth curve is steep enough to mislead
_DECAYS_FOR_A_DECADE = 12
_POWERS, _GROWTH_RATES = np.array([1.25, 1.5, 2, 2.5, 3]), np.array([1, 2, 3.5, 5])

_DOFS = np.array([1.5, 2.2, 3, 4, 6, 10, 20, 30])[:, None]
_PRIORS = np.array([0.1, 0.5, 3, 0.5, 0.05, 0.05, 0.05, 500])
_FEARED, _WORST = 2, 4  # the place of 3 among them, and the allowance that it needs itself
_BULK = 0.8  # the scale of such tails, against the deviation of their bulk
_SUDDEN = 4  # checkpoints; a shorter piece of the trend may be a freak that the line followed
_HELP = 3.5  # in deviations: what the other innovations of a wide move may add to a freak
_ORDINARY = 1.3  # in deviations: the part of a step that needs no freak
_MOST_FREAKS, _SEVERAL_ALLOWANCE, _NONE_ALLOWANCE = 6, 100, 1.2


def _families(steps: np.ndarray, is_logarithm: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rising curves [C, N] that slow down, and that speed up. Both have the straight line."""
    time = (steps - steps[0]) / (steps[-1] - steps[0])
    decades = np.log10(4 / time[1])
    rates = np.logspace(-0.5, decades, int(_DECAYS_FOR_A_DECADE * (decades + 1)))
    slowing = -np.expm1(-rates[:, None] * time)
    if is_logarithm:  # that of a decay to a floor runs straight, and then stops
        slowing = np.vstack([slowing, np.minimum(rates[:, None] * time, 1)])
    speeding = [time ** _POWERS[:, None], np.expm1(_GROWTH_RATES[:, None] * time)]
    return np.vstack([time, slowing]), np.vstack([time, -time, *speeding])


def _misfit(columns: np.ndarray, target: np.ndarray) -> float:
    unit = columns / np.linalg.norm(columns, axis=1, keepdims=True).clip(1e-300)
    compressed = np.asarray(np.linalg.qr(np.vstack([unit, target]).T, "r"))
    _, misfit = scipy.optimize.nnls(compressed[:, :-1], compressed[:, -1], maxiter=10_000)
    return float(misfit**2)


def chance_if_smooth(trend: Trend, start: int, first: int, last: int, stop: int) -> float:
    """That a ramp from `first` to `last` adds as much to a smooth curve from `start` to `stop`.

    Such a curve only slows down, or only speeds up. On a logarithmic grid an exponential decay
    looks like an S and a straight ramp like an onset, so the curves are functions of the step
    itself. Every decay, logarithm and power law below 1 is a positive mixture of exponential
    decays, which makes them one non-negative regression.
    """
    window = slice(start, stop + 1)
    sign = np.sign(trend.line[last] - trend.line[first])
    ramp = np.interp(trend.axis[window], trend.axis[[first, last]], [0, 1])
    level = np.ones_like(ramp)
    target = trend.whiten(sign * trend.values[window], start)
    fits = []
    for curves in _families(trend.steps[window], trend.is_logarithm):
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


class Tails(NamedTuple):
    """Student's distributions that the innovations may have, as columns, and how likely each is."""

    dofs: np.ndarray
    scales: np.ndarray
    posterior: np.ndarray
    points: int  # the innovations that they were fitted to

    def beyond(self, sizes: np.ndarray, times: np.ndarray | int = 1) -> np.ndarray:
        """The chance that `times` given innovations all exceed each of `sizes`."""
        return self.posterior @ (2 * scipy.special.stdtr(self.dofs, -sizes / self.scales)) ** times

    def freak(self, sizes: np.ndarray) -> np.ndarray:
        """That one innovation exceeds each of `sizes`, allowing for tails that few points hide.

        In a very short series that stops near the chance under the tails that it is made for, those
        with 3 degrees of freedom.
        """
        each = 2 * scipy.special.stdtr(self.dofs, -sizes / self.scales)
        allowed = (1.5 + 4000 / max(self.points, 60)) * self.posterior @ each
        return np.minimum(allowed, (_WORST + self.points / 5) * each[_FEARED])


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
    return sizes[sizes <= max(largest_freak(len(innovations)), np.median(sizes))]


def chance_at_worst(size: float, doubt: float) -> float:
    """That one innovation has `size` deviations, if the tails have 3 degrees of freedom."""
    dof = 1 / np.hypot(1 / 3, 2 * doubt)
    return float(_WORST * 2 * scipy.special.stdtr(dof, -size / _BULK))


def largest_freak(count: int) -> float:
    """In deviations. A larger move is an event, and says nothing of the tails.

    Even t with 3 degrees of freedom has a freak this large in only 1% of series of `count` points.
    """
    return float(4.2 * count ** (1 / 3))


def tails_of(innovations: np.ndarray, doubt: float) -> Tails:
    """`doubt` is the variance of the logarithm of their unit, which widens the tails further."""
    squares, variances = np.maximum(innovations**2, 1e-4), np.ones_like(_DOFS)
    for _ in range(8):
        weights = 1 / (_DOFS + squares / variances)
        variances = np.sum(weights * squares, 1, keepdims=True) / weights.sum(1, keepdims=True)
    densities = -(_DOFS + 1) / 2 * np.log1p(squares / (_DOFS * variances))
    densities -= scipy.special.betaln(_DOFS / 2, 0.5) + np.log(_DOFS * variances) / 2
    posterior = scipy.special.softmax(densities.sum(1) + np.log(_PRIORS))
    return Tails(1 / np.hypot(1 / _DOFS, 2 * doubt), np.sqrt(variances), posterior, len(squares))


def chance_by_heavy_tails(trend: Trend, contrast: np.ndarray, first: int, last: int) -> float:
    """That freaks, anywhere in the series, make a change of value this large between two points.

    In a random walk, one freak looks exactly like a jump. Only the other innovations can tell them
    apart, by showing whether the tails are heavy, and a short series shows little. The priors and
    allowances were set by simulation, at 60 points, so that Student's t with 3 degrees of freedom
    gives about 10% of false alarms while jumps of 8 deviations in normal noise are still found.

    Any of three things rules freaks out: the tails are too light for one of this size, the move
    has too many large steps, or it stands when its steps are cut to an ordinary size.
    """
    count, width, doubt = len(trend.axis), last - first, trend.doubt(first, last)
    unit = trend.sigma * trend.size.relative[first + 1 : last + 1].max()  # for each memory
    change, error = np.abs(trend.heights @ contrast) / unit, trend.errors(contrast) / unit
    tails = tails_of(_other_innovations(trend, first, last), doubt)
    leverage = np.minimum(1, trend.leverages(contrast) * trend.sigma / unit)
    helped = _HELP * np.sqrt(np.clip(error**2 - leverage**2, 0, width - 1))
    one = count * tails.freak(np.maximum(change - helped, 0) / leverage)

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
