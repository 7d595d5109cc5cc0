"""The trend of a series, a broken line, and tests of its shape that allow for any kind of noise.

A knot is a point where the line may turn. A test is of a contrast: a weighted sum of the line's
heights at its knots, such as a rise between two of them. Its p-value is Student's under each memory
of the noise, averaged with the weights that the residuals give to the memories. A series is thus
taken for a random walk unless it shows that it is not.

A short series shows little of its noise. Where its standard errors are stated, a second trend takes
the noise to be those errors, or the jitter if that is larger.

Shapes: N points, M kinds of memory, K knots, T templates.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.sparse
import scipy.special

from trace_analysis.findings.landmarks import noise
from trace_analysis.findings.landmarks.noise import FLOOR, Size, size_of

_SPACINGS = 7  # that are looked at for the usual one
_NEEDLESS = 0.003  # a knot goes if the turn at it has a p-value above this
_POLISHES = 2
_LEAST_OF_RANGE, _LEAST_OF_BULK = 0.002, 0.01

_STATED_DOF = 6  # stated errors count as so many points' evidence on the size of the noise
_MOST_JITTER = 3  # times the errors; more is the noise of training, which may wander
_STATED_KNOTS = 7

_MAX_KNOTS = 48
_LEVEL = 0.04  # of the test that a template must pass
_LOOKAHEAD = 4  # templates in a row that may fail before the search ends
_KNOT_COST = 3.0  # in log-likelihood, besides the search for its place
_FALLS = (0, 1, 4)  # how long a template takes to fall, against its rise; 0 is a ramp, which stays


def axis_of(steps: np.ndarray) -> np.ndarray:
    """Counts checkpoints where their spacing changes steadily, and steps where it is irregular."""
    strides = np.diff(steps).astype(float)
    usual = scipy.ndimage.median_filter(strides, _SPACINGS, mode="nearest")
    # At either end the filter returns the stride itself, and would hide a hole there.
    for end, inner in ((0, 1), (-1, -2)):
        usual[end] = min(usual[end], 2 * usual[inner])
    return np.concatenate([[0], np.cumsum(strides / usual)])


def least_move(values: np.ndarray) -> float:
    """The smallest that matters. A few far values, such as a first loss, do not set it."""
    bulk = np.ptp(np.quantile(values, [0.1, 0.9]))
    return float(max(_LEAST_OF_RANGE * np.ptp(values), _LEAST_OF_BULK * bulk))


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
    unit: float = 1.0  # the range of the values before they were scaled
    is_stated: bool = False  # the noise is the stated errors, and M is 1
    is_logarithm: bool = False

    @functools.cached_property
    def likeliest(self) -> int:
        return int(self.posterior.argmax())

    @functools.cached_property
    def line(self) -> np.ndarray:
        """[N], under the likeliest memory."""
        return np.interp(self.axis, self.axis[self.knots], self.heights[self.likeliest])

    @functools.cached_property
    def least(self) -> float:
        return least_move(self.values)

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

    def leverages(self, contrast: np.ndarray) -> np.ndarray:
        """[M]: the most that one innovation of size 1 adds to a contrast."""
        corners = np.einsum("mij,mj->mi", self.root, contrast @ self.root)
        lines = corners @ noise.tents(self.axis, self.axis[self.knots])
        pairs = zip(lines, noise.MEMORIES, strict=True)
        return np.array([np.abs(noise.whiten(*pair, self.size.relative)).max() for pair in pairs])

    def scores(self, contrast: np.ndarray) -> np.ndarray:
        """[M], in standard errors."""
        return self.heights @ contrast / self.errors(contrast)

    def doubt(self, first: int, last: int) -> float:
        """The variance of the logarithm of the noise's size between two points."""
        dof = len(self.axis) - len(self.knots) + self.is_stated * _STATED_DOF
        return 0.5 / dof + self.size.doubt[first : last + 1].mean()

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
    sigma = np.maximum(np.abs(triangles[:, -1, -1]) / np.sqrt(dof), FLOOR)
    evidence = noise.log_weights(values) + np.linalg.slogdet(root)[1] - dof * np.log(sigma)
    heights, posterior = (root @ triangles[:, :-1, -1:])[..., 0], scipy.special.softmax(evidence)
    return Trend(steps, axis, values, size, knots, heights, root, sigma, posterior)


