"""The trend of a series, a broken line, and tests of its shape that allow for any kind of noise.

A knot is a point where the line may turn. A test is of a contrast: a weighted sum of the line's
heights at its knots, such as a rise between two of them. Its p-value is Student's under each memory
of the noise, averaged with the weights that the residuals give to the memories. A series is thus
taken for a random walk unless it shows that it is not.

A move has two further rivals: a smooth curve (`chance_if_smooth`), and a freak, which is an
innovation far out in a tail (`chance_by_heavy_tails`).

Shapes: N points, M kinds of memory, K knots, T templates.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.special

from trace_analysis.findings.landmarks import noise
from trace_analysis.findings.landmarks.noise import FLOOR, Size, size_of

_SPACINGS = 7  # that are looked at for the usual one
_NEEDLESS = 0.003  # a knot goes if the turn at it has a p-value above this
_POLISHES = 2
_LEAST_OF_RANGE, _LEAST_OF_BULK = 0.002, 0.01

_MAX_KNOTS = 48
_LEVEL = 0.04  # of the test that a template must pass
_LOOKAHEAD, _KNOT_COST = 4, 3.0  # templates, and the log-likelihood that a knot must then bring
_FALLS = (0, 1, 4)  # how long a template takes to fall, against its rise; 0 is a ramp, which stays
# A landmark's main test pays for the search. Each side condition counts as only this many tries.
SIDE_TESTS = 4

_SEARCHED = 0.4  # the share of all places at which a smooth curve is steep enough to mislead
_DECAYS_FOR_A_DECADE = 6
_POWERS, _GROWTH_RATES = np.array([1.25, 1.5, 2, 2.5, 3]), np.array([1, 2, 3.5, 5])

_DOFS = np.array([1.5, 2.2, 3, 4, 6, 10, 20, 30])[:, None]
_PRIORS = np.array([0.1, 0.5, 3, 0.5, 0.05, 0.05, 0.05, 500])
_SUDDEN = 4  # checkpoints; a shorter piece of the trend may be a freak that the line followed
# Times the cube root of the number of points, in deviations. Even t with 3 degrees of freedom has
# a freak this large in only 1% of series, so a larger move is an event and says nothing of tails.
_EVENT = 4.2
_HELP = 3.5  # in deviations: what the other innovations of a wide move may add to a freak
_ORDINARY = 1.3  # in deviations: the part of a step that needs no freak
_MOST_FREAKS, _SEVERAL_ALLOWANCE, _NONE_ALLOWANCE = 6, 100, 1.2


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
    sigma = np.maximum(np.abs(triangles[:, -1, -1]) / np.sqrt(dof), FLOOR)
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
    trend = through(_find_knots(axis, values, size.relative))
    for _ in range(_POLISHES):
        if not np.array_equal(moved := _better_placed(trend), trend.knots):
            other, memory = through(moved), trend.likeliest
            trend = other if other.sigma[memory] < trend.sigma[memory] else trend
        while len(fewer := _without_needless_knot(trend)) < len(trend.knots):
            simpler = through(fewer)
            rest = simpler.whiten(values - simpler.line)
            if simpler.sigma.min() > FLOOR and noise.is_too_smooth(rest):
                break
            trend = simpler
    return trend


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

    Between them, those two find the best template for any memory.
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
        is_ramp = self.templates.end == self.templates.top
        return {int(at) for kind in (is_ramp, ~is_ramp) for at in (gains * kind).argmax(1)}


class _Regression:
    """Least squares under every memory, to which columns are added one at a time."""

    def __init__(self, values: np.ndarray, size: np.ndarray) -> None:
        self._size, self.residual = size, noise.whiten_all(values, size)  # [M, N]
        self._basis = np.empty((len(noise.MEMORIES), _MAX_KNOTS, len(values)))
        self._log_weights, self._used = noise.LOG_WEIGHTS.copy(), 0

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

    def likelihood(self) -> float:
        """Its logarithm, under the memory that fits best."""
        count = self.residual.shape[1]
        variances = np.maximum(np.mean(self.residual**2, axis=1), FLOOR**2)
        return float(np.max(noise.LOG_WEIGHTS - count / 2 * np.log(variances)))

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


def _find_knots(axis: np.ndarray, values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """[K], the indices of the knots. The first and last points are among them.

    Starting from one straight line, the search adds the knots of the ramp or tent that explains
    most, for as long as noise of any likely memory would seldom explain as much. It only proposes:
    a landmark has to pass a test of its own.

    Several shapes can pass together for noise with a long memory, so that none stands out until the
    others are fitted. The search therefore goes a little way past its last good template, and keeps
    what it finds there if the likelihood pays for all of it.
    """
    count, scan, regression = len(axis), _Scan(axis, size), _Regression(values, size)
    knots = kept = [0, count - 1]
    for column in noise.tents(axis, axis[knots]):
        scan.project_out(regression.add(column))
    bar, on_trial = regression.likelihood(), 0
    while on_trial < _LOOKAHEAD and (options := _options(scan, regression, knots)):
        shapes = [np.interp(axis, axis[[f, t, e]], [0, 1, e == t]) for f, t, e in options]
        tried = np.array([places_tried(count, top - foot) for foot, top, _ in options])
        chances = regression.chances(np.stack(shapes)) * tried
        is_good = not on_trial and (chances.min() <= _LEVEL or regression.has_trend_left())
        for knot in sorted(set(options[chances.argmin()]).difference(knots)):
            knots, bar = sorted([*knots, knot]), bar + _KNOT_COST
            scan.project_out(regression.add(np.interp(axis, axis[knots], np.equal(knots, knot))))
        bar, on_trial = bar + np.log(tried[chances.argmin()] / _LEVEL), on_trial + 1
        if is_good or regression.likelihood() > bar:
            kept, bar, on_trial = knots, regression.likelihood(), 0
    return np.array(kept)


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

    In a random walk, one freak looks exactly like a jump. Only the other innovations can tell them
    apart, by showing whether the tails are heavy, and a short series shows little. The priors and
    allowances were set by simulation, at 60 points, so that Student's t with 3 degrees of freedom
    gives under 10% of false alarms while jumps of 8 deviations in normal noise are still found.

    Any of three things rules freaks out: the tails are too light for one of this size, the move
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
