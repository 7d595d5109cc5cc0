"""The landmarks of one series, in its own steps and units.

The search goes from the brief to the slow. Jolts are found among the raw points, and spikes are
taken out. The shapes of what is left come from its trend, for which a long series is averaged.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.findings.landmarks import noise
from trace_analysis.findings.landmarks.jolts import jolts, without_spikes
from trace_analysis.findings.landmarks.shapes import Kind, Move, Shape, overlaps, shapes_of
from trace_analysis.findings.landmarks.trend import fit_trend, fit_within
from trace_jax.errors import require

Cause = Literal["epoch", "schedule", "resume", "batch", "constant_answer"]
Better = Literal["lower", "higher"]

FALSE_ALARMS = 0.05
MIN_POINTS, MIN_POINTS_WITH_ERRORS = 6, 4
_SPARSE = 64  # points; more show their own noise as well as stated errors do
_MOST_BLOCKS, _NARROW = 2000, 4  # in blocks
_CLOSE_UP = 100  # points on either side
# Ratios of the largest value to the smallest. Values up to 1 may be a share, which is seen as it is.
_WIDE_RANGE, _WIDE_FOR_A_SHARE = 5, 300
# Noise grows with this power of the level, or more. That of a proportion grows with the root.
_PROPORTIONAL = 0.65
_PAST_BLOCKS, _ONE_WAY, _FEW_MOVES = 12, 0.75, 2.3
_VISIBLE = 3.0  # in deviations of the points within a block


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
        errors: The standard error of each value, where known.
        better: "lower" or "higher", which says what a setback is.
        logarithmic: Whether to search the logarithm. By default the values decide.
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
    grid, y, stated = _checked(steps, values, errors)
    require(0 < level <= 0.2, f"level is {level}; give one above 0 and at most 0.2.")
    require(better in ("lower", "higher", None), f'better is {better!r}; give "lower" or "higher".')
    fewest = MIN_POINTS if stated is None else MIN_POINTS_WITH_ERRORS
    if len(y) < fewest or np.ptp(y / (unit := np.abs(y).max() or 1)) <= 1e-12:
        return []
    kept = noise.is_informative(y)
    grid, y, stated = grid[kept], y[kept] / unit, None if stated is None else stated[kept] / unit
    if noise.flips(y):
        return []
    curve = _Curve(grid.astype(float) - float(grid[0]), seen := noise.dithered(y), stated)
    if seen.min() > 0 and (_suits_logarithm(seen) if logarithmic is None else logarithmic):
        curve = _Curve(curve.steps, np.log(seen), None if stated is None else stated / seen, True)
    shapes = _shapes(curve, level, better)
    return [_in_steps(shape, grid.tolist(), y * unit, curve.is_logarithm, unit) for shape in shapes]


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
        if found.kind in ("transition", "setback")
    ]


def _checked(
    steps: Sequence[int] | np.ndarray,
    values: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Where the values are finite. Errors are all positive, or there are none."""
    grid = np.asarray(steps)
    y: np.ndarray = np.ma.filled(np.ma.asarray(values, float), np.nan)
    stated = np.zeros_like(y) if errors is None else np.ma.filled(np.ma.asarray(errors, float), 0)
    require(
        grid.ndim == 1 and grid.shape == y.shape and grid.dtype.kind in "iuf",
        f"Give rising steps and a value for each; got shapes {grid.shape} and {y.shape}.",
    )
    require(
        np.isfinite(grid).all() and np.all(grid[1:] > grid[:-1]),
        "Give rising steps: sort the series, and keep one value for each step.",
    )
    require(
        stated.shape == y.shape and not np.any(stated < 0),
        f"Give one standard error for each of the {len(y)} values, and none below 0.",
    )
    grid, y, stated = (column[np.isfinite(y)] for column in (grid, y, stated))
    known = np.flatnonzero(np.isfinite(stated) & (stated > 0))
    # An accuracy of 0 or 1 states an error of 0, which is as little known as a missing one.
    return grid, y, np.interp(np.arange(len(y)), known, stated[known]) if len(known) else None


