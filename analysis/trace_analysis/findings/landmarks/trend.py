"""The broken line through a series, and tests of its shape that allow for every kind of noise.

A test is of a contrast: a weighted sum of the line's heights at its knots, such as a rise between
two of them. Its p-value is Student's under each memory of the noise, averaged with the weights that
the residuals give to the memories. A series is thus taken for a random walk unless it shows
that it is not.

Shapes: N points, M kinds of memory, K knots.
"""

import dataclasses
import functools

import numpy as np
import scipy.ndimage
import scipy.special

from trace_analysis.findings.landmarks import noise
from trace_analysis.findings.landmarks.knots import find_knots
from trace_analysis.findings.landmarks.size import Size, size_of

_SPACINGS = 7  # that are looked at for the usual one
_NEEDLESS = 0.003  # a knot goes if the turn at it has a p-value above this
_POLISHES = 2
_LEAST_OF_RANGE, _LEAST_OF_BULK = 0.002, 0.01


def axis_of(steps: np.ndarray) -> np.ndarray:
    """Counts checkpoints where their spacing changes steadily, and steps where it is irregular."""
    strides = np.diff(steps).astype(float)
    usual = scipy.ndimage.median_filter(strides, _SPACINGS, mode="nearest")
    # At either end the filter returns the stride itself, and would hide a hole there.
    for end, inner in ((0, 1), (-1, -2)):
        usual[end] = min(usual[end], 2 * usual[inner])
    return np.concatenate([[0], np.cumsum(strides / usual)])


@dataclasses.dataclass(frozen=True)
class Trend:
    steps: np.ndarray  # [N]
    axis: np.ndarray  # [N], against which the line is straight between knots
    values: np.ndarray  # [N], scaled to a range of 1
    size: Size
    knots: np.ndarray  # [K]
    heights: np.ndarray  # [M, K]
    root: np.ndarray  # [M, K, K], a square root of their covariance, for innovations of size 1
    sigma: np.ndarray  # [M], the size of an innovation where `size.relative` is 1
    posterior: np.ndarray  # [M]

    @functools.cached_property
    def likeliest(self) -> int:
        return int(self.posterior.argmax())

    @functools.cached_property
    def line(self) -> np.ndarray:
        """[N], under the likeliest memory."""
        return np.interp(self.axis, self.axis[self.knots], self.heights[self.likeliest])

    @functools.cached_property
    def least(self) -> float:
        """The smallest move that matters. A few far values, such as a first loss, do not set it."""
        return max(_LEAST_OF_RANGE, _LEAST_OF_BULK * np.ptp(np.quantile(self.values, [0.1, 0.9])))

    def whiten(self, columns: np.ndarray, start: int = 0) -> np.ndarray:
        """Under the likeliest memory. The last axis holds points from `start` on."""
        size = self.size.relative[start : start + columns.shape[-1]] * self.sigma[self.likeliest]
        return noise.whiten(columns, noise.MEMORIES[self.likeliest], size)

    def rise(self, first: int, last: int) -> np.ndarray:
        """[K]: the contrast for the change between two points that are knots."""
        return (self.knots == last).astype(float) - (self.knots == first)

    def slope(self, first: int, last: int) -> np.ndarray:
        return self.rise(first, last) / (self.axis[last] - self.axis[first])

    def errors(self, contrast: np.ndarray) -> np.ndarray:
        """[M]."""
        return np.maximum(self.sigma * np.linalg.norm(contrast @ self.root, axis=-1), 1e-300)

    def scores(self, contrast: np.ndarray) -> np.ndarray:
        """[M], in standard errors."""
        return self.heights @ contrast / self.errors(contrast)

    def doubt(self, first: int, last: int) -> float:
        """The variance of the logarithm of the noise's size between two points."""
        return 0.5 / (len(self.axis) - len(self.knots)) + self.size.doubt[first : last + 1].mean()

    def chance(self, contrast: np.ndarray, first: int, last: int) -> float:
        """Twice the chance that normal noise makes a contrast about these points so positive."""
        tails = scipy.special.stdtr(0.5 / self.doubt(first, last), -self.scores(contrast))
        return float(2 * self.posterior @ tails)


