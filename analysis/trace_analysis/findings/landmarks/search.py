"""The landmarks of one series, in its own steps and units."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.findings.landmarks.curve import curve_of
from trace_analysis.findings.landmarks.noise import MIN_POINTS, flips, is_informative
from trace_analysis.findings.landmarks.passes import Better, shapes_in
from trace_analysis.findings.landmarks.shapes import Kind, Shape
from trace_jax.errors import require

__all__ = ["MIN_POINTS", "MIN_POINTS_WITH_ERRORS", "Better", "Kind", "change_points", "landmarks"]

Cause = Literal["epoch", "schedule", "resume", "batch", "constant_answer"]

FALSE_ALARMS = 0.05
MIN_POINTS_WITH_ERRORS = 4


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
    cause: Cause | None = None  # which only a report can know, from the rest of a run


class ChangePoint(NamedTuple):
    """The change lies in the steps (`before`, `after`]."""

    before: int
    after: int
    size: float  # the value at `after` less that at `before`
    score: float  # in standard errors


def landmarks(
    steps: Sequence[int] | np.ndarray,
    values: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray | None = None,
    *,
    level: float = FALSE_ALARMS,
    better: Better | None = None,
    logarithmic: bool | None = None,
) -> list[Landmark]:
    """Find where a series does something that its noise would not.

    The noise may be correlated, up to a random walk, and may have heavy tails or grow or die down.
    Ramps, power laws and decays have no landmark. The kinds are:

        transition  a lasting move, at least twice as fast as the series on either side of it
        setback     a transition for the worse
        peak        a rise and then a fall
        trough      a fall and then a rise
        onset       the start of a move out of a rest, where no end of the move is in sight. A step
                    between the last two points is one, since it is too late to tell from a spike
        spike       a sudden move, up or down, that is undone

    Args:
        steps: Strictly rising steps, evenly spaced or not.
        values: One for each step. Those that are not finite are left out.
        errors: The standard error of each value. One that is 0 or NaN is taken from its neighbours.
            They let a few points show a landmark, unless the series jitters beyond them. A move
            within two errors never counts.
        level: The largest p-value to report. P-values allow for the search over places and widths,
            so this is about the most that a series of pure noise is likely to get any landmark.
        better: "lower" or "higher". By default it is the way that the series had been going, and a
            move out of a rest is no setback.
        logarithmic: Whether to search the logarithm, if all values are positive. By default it is
            searched where they have a wide range, and noise in proportion or a heavy upper tail.

    Returns:
        A named tuple for each landmark, in order. It has its `kind`; the steps `before` and `after`
        between which it lies; its `p_value`; its `score` in standard errors; and its `legs`, each
        with a `start`, a `stop` and a signed `size` in the series' own units. A peak, trough or
        spike has two legs, which meet at its extreme. `size` is that of the first leg. `cause` is
        None: only a report knows one. The list is empty for a constant series, or one with fewer
        than 6 finite values, or 4 with errors.

    Raises:
        TraceError: If the steps do not rise, there is not one value and one error for each, an
            error is negative, `better` is unknown, or `level` is not above 0 and at most 0.2.

    Examples:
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
    grid, y, stated = _checked(steps, values, errors)
    require(0 < level <= 0.2, f"level is {level}; give one above 0 and at most 0.2.")
    require(better in ("lower", "higher", None), f'better is {better!r}; give "lower" or "higher".')
    fewest = MIN_POINTS if stated is None else MIN_POINTS_WITH_ERRORS
    if len(y) < fewest or np.ptp(scaled := y / (np.abs(y).max() or 1)) <= 1e-12 or flips(scaled):
        return []
    kept = is_informative(scaled)
    grid, y = grid[kept], y[kept]
    curve = curve_of(grid, y, None if stated is None else stated[kept], logarithmic)
    return [
        _in_steps(shape, grid, y, curve.is_logarithm) for shape in shapes_in(curve, level, better)
    ]


def change_points(
    steps: Sequence[int] | np.ndarray, values: Sequence[float] | np.ndarray
) -> list[ChangePoint]:
    """Find the lasting jumps of a series: its `landmarks` that are transitions or setbacks.

    Args:
        steps: Strictly rising steps, evenly spaced or not.
        values: One for each step. Those that are not finite are left out. A jump needs 2
            points on each side of it.

    Returns:
        A named tuple for each jump, in order. The change lies in the steps (`before`,
        `after`], `size` is the value at `after` less that at `before`, and `score` is in standard
        errors. The list is empty for a constant series, or one with fewer than 6 finite values.

    Raises:
        TraceError: If the steps do not rise, or there is not one value for each.

    Examples:
        >>> from trace_analysis import change_points
        >>> steps = range(0, 200, 10)
        >>> (drop,) = change_points(steps, [2.0 if step <= 100 else 0.5 for step in steps])
        >>> drop.before, drop.after, drop.size
        (100, 110, -1.5)
    """
    return [
        ChangePoint(found.before, found.after, found.size, found.score)
        for found in landmarks(steps, values)
        if found.kind in ("transition", "setback")
    ]


def checked_series(
    steps: Sequence[int] | np.ndarray, values: Sequence[float] | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A user's steps and values as arrays. A masked value is NaN."""
    grid = np.asarray(steps)
    y: np.ndarray = np.ma.filled(np.ma.asarray(values, float), np.nan)
    require(
        grid.ndim == 1 and grid.shape == y.shape,
        f"Give rising steps and a value for each; got shapes {grid.shape} and {y.shape}.",
    )
    require(
        grid.dtype.kind in "iuf",
        f"Steps must be numbers, but their type is {grid.dtype}. Convert them to int or float.",
    )
    require(
        np.isfinite(grid).all() and np.all(grid[1:] > grid[:-1]),
        "Give rising steps: sort the series, and keep one value for each step.",
    )
    return grid, y


def _checked(
    steps: Sequence[int] | np.ndarray,
    values: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Where the values are finite. Errors are all positive, or there are none."""
    grid, y = checked_series(steps, values)
    stated = np.zeros_like(y) if errors is None else np.ma.filled(np.ma.asarray(errors, float), 0)
    require(
        stated.shape == y.shape and not np.any(stated < 0),
        f"Give one standard error for each of the {len(y)} values, and none below 0.",
    )
    grid, y, stated = (column[np.isfinite(y)] for column in (grid, y, stated))
    known = np.flatnonzero(np.isfinite(stated) & (stated > 0))
    # An accuracy of 0 or 1 states an error of 0, which is as little known as a missing one.
    return grid, y, np.interp(np.arange(len(y)), known, stated[known]) if len(known) else None


def _in_steps(shape: Shape, steps: np.ndarray, values: np.ndarray, is_logarithm: bool) -> Landmark:
    legs = []
    for (first, last), size in zip(shape.moves, shape.sizes, strict=True):
        seen = values[last] - values[first]
        fitted = values[first] * np.expm1(size) if is_logarithm else size * np.abs(values).max()
        # Two noisy values can hide a change that many points show.
        size = float(seen if seen / fitted > 0.5 else fitted)
        legs.append(Leg(steps[first].item(), steps[last].item(), size))
    ends = steps[shape.before].item(), steps[shape.after].item()
    return Landmark(shape.kind, *ends, legs[0].size, shape.score, shape.p_value, tuple(legs))