def _suits_logarithm(values: np.ndarray) -> bool:
    """Whether positive values have a wide range, and noise about in proportion to their level."""
    wide = _WIDE_RANGE if values.max() > 1 else _WIDE_FOR_A_SHARE
    if values.max() < wide * values.min() or len(values) < MIN_POINTS:
        return False
    order = np.argsort(values[1:-1])
    thirds = np.array_split(np.stack([values[1:-1], np.abs(np.diff(values, 2))])[:, order], 3, 1)
    (low, quiet), (high, rough) = (np.median(thirds[end], axis=1) for end in (0, -1))
    return bool(rough > quiet * (high / low) ** _PROPORTIONAL)


class _Curve(NamedTuple):
    """A series on the scale on which it is searched."""

    steps: np.ndarray  # from 0
    values: np.ndarray
    errors: np.ndarray | None = None
    is_logarithm: bool = False


def _shapes(curve: _Curve, level: float, better: Better | None) -> list[Shape]:
    """In order."""
    sudden = jolts(curve.steps, curve.values, level)
    spikes = [shape for shape in sudden if shape.kind == "spike"]
    calm = curve._replace(values=without_spikes(curve.steps, curve.values, spikes))
    slow = _slow_shapes(calm, level)
    found = _joined(slow, [shape for shape in sudden if shape.kind != "spike"])
    found = [shape for shape in (*found, *spikes) if _exceeds_errors(shape, curve)]
    found = _with_setbacks(sorted(found, key=lambda s: (s.before, s.after)), calm.values, better)
    return [shape for shape in found if not _is_made_by_jump(shape, found, len(calm.values) - 1)]


def _joined(first: Sequence[Shape], second: Sequence[Shape]) -> list[Shape]:
    """Where both have found one event, it is placed by the first and has the smaller p-value."""
    found = list(first)
    for shape in second:
        same = [at for at, other in enumerate(found) if _is_one_event(shape, other)]
        if not same:
            found.append(shape)
        elif found[same[0]].kind == "onset" and shape.kind == "transition":
            found[same[0]] = shape
        elif shape.p_value < found[same[0]].p_value:
            found[same[0]] = found[same[0]]._replace(score=shape.score, p_value=shape.p_value)
    return found


def _is_one_event(one: Shape, other: Shape) -> bool:
    legs = zip(one.moves, other.moves, one.sizes, other.sizes, strict=False)
    return len(one.moves) == len(other.moves) and all(
        overlaps(move, [twin]) and size * twins > 0 for move, twin, size, twins in legs
    )


def _slow_shapes(curve: _Curve, level: float) -> list[Shape]:
    steps, values, errors, is_logarithm = curve
    if np.ptp(values) <= 1e-12:
        return []
    if len(values) > _MOST_BLOCKS:
        return _shapes_in_blocks(curve, level)
    trends = [fit_trend(steps, values)] if len(values) >= MIN_POINTS else []
    if errors is not None and len(values) <= _SPARSE:
        trends += filter(None, [fit_within(steps, values, errors)])
    found: list[Shape] = []
    for trend in trends:
        shapes = shapes_of(dataclasses.replace(trend, is_logarithm=is_logarithm), level)
        found = _joined(found, shapes)
    return found