def _through(
    knots: np.ndarray, steps: np.ndarray, axis: np.ndarray, values: np.ndarray, size: Size
) -> Trend:
    """By generalised least squares, with each memory weighed by its restricted likelihood."""
    columns = np.vstack([noise.tents(axis, axis[knots]), values])
    triangles = np.stack(
        [np.linalg.qr(noise.whiten(columns, m, size.relative).T, "r") for m in noise.MEMORIES]
    )
    root, dof = np.linalg.inv(triangles[:, :-1, :-1]), len(axis) - len(knots)
    sigma = np.maximum(np.abs(triangles[:, -1, -1]) / np.sqrt(dof), noise.FLOOR)
    evidence = noise.LOG_WEIGHTS + np.linalg.slogdet(root)[1] - dof * np.log(sigma)
    heights, posterior = (root @ triangles[:, :-1, -1:])[..., 0], scipy.special.softmax(evidence)
    return Trend(steps, axis, values, size, knots, heights, root, sigma, posterior)


def _without_needless_knot(trend: Trend) -> np.ndarray:
    """A template brings two or three knots, and the line need not turn at them all."""
    knots, chances = trend.knots, [0.0]
    for left, knot, right in zip(knots, knots[1:], knots[2:], strict=False):
        turn = trend.slope(knot, right) - trend.slope(left, knot)
        sign = np.sign(trend.heights[trend.likeliest] @ turn)
        chances.append(trend.chance(sign * turn, knot, knot))
    return np.delete(knots, np.argmax(chances)) if max(chances) > _NEEDLESS else knots


def _better_placed(trend: Trend) -> np.ndarray:
    """Templates lie on a coarse grid, so each knot is moved to where it fits best."""
    knots, heights, axis = trend.knots.copy(), trend.heights[trend.likeliest].copy(), trend.axis
    for index in range(1, len(knots) - 1):
        left, knot, right = knots[index - 1 : index + 2]
        shifts = np.unique(np.geomspace(1, right - left, 16).astype(int))
        places = knot + np.concatenate([[0], shifts, -shifts])
        places, window = places[(left < places) & (places < right)], slice(left, right + 1)
        ends, tops = axis[[left, right]], axis[places, None]
        up, down = ((axis[window] - end) / (tops - end) for end in ends)
        chord = np.interp(axis[window], ends, heights[[index - 1, index + 1]])
        tents = trend.whiten(np.minimum(up, down), left)[:, 1:]
        products = tents @ trend.whiten(trend.values[window] - chord, left)[1:]
        best = np.argmax(products**2 / np.vecdot(tents, tents))
        knots[index] = places[best]
        heights[index] = chord[places[best] - left] + products[best] / (tents[best] @ tents[best])
    return knots


def fit_trend(steps: np.ndarray, values: np.ndarray) -> Trend:
    axis, values = axis_of(steps), (values - values.mean()) / np.ptp(values)
    size = size_of(steps, axis, values)
    through = functools.partial(_through, steps=steps, axis=axis, values=values, size=size)
    trend = through(find_knots(axis, values, size.relative))
    for _ in range(_POLISHES):
        if not np.array_equal(moved := _better_placed(trend), trend.knots):
            other, memory = through(moved), trend.likeliest
            trend = other if other.sigma[memory] < trend.sigma[memory] else trend
        while len(fewer := _without_needless_knot(trend)) < len(trend.knots):
            simpler = through(fewer)
            rest = simpler.whiten(values - simpler.line)
            if simpler.sigma.min() > noise.FLOOR and noise.is_too_smooth(rest):
                break
            trend = simpler
    return trend
