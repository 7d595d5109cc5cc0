"""The landmarks of one series, in its own steps and units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.landmarks.noise import dithered, is_informative
from trace_analysis.findings.landmarks.shapes import MIN_FLANK, Kind, Shape, shapes_of
from trace_analysis.findings.landmarks.trend import fit_trend
from trace_jax.errors import require

FALSE_ALARMS = 0.05
MIN_POINTS = 2 * MIN_FLANK


class Leg(NamedTuple):
    """A movement of the series from one step to a later one."""

    start: int
    stop: int
    size: float


class Landmark(NamedTuple):
    """It lies between the steps `before` and `after`."""

    kind: Kind
    before: int
    after: int
    size: float  # of its first leg
    score: float  # in standard errors
    p_value: float
    legs: tuple[Leg, ...]  # one, or the way to a turning point and the way back


class ChangePoint(NamedTuple):
    """The change lies in the steps (`before`, `after`]."""

    before: int
    after: int
    size: float  # the value at `after` less that at `before`
    score: float  # in standard errors


def _in_steps(shape: Shape, steps: list[int], values: np.ndarray, line: np.ndarray) -> Landmark:
    legs = []
    for first, last in shape.moves:
        seen, fitted = values[last] - values[first], line[last] - line[first]
        # Two noisy values can hide a change that many points show.
        legs.append(Leg(steps[first], steps[last], float(seen if seen / fitted > 0.5 else fitted)))
    ends = steps[shape.before], steps[shape.after]
    return Landmark(shape.kind, *ends, legs[0].size, shape.score, shape.p_value, tuple(legs))


def landmarks(
    steps: Sequence[int] | np.ndarray,
    values: Sequence[float] | np.ndarray,
    *,
    level: float = FALSE_ALARMS,
) -> list[Landmark]:
    """Find where a series does something that its noise would not.

    A broken line is fitted to the series, and its shapes are tested against noise that may be
    correlated, up to a random walk, and may have heavy tails or grow or die down. The kinds are:

        transition  a lasting move, at least twice as fast as the series on either side of it
        peak        a rise and then a fall
        trough      a fall and then a rise
        onset       the start of a move out of a rest, where no end of the move is in sight
        spike       a move of one or two points, up or down, that is undone within eight

    Ramps, power laws and decays have no landmark. A move under 0.2% of the range never counts, so
    give the logarithm of a series that spans several orders of magnitude.

    Args:
        steps: Strictly rising steps, evenly spaced or not.
        values: One for each step. Those that are not finite are left out.
        level: The largest p-value to report. P-values allow for the search over places and widths,
            so this is about the most that a series of pure noise is likely to get any landmark.

    Returns:
        A named tuple for each landmark, in order. It has its `kind`; the steps `before` and `after`
        between which it lies; its `p_value`; its `score` in standard errors; and its `legs`, each
        with a `start`, a `stop` and a signed `size`. A peak, trough or spike has two legs, which
        meet at its extreme. `size` is that of the first leg. The list is empty for a constant
        series, or one with fewer than 6 finite values. Under about 30, only stark shapes are found.

    Raises:
        TraceError: If the steps do not rise, there is not one value for each, or `level` is not
            above 0 and at most 0.2.

    Example:
        >>> import numpy as np
        >>> from trace_analysis import landmarks
        >>> steps = np.arange(0, 1000, 10)
        >>> wander = np.random.default_rng(0).normal(size=100).cumsum()
        >>> landmarks(steps, wander)
        []
        >>> (found,) = landmarks(steps, wander + 12 * (steps > 600))
        >>> found.kind, found.before, found.after
        ('transition', 600, 610)
    """
    grid = np.asarray(steps)
    y: np.ndarray = np.ma.filled(np.ma.asarray(values, float), np.nan)
    require(
        grid.ndim == 1 and grid.shape == y.shape and grid.dtype.kind in "iuf",
        f"Give rising steps and a value for each; got shapes {grid.shape} and {y.shape}.",
    )
    require(
        np.isfinite(grid).all() and np.all(grid[1:] > grid[:-1]),
        "Give rising steps: sort the series, and keep one value for each step.",
    )
    require(0 < level <= 0.2, f"level is {level}; give one above 0 and at most 0.2.")
    grid, y = grid[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < MIN_POINTS or np.ptp(y / (np.abs(y).max() or 1)) <= 1e-12:
        return []
    grid, y = grid[is_informative(y)], y[is_informative(y)]
    scaled = dithered(y / np.abs(y).max())
    trend = fit_trend(grid.astype(float) - float(grid[0]), scaled)
    line = trend.line * np.ptp(scaled) * np.abs(y).max()
    return [_in_steps(shape, grid.tolist(), y, line) for shape in shapes_of(trend, level)]


def change_points(
    steps: Sequence[int] | np.ndarray, values: Sequence[float] | np.ndarray
) -> list[ChangePoint]:
    """Find the transitions of a series: those of its `landmarks` that are of that kind.

    Args:
        steps: Strictly rising steps, evenly spaced or not.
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
    return [
        ChangePoint(found.before, found.after, found.size, found.score)
        for found in landmarks(steps, values)
        if found.kind == "transition"
    ]
