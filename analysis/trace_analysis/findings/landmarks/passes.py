"""The passes of a search, from the brief to the slow, and the joining of what they find.

Jolts are found among the raw points, and spikes are taken out. The shapes of what is left come
from its trend, for which a long series is averaged in blocks.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from trace_analysis.findings.landmarks.curve import Curve
from trace_analysis.findings.landmarks.jolts import jolts
from trace_analysis.findings.landmarks.noise import MIN_POINTS
from trace_analysis.findings.landmarks.shapes import Move, Shape, overlaps, shapes_of
from trace_analysis.findings.landmarks.trend import fit_trend, fit_within

Better = Literal["lower", "higher"]

_SPARSE = 64  # points; more show their own noise as well as stated errors do
_MOST_BLOCKS, _NARROW = 2000, 4  # in blocks
_CLOSE_UP = 100  # points on either side
_VISIBLE = 3.0  # in deviations of the points within a block
_PAST_BLOCKS, _FEW_MOVES = 12, 2.3
_ONE_WAY, _WARM_UP = 0.75, 0.05  # shares of the way travelled, and of the points


def shapes_in(curve: Curve, level: float, better: Better | None) -> list[Shape]:
    """In order."""
    sudden, calm = jolts(curve.steps, curve.values, level)
    slow = _slow_shapes(curve._replace(values=calm), level)
    found = _joined(slow, [shape for shape in sudden if shape.kind != "spike"])
    found += [shape for shape in sudden if shape.kind == "spike"]
    found = [shape for shape in found if _exceeds_errors(shape, curve)]
    found = _with_setbacks(sorted(found, key=lambda s: (s.before, s.after)), calm, better)
    return [shape for shape in found if not _is_side_effect(shape, found, len(calm) - 1)]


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


def _slow_shapes(curve: Curve, level: float) -> list[Shape]:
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


def _shapes_in_blocks(curve: Curve, level: float) -> list[Shape]:
    """Those of the means of blocks, each in turn placed among the points."""
    count = len(curve.values)
    width = -(-count // _MOST_BLOCKS)
    steps, values = (_blocks(column, width).mean(1) for column in curve[:2])

    def points(first: int, last: int) -> Move:
        return first * width, min(count, (last + 1) * width) - 1

    found, scatter = [], np.median(_blocks(curve.values, width).std(1, ddof=1))
    for shape in _slow_shapes(Curve(steps - steps[0], values, None, curve.is_logarithm), level):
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


def _close_up(shape: Shape, curve: Curve, level: float) -> Shape:
    """A transition that takes a few blocks may take a single step, if the points can show it."""
    start, stop = max(0, shape.before - _CLOSE_UP), shape.after + _CLOSE_UP
    steps, values = curve.steps[start:stop] - curve.steps[start], curve.values[start:stop]
    for near in _slow_shapes(Curve(steps, values, None, curve.is_logarithm), level):
        moves = tuple((start + first, start + last) for first, last in near.moves)
        before, after = start + near.before, start + near.after
        placed = shape._replace(before=before, after=after, moves=moves)
        is_same = near.kind == shape.kind and _is_one_event(placed, shape)
        if is_same and after - before < shape.after - shape.before:
            return placed
    return shape


def _exceeds_errors(shape: Shape, curve: Curve) -> bool:
    """However smooth a series is, a move within two of its stated errors may be the examples'."""
    errors = curve.errors
    return errors is None or all(
        abs(size) > 2 * errors[list(move)].max()
        for move, size in zip(shape.moves, shape.sizes, strict=True)
    )


def _way_of(values: np.ndarray, foot: int, move: float) -> int:
    """1 or -1 if a series has kept to one way before a `move`, as a random walk seldom does; or 0.

    The fewer its points, the more easily they do so by chance, and the further they must have gone.
    So must a warm-up, which may go the wrong way.
    """
    past = values[: foot + 1]
    blocks = np.array_split(past[1:], min(_PAST_BLOCKS, len(past) - 1))
    moves = np.diff([past[0], *map(np.median, blocks)])
    share = 1 if foot < _WARM_UP * len(values) else (_FEW_MOVES / len(moves)) ** 3
    least = max(_ONE_WAY * np.abs(moves).sum(), share * abs(move))
    return int(np.sign(moves.sum())) if abs(moves.sum()) >= least else 0


def _with_setbacks(shapes: list[Shape], values: np.ndarray, better: Better | None) -> list[Shape]:
    """Transitions for the worse are renamed. Unless told, the latest clear progress says which."""
    way, found = {"lower": -1, "higher": 1, None: 0}[better], []
    for shape in shapes:
        if shape.kind == "transition" and better is None:
            way = _way_of(values, shape.moves[0][0], shape.sizes[0]) or way
        is_worse = shape.kind == "transition" and way * shape.sizes[0] < 0
        found.append(shape._replace(kind="setback") if is_worse else shape)
    return found


def _is_side_effect(shape: Shape, others: Sequence[Shape], last: int) -> bool:
    """A loss that falls and then jumps has a trough before the jump, and may have a peak after.

    A spike has the same effect, and the little that is left of it may pass for a move of its own.
    """
    if shape.kind == "spike":
        return False
    legs = list(zip(shape.moves, shape.sizes, strict=True))
    if any(_is_part_of(one, *leg) for one in others if one.kind == "spike" for leg in legs):
        return True
    jumps = [one for one in others if one.kind == "setback" or one.moves == ((last - 1, last),)]
    return len(legs) == 2 and any(
        overlaps(move, jump.moves) and jump.sizes[0] / size > 0.5
        for move, size in legs
        for jump in jumps
    )


def _is_part_of(spike: Shape, move: Move, size: float) -> bool:
    width = spike.after - spike.before
    is_near = spike.before - width <= move[0] and move[1] <= spike.after + width
    most = 1.5 if overlaps(move, spike.moves) else 0.25
    return is_near and abs(size) < most * abs(spike.sizes[0])
