"""Transitions in a series on an uneven grid of steps.

A transition is a stretch over which the series moves faster than it does on either side. For every
gap and flank width, a line is fitted to each flank, and the difference of the flanks' means is
compared with what each line would carry across. Ramps, power laws and exponential decays speed up
or slow down throughout, so one of their lines always carries enough and they have no transition.
That must hold against the step and against the checkpoint's number alike, so the spacing of the
grid cannot make one. The threshold is the 95th percentile of the largest statistic in simulated
noise on the same grid, which leaves nothing to tune.

A window is one candidate: a gap, with a run of points on each side of it, its flanks.
Shapes: R series, N points, W windows.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_jax.errors import require

FALSE_ALARMS = 0.05
MIN_FLANK = 3
# Without noise any wiggle is significant, so a jump must also be this share of the series' range.
MIN_SHARE = 0.05
_SIMULATIONS = 1000
_NEARBY = 15


class ChangePoint(NamedTuple):
    """The change lies in the steps (`before`, `after`]."""

    before: int
    after: int
    size: float  # the value at `after` less that at `before`
    score: float  # in standard errors


class _Windows(NamedTuple):
    """Points `start` to `left` are one flank, and `right` to `stop` the other, ends included."""

    start: np.ndarray
    left: np.ndarray
    right: np.ndarray
    stop: np.ndarray


class _Flank(NamedTuple):
    """The least-squares line through one flank of each window."""

    size: np.ndarray  # [W], the number of points
    centre: np.ndarray  # [W], their mean position on the axis
    spread: np.ndarray  # [W], the sum of their squared distances from the centre
    mean: np.ndarray  # [R, W], of the values
    slope: np.ndarray  # [R, W]
    misfit: np.ndarray  # [R, W], the sum of squared residuals


def _windows(count: int) -> _Windows:
    """The windows to try on `count` points. Gaps and flanks grow geometrically, to keep W small."""
    found = []
    for gap in np.unique(np.round(1.6 ** np.arange(20)).astype(int)):
        for flank in MIN_FLANK * 2 ** np.arange(max(1, count // MIN_FLANK).bit_length()):
            if flank >= gap / 2:
                left = np.arange(MIN_FLANK - 1, count - gap - MIN_FLANK + 1, max(1, gap // 2))
                right = left + gap
                start, stop = (left - flank + 1).clip(0), (right + flank - 1).clip(max=count - 1)
                found.append(_Windows(start, left, right, stop))
    return _Windows(*np.unique(np.concatenate(found, axis=1), axis=1))


def _noise(axis: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[R, N]: the noise level, from each point's distance to the line through its neighbours.

    Noise often grows or dies down over a run, so it is the larger of the whole series' and the
    nearby points'. The largest distances are left out, since a transition makes them.
    """

    def level(squares: np.ndarray) -> np.ndarray:
        # 0.44 is the mean of the lower 80% of a squared standard normal.
        return np.sqrt(np.sort(squares)[..., : int(0.8 * squares.shape[-1])].mean(-1) / 0.44)

    share = (axis[1:-1] - axis[:-2]) / (axis[2:] - axis[:-2])
    misses = y[:, 1:-1] - (1 - share) * y[:, :-2] - share * y[:, 2:]
    squares = misses**2 / (1 + share**2 + (1 - share) ** 2)
    width = min(squares.shape[1], max(_NEARBY, len(axis) // 16))
    nearby = level(np.lib.stride_tricks.sliding_window_view(squares, width, axis=1))
    centred = (np.arange(len(axis)) - 1 - width // 2).clip(0, nearby.shape[1] - 1)
    return np.maximum(level(squares)[:, None], nearby[:, centred])


def _flank(axis: np.ndarray, y: np.ndarray, first: np.ndarray, last: np.ndarray) -> _Flank:
    """Fit `y` [R, N] against `axis` [N] over the points `first` to `last` [W], ends included."""

    def total(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(np.insert(values, 0, 0, axis=-1), axis=-1)
        return sums[..., last + 1] - sums[..., first]

    size = last - first + 1
    centre, mean = total(axis) / size, total(y) / size
    spread = np.maximum(total(axis**2) - size * centre**2, 1e-300)
    slope = (total(axis * y) - size * centre * mean) / spread
    misfit = total(y**2) - size * mean**2 - slope**2 * spread
    return _Flank(size, centre, spread, mean, slope, misfit)


def _evidence(steps: np.ndarray, y: np.ndarray, windows: _Windows) -> tuple[np.ndarray, np.ndarray]:
    """For series [R, N]: each window's statistic and the jump that no line explains, [R, W]."""
    axes = (steps - steps[0]).astype(float), np.arange(len(steps), dtype=float)
    noise = np.maximum(np.minimum(*(_noise(axis, y) for axis in axes)), 1e-6)
    noise = np.maximum(noise[:, windows.left], noise[:, windows.right])
    scores, jumps = [], []
    for axis in axes:
        left = _flank(axis, y, windows.start, windows.left)
        right = _flank(axis, y, windows.right, windows.stop)
        rise, run = right.mean - left.mean, right.centre - left.centre
        # A noisy stretch is judged by its own scatter. The two lines use up 4 degrees of freedom.
        local = np.sqrt(np.maximum(left.misfit + right.misfit, 0) / (left.size + right.size - 4))
        for flank in (left, right):
            jump = np.sign(rise) * (rise - flank.slope * run)
            # The jump's variance under noise of variance 1: from the two means, and from the slope.
            variance = 1 / left.size + 1 / right.size + run**2 / flank.spread
            jumps.append(jump)
            scores.append(jump / (np.maximum(noise, local) * np.sqrt(variance)))
    return np.min(scores, axis=0), np.minimum(np.min(jumps, axis=0), np.abs(rise))


@functools.lru_cache(maxsize=32)
def _threshold(steps: tuple[float, ...]) -> float:
    rng, windows = np.random.default_rng(0), _windows(len(steps))
    simulations = _SIMULATIONS if len(steps) <= 200 else _SIMULATIONS // 4
    largest = []
    for _ in range(simulations // 10):
        scores, _jumps = _evidence(np.array(steps), rng.standard_normal((10, len(steps))), windows)
        largest.append(scores.max(1))
    return float(np.quantile(largest, 1 - FALSE_ALARMS))


def _extent(y: np.ndarray, start: int, stop: int, left: int, right: int) -> tuple[int, int]:
    """The ramp between two levels that best fits points `start` to `stop`, near the window's gap.

    Returns its first and last point. Where several ramps of one width fit almost as well, the
    interval covers them all, so that it holds the change.
    """
    index, values = np.arange(start, stop + 1), y[start : stop + 1]
    reach, stride = right - left + 2, max(1, (right - left) // 8)
    begins, ends = (
        np.arange(max(start, at - reach), min(stop, at + reach) + 1, stride) for at in (left, right)
    )
    begin, end = (part[begins[:, None] < ends] for part in np.meshgrid(begins, ends, indexing="ij"))
    ramps = np.clip((index - begin[:, None]) / (end - begin)[:, None], 0, 1)
    ramps -= ramps.mean(1, keepdims=True)
    misfit = values.var() * len(values) - (ramps @ values) ** 2 / (ramps**2).sum(1)
    # Of the ramps that fit within noise of the best, only the narrowest count. Otherwise noise
    # alone would blur a sharp step.
    variance = max(misfit.min(), 0) / max(1, len(values) - 4)
    plausible = misfit <= misfit.min() + 6 * variance + 1e-12
    narrowest = plausible & (end - begin == (end - begin)[plausible].min())
    return int(begin[narrowest].min()), int(end[narrowest].max())


def change_points(
    steps: Sequence[int] | np.ndarray, values: Sequence[float] | np.ndarray
) -> list[ChangePoint]:
    """Find the transitions of a series: stretches where it moves faster than on either side.

    A line is fitted on each side of every candidate stretch. With `rise` the difference of the two
    sides' means and `run` the distance between their centres, the stretch scores

        sign(rise) * (rise - slope * run) / standard error

    with the slope of whichever side explains more, so a steady trend is not a transition. The
    score must pass a threshold that about 5% of series of pure noise pass, and the unexplained
    jump must be at least 5% of the series' range.

    Args:
        steps: Strictly rising steps, evenly spaced or not. The threshold is simulated for each new
            set of steps, so the first series on them takes longest.
        values: One for each step. Those that are not finite are left out. A transition needs 3
            points on each side of it.

    Returns:
        A named tuple for each transition, in order. The change lies in the steps (`before`,
        `after`], `size` is the value at `after` less that at `before`, and `score` is in standard
        errors. The list is empty for a constant series, or one with fewer than 6 finite values.

    Raises:
        TraceError: If the steps do not rise, or there is not one value for each.

    Example:
        >>> from trace_analysis import change_points
        >>> steps = range(0, 200, 10)
        >>> (drop,) = change_points(steps, [2.0 if step <= 100 else 0.5 for step in steps])
        >>> drop.before, drop.after, drop.size
        (100, 110, -1.5)
    """
    grid, y = np.asarray(steps), np.asarray(values, float)
    require(
        grid.ndim == 1 and grid.shape == y.shape and np.all(np.diff(grid) > 0),
        f"Give rising steps and a value for each; got shapes {grid.shape} and {y.shape}.",
    )
    grid, y = grid[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 2 * MIN_FLANK or np.ptp(y) <= 1e-12 * np.abs(y).max():
        return []
    scaled, windows = (y - y.mean()) / np.ptp(y), _windows(len(y))
    (scores,), (jumps,) = _evidence(grid, scaled[None], windows)
    live = (scores > _threshold(tuple(grid.tolist()))) & (jumps >= MIN_SHARE)
    found = []
    while live.any():
        # The narrowest window goes first: a wide one could span two transitions.
        gaps, spans = windows.right - windows.left, windows.stop - windows.start
        best = np.lexsort((-scores, spans, gaps, ~live))[0]  # the last key sorts first
        start, left, right, stop = (int(part[best]) for part in windows)
        before, after = _extent(scaled, start, stop, left, right)
        found.append(
            ChangePoint(
                grid[before].item(),
                grid[after].item(),
                float(y[after] - y[before]),
                float(scores[best]),
            )
        )
        # Windows that reach across this transition would only find it again.
        live &= (windows.stop <= min(before, left) + 1) | (windows.start >= max(after, right) - 1)
        live &= (windows.right <= before) | (windows.left >= after)
        live[best] = False
    return sorted(found)
