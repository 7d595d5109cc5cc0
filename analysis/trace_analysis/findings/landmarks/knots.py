"""Where the trend bends. The trend is a broken line, and a knot is a point where it may turn.

Starting from one straight line, the search adds the knots of the ramp or tent that explains most,
for as long as noise of any likely memory would seldom explain as much. It only proposes: a landmark
has to pass a test of its own.

Shapes: N points, M kinds of memory, K knots, T templates.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from trace_analysis.findings.landmarks import noise

_MAX_KNOTS = 48
_LEVEL = 0.04  # of the test that a template must pass
_LOOKAHEAD, _KNOT_COST = 4, 3.0  # templates, and the log-likelihood that a knot must then bring
_FALLS = (0, 1, 4)  # how long a template takes to fall, against its rise; 0 is a ramp, which stays
# A landmark's main test pays for the search. Each side condition counts as only this many tries.
SIDE_TESTS = 4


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
        variances = np.maximum(np.mean(self.residual**2, axis=1), noise.FLOOR**2)
        return float(np.max(noise.LOG_WEIGHTS - count / 2 * np.log(variances)))

    def has_trend_left(self) -> bool:
        dof = self.residual.shape[1] - self._used
        variances = np.maximum(np.vecdot(self.residual, self.residual) / dof, noise.FLOOR**2)
        likeliest = np.argmax(self._log_weights - dof / 2 * np.log(variances))
        is_exact = variances[likeliest] <= noise.FLOOR**2
        return not is_exact and noise.is_too_smooth(self.residual[likeliest])

    def chances(self, columns: np.ndarray) -> np.ndarray:
        """[C]: that noise alone would make each of `columns` [C, N] fit as well as it does."""
        directions, lengths = self._new_part(columns)
        along = np.vecdot(directions, self.residual[:, None])
        dof = self.residual.shape[1] - self._used - 1
        left = np.vecdot(self.residual, self.residual)[:, None] - along**2
        variances = np.maximum(left / dof, noise.FLOOR**2)
        evidence = self._log_weights[:, None] - np.log(lengths) - dof / 2 * np.log(variances)
        tails = 2 * scipy.special.stdtr(dof, -np.abs(along) / np.sqrt(variances))
        return np.sum(scipy.special.softmax(evidence, axis=0) * tails, axis=0)


def _options(scan: _Scan, regression: _Regression, knots: list[int]) -> list[tuple[int, int, int]]:
    """The foot, top and end of the best templates that bring new knots, and not too many."""
    t, most = scan.templates, min(_MAX_KNOTS, regression.residual.shape[1] // 2 + 1)
    best = [(int(t.foot[i]), int(t.top[i]), int(t.end[i])) for i in scan.best(regression.residual)]
    return sorted(option for option in best if len(knots) < len({*knots, *option}) <= most)


def find_knots(axis: np.ndarray, values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """[K], the indices of the knots. The first and last points are among them.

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