def _shapes_in_blocks(curve: _Curve, level: float) -> list[Shape]:
    """Those of the means of blocks, each in turn placed among the points."""
    count = len(curve.values)
    width = -(-count // _MOST_BLOCKS)
    steps, values = (_blocks(column, width).mean(1) for column in curve[:2])

    def points(first: int, last: int) -> Move:
        return first * width, min(count, (last + 1) * width) - 1

    found, scatter = [], np.median(_blocks(curve.values, width).std(1, ddof=1))
    for shape in _slow_shapes(_Curve(steps - steps[0], values, None, curve.is_logarithm), level):
        if len(shape.moves) == 2 and np.abs(shape.sizes).min() < _VISIBLE * scatter:
            continue  # enough points confirm any ripple, though it is lost in their band
        before, after = points(shape.before, shape.after)
        moves = tuple((a * width + width // 2, b * width + width // 2) for a, b in shape.moves)
        placed = shape._replace(before=before, after=after, moves=moves)
        is_narrow = shape.kind == "transition" and shape.after - shape.before <= _NARROW
        found.append(_close_up(placed, curve, level) if is_narrow else placed)
    return found


def _blocks(values: np.ndarray, width: int) -> np.ndarray:
    return values[: len(values) // width * width].reshape(-1, width)


def _close_up(shape: Shape, curve: _Curve, level: float) -> Shape:
    """A transition that takes a few blocks may take a single step, if the points can show it."""
    start, stop = max(0, shape.before - _CLOSE_UP), shape.after + _CLOSE_UP
    steps, values = curve.steps[start:stop] - curve.steps[start], curve.values[start:stop]
    for near in _slow_shapes(_Curve(steps, values, None, curve.is_logarithm), level):
        moves = tuple((start + first, start + last) for first, last in near.moves)
        before, after = start + near.before, start + near.after
        placed = shape._replace(before=before, after=after, moves=moves)
        is_same = near.kind == shape.kind and _is_one_event(placed, shape)
        if is_same and after - before < shape.after - shape.before:
            return placed
    return shape


def _exceeds_errors(shape: Shape, curve: _Curve) -> bool:
    """However smooth a series is, a move within two of its stated errors may be the examples'."""
    errors = curve.errors
    return errors is None or all(
        abs(size) > 2 * errors[list(move)].max()
        for move, size in zip(shape.moves, shape.sizes, strict=True)
    )


def _way_of(past: np.ndarray, move: float) -> int:
    """1 or -1 if a series has kept to one way before a `move`, as a random walk seldom does; or 0.

    The fewer its points, the more easily they do so by chance, and the further they must have gone.
    """
    blocks = np.array_split(past[1:], min(_PAST_BLOCKS, len(past) - 1))
    moves = np.diff([past[0], *map(np.median, blocks)])
    least = max(_ONE_WAY * np.abs(moves).sum(), abs(move) * (_FEW_MOVES / len(moves)) ** 3)
    return int(np.sign(moves.sum())) if abs(moves.sum()) >= least else 0


def _with_setbacks(shapes: list[Shape], values: np.ndarray, better: Better | None) -> list[Shape]:
    """Transitions for the worse are renamed. Unless told, the latest clear progress says which."""
    way, found = {"lower": -1, "higher": 1, None: 0}[better], []
    for shape in shapes:
        if shape.kind == "transition" and better is None:
            way = _way_of(values[: shape.moves[0][0] + 1], shape.sizes[0]) or way
        is_worse = shape.kind == "transition" and way * shape.sizes[0] < 0
        found.append(shape._replace(kind="setback") if is_worse else shape)
    return found


def _is_made_by_jump(turn: Shape, shapes: Sequence[Shape], last: int) -> bool:
    """A loss that falls and then jumps has a trough before the jump, and may have a peak after."""
    jumps = [one for one in shapes if one.kind == "setback" or one.moves == ((last - 1, last),)]
    return len(turn.moves) == 2 and any(
        overlaps(move, jump.moves) and jump.sizes[0] / size > 0.5
        for move, size in zip(turn.moves, turn.sizes, strict=True)
        for jump in jumps
    )


def _in_steps(
    shape: Shape, steps: list[int], values: np.ndarray, is_logarithm: bool, unit: float
) -> Landmark:
    legs = []
    for (first, last), size in zip(shape.moves, shape.sizes, strict=True):
        seen = values[last] - values[first]
        fitted = values[first] * np.expm1(size) if is_logarithm else size * unit
        # Two noisy values can hide a change that many points show.
        legs.append(Leg(steps[first], steps[last], float(seen if seen / fitted > 0.5 else fitted)))
    ends = steps[shape.before], steps[shape.after]
    return Landmark(shape.kind, *ends, legs[0].size, shape.score, shape.p_value, tuple(legs))