def _turns(axis: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """[K - 2, K]: the contrasts for the change of slope at each inner knot."""
    return np.diff(np.diff(np.eye(len(knots)), axis=0) / np.diff(axis[knots])[:, None], axis=0)


def _without_needless_knot(trend: Trend) -> np.ndarray:
    """A template brings two or three knots, and the line need not turn at them all."""
    knots, chances = trend.knots, [0.0]
    for knot, turn in zip(knots[1:-1], _turns(trend.axis, knots), strict=True):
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


def _polished(trend: Trend) -> Trend:
    """With its knots at their best places, and without those that it does not need."""
    series = trend.steps, trend.axis, trend.values, trend.size
    for _ in range(_POLISHES):
        if not np.array_equal(moved := _better_placed(trend), trend.knots):
            other, memory = _through(moved, *series), trend.likeliest
            trend = other if other.sigma[memory] < trend.sigma[memory] else trend
        while len(fewer := _without_needless_knot(trend)) < len(trend.knots):
            simpler = _through(fewer, *series)
            rest = simpler.whiten(simpler.values - simpler.line)
            if simpler.sigma.min() > FLOOR and noise.is_too_smooth(rest):
                break
            trend = simpler
    return trend


def _worth(trend: Trend) -> float:
    """Its log-likelihood under the best memory, less a cost for each knot.

    Two knots pay for the search for one ramp.
    """
    count, knots = len(trend.axis), len(trend.knots)
    variances = trend.sigma**2 * (count - knots) / count
    likelihood = np.max(noise.log_weights(trend.values) - count / 2 * np.log(variances))
    return float(likelihood - knots * (_KNOT_COST + np.log(places_tried(count, 1) / _LEVEL) / 2))


def fit_trend(steps: np.ndarray, values: np.ndarray) -> Trend:
    """Lines are compared once polished, so that none pays for the wrong turns of the search."""
    axis, unit = axis_of(steps), float(np.ptp(values))
    values = (values - values.mean()) / unit
    size = size_of(steps, axis, values)
    proposals = _proposals(axis, values, size.relative)
    trends = (_polished(_through(knots, steps, axis, values, size)) for knots in proposals)
    return dataclasses.replace(max(trends, key=_worth), unit=unit)


def fit_within(steps: np.ndarray, values: np.ndarray, errors: np.ndarray) -> Trend | None:
    """The line with the fewest knots that the `errors` allow.

    There is none if the series jitters far beyond them, or if the line zigzags.

    Every point starts as a knot, and the least needed goes for as long as one is not needed,
    or there are too many. What the line then misses counts as noise.
    """
    axis, unit, knots = axis_of(steps), float(np.ptp(values)), np.arange(len(values))
    values, errors = (values - values.mean()) / unit, np.clip(errors / unit, FLOOR, 1 / FLOOR)
    if (jitter := noise.jitter_against(errors, axis, values)) > _MOST_JITTER:
        return None
    errors, most = errors * jitter, min(_STATED_KNOTS, len(axis) // 3 + 3)
    while True:
        design = (noise.tents(axis, axis[knots]) / errors).T
        root = np.linalg.inv(np.linalg.qr(design, "r"))
        heights = root @ root.T @ design.T @ (values / errors)
        turns = _turns(axis, knots)
        needs = np.abs(turns @ heights) / np.linalg.norm(turns @ root, axis=1)
        if len(knots) <= most and needs.min(initial=np.inf) > -scipy.special.ndtri(_NEEDLESS / 2):
            break
        knots = np.delete(knots, 1 + needs.argmin())
    moves = np.diff(heights)
    ways = np.sign(moves[np.abs(moves) > 3 * errors[knots[1:]]])
    if np.count_nonzero(np.diff(ways)) > 1:
        return None
    misfit = np.sum((design @ heights - values / errors) ** 2)
    sigma = np.sqrt([max(1, misfit / max(1, len(axis) - len(knots)))])
    fit = knots, heights[None], root[None], sigma, np.ones(1)
    return Trend(steps, axis, values, Size(errors, 0 * errors), *fit, unit, is_stated=True)


def places_tried(count: int, width: float) -> float:
    """About how many independent tests a search of `count` points spends on moves this wide."""
    return float(np.log(count) * count / np.sqrt(max(width, 1.0)))


class _Templates(NamedTuple):
    """Each is 0 up to `foot` and 1 at `top`. A tent is back at 0 by `end`; a ramp ends at `top`."""

    foot: np.ndarray
    top: np.ndarray
    end: np.ndarray
    rise: np.ndarray  # the slopes of the two sides
    fall: np.ndarray
    squares: scipy.sparse.csr_array  # [T, N], of the values up to `end`


@functools.lru_cache(maxsize=4)
def _templates(points: tuple[float, ...]) -> _Templates:
    axis, count, found = np.array(points), len(points), []
    for width in np.unique(np.round(1.4 ** np.arange(np.log(count) / np.log(1.4))).astype(int)):
        for fall in _FALLS:
            span = width * (1 + fall)
            if span < count:
                feet = np.arange(0, count - span, max(1, span // 5))
                feet = np.union1d(feet, count - 1 - span)
                found.append(np.stack([feet, feet + width, feet + span]))
    foot, top, end = np.concatenate(found, axis=1)
    rise = 1 / (axis[top] - axis[foot])
    fall = np.divide(1, axis[end] - axis[top], out=np.zeros(len(top)), where=end > top)
    starts = np.concatenate([[0], np.cumsum(end - foot)])
    owner = np.repeat(np.arange(len(foot)), end - foot)
    at = np.arange(starts[-1]) - starts[owner] + foot[owner] + 1
    past = axis[at] - axis[top][owner]
    values = 1 + np.minimum(past, 0) * rise[owner] - np.maximum(past, 0) * fall[owner]
    squares = scipy.sparse.csr_array((values**2, at, starts), shape=(len(foot), count))
    return _Templates(foot, top, end, rise, fall, squares)


class _Scan:
    """Every template at once, under independent noise and under a random walk.

    The first favours wide templates and the second narrow ones, so the best under a memory between
    them may be the best under neither. Templates therefore compete only with those of their sort.
    """

    def __init__(self, axis: np.ndarray, size: np.ndarray) -> None:
        self.templates = t = _templates(tuple(axis.tolist()))
        self._size, self._strides = size, np.diff(axis, prepend=axis[0])
        later = np.append(np.cumsum(size[::-1] ** -2)[::-1][1:], 0)
        moved = np.cumsum((self._strides / size) ** 2)
        self._norms = np.stack(
            [
                t.squares @ size**-2 + later[t.top] * (t.end == t.top),
                (moved[t.top] - moved[t.foot]) * t.rise**2
                + (moved[t.end] - moved[t.top]) * t.fall**2,
            ]
        )
        self._unexplained = self._norms.copy()
        # Ramps and tents, each by widths within a factor of 4.
        sorts = 2 * (np.log2(t.top - t.foot) // 2) + (t.end == t.top)
        self._sorts = [np.flatnonzero(sorts == sort) for sort in np.unique(sorts)]

    def _products(self, white: np.ndarray) -> np.ndarray:
        """[2, T]: of each whitened template with a whitened vector [M, N]."""
        t, (independent, walk) = self.templates, white[:2] / self._size
        on_moves = np.stack([np.cumsum(independent[::-1])[::-1], walk])
        sums = np.cumsum(on_moves * self._strides, axis=1)
        foot, top, end = sums[:, t.foot], sums[:, t.top], sums[:, t.end]
        return (top - foot) * t.rise - (end - top) * t.fall

    def project_out(self, direction: np.ndarray) -> None:
        self._unexplained -= self._products(direction) ** 2

    def best(self, residual: np.ndarray) -> set[int]:
        is_new = self._unexplained > 1e-7 * self._norms
        gains = is_new * self._products(residual) ** 2 / np.where(is_new, self._unexplained, 1)
        return {int(at) for sort in self._sorts for at in sort[gains[:, sort].argmax(1)]}


class _Regression:
    """Least squares under every memory, to which columns are added one at a time."""

    def __init__(self, values: np.ndarray, size: np.ndarray) -> None:
        self._size, self.residual = size, noise.whiten_all(values, size)  # [M, N]
        self._basis = np.empty((len(noise.MEMORIES), _MAX_KNOTS, len(values)))
        self._log_weights, self._used = noise.log_weights(values).copy(), 0

    def _new_part(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of `columns` [C, N], what the basis lacks: directions [M, C, N] and lengths [M, C]."""
        basis, white = self._basis[:, : self._used], noise.whiten_all(columns, self._size)
        white -= (white @ basis.mT) @ basis
        lengths = np.maximum(np.linalg.norm(white, axis=-1), 1e-12)
        return white / lengths[..., None], lengths

    def add(self, column: np.ndarray) -> np.ndarray:
        direction, length = (part[:, 0] for part in self._new_part(column[None]))
        self.residual -= direction * np.vecdot(direction, self.residual)[:, None]
        self._basis[:, self._used] = direction
        self._log_weights -= np.log(length)
        self._used += 1
        return direction

    def has_trend_left(self) -> bool:
        dof = self.residual.shape[1] - self._used
        variances = np.maximum(np.vecdot(self.residual, self.residual) / dof, FLOOR**2)
        likeliest = np.argmax(self._log_weights - dof / 2 * np.log(variances))
        is_exact = variances[likeliest] <= FLOOR**2
        return not is_exact and noise.is_too_smooth(self.residual[likeliest])

    def chances(self, columns: np.ndarray) -> np.ndarray:
        """[C]: that noise alone would make each of `columns` [C, N] fit as well as it does."""
        directions, lengths = self._new_part(columns)
        along = np.vecdot(directions, self.residual[:, None])
        dof = self.residual.shape[1] - self._used - 1
        left = np.vecdot(self.residual, self.residual)[:, None] - along**2
        variances = np.maximum(left / dof, FLOOR**2)
        evidence = self._log_weights[:, None] - np.log(lengths) - dof / 2 * np.log(variances)
        tails = 2 * scipy.special.stdtr(dof, -np.abs(along) / np.sqrt(variances))
        return np.sum(scipy.special.softmax(evidence, axis=0) * tails, axis=0)


def _options(scan: _Scan, regression: _Regression, knots: list[int]) -> list[tuple[int, int, int]]:
    """The foot, top and end of the best templates that bring new knots, and not too many."""
    t, most = scan.templates, min(_MAX_KNOTS, regression.residual.shape[1] // 2 + 1)
    best = [(int(t.foot[i]), int(t.top[i]), int(t.end[i])) for i in scan.best(regression.residual)]
    return sorted(option for option in best if len(knots) < len({*knots, *option}) <= most)


def _proposals(axis: np.ndarray, values: np.ndarray, size: np.ndarray) -> list[np.ndarray]:
    """The knots [K] of one or more lines. The first and last points are among those of each.

    Starting from one straight line, the search adds the knots of the ramp or tent that explains
    most, for as long as noise of any likely memory would seldom explain as much. It only proposes:
    a landmark has to pass a test of its own.

    Several shapes can pass together for noise with a long memory, so that none stands out until the
    others are fitted. The search therefore goes a little way past its last good template. If it
    finds more there, it proposes the line with them and the line without.
    """
    count, scan, regression = len(axis), _Scan(axis, size), _Regression(values, size)
    knots, failures = [0, count - 1], 0
    lines = [knots]
    for column in noise.tents(axis, axis[knots]):
        scan.project_out(regression.add(column))
    while failures < _LOOKAHEAD and (options := _options(scan, regression, knots)):
        shapes = [np.interp(axis, axis[[f, t, e]], [0, 1, e == t]) for f, t, e in options]
        tried = np.array([places_tried(count, top - foot) for foot, top, _ in options])
        chances = regression.chances(np.stack(shapes)) * tried
        is_good = chances.min() <= _LEVEL or (not failures and regression.has_trend_left())
        for knot in sorted(set(options[chances.argmin()]).difference(knots)):
            knots = sorted([*knots, knot])
            scan.project_out(regression.add(np.interp(axis, axis[knots], np.equal(knots, knot))))
        if is_good:
            lines = [*(lines if failures else lines[:-1]), knots]
        failures = 0 if is_good else failures + 1
    return [np.array(line) for line in lines]
