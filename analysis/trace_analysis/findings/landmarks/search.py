"""The landmarks of one series: the shapes in its trend that count as such, and the test of each.

A `Landmark` is in the series' own steps and units. In a `Shape`, positions are indices of points.
A move is a stretch between two knots, and its flanks are the stretches on either side of it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.findings.landmarks.noise import dithered, is_informative
from trace_analysis.findings.landmarks.trend import (
    SIDE_TESTS,
    Trend,
    chance_by_heavy_tails,
    chance_if_smooth,
    fit_trend,
    places_tried,
)
from trace_jax.errors import require

Kind = Literal["transition", "peak", "trough", "onset", "spike", "setback"]
Cause = Literal["epoch", "schedule", "resume", "batch", "constant_answer"]
Better = Literal["lower", "higher"]
Move = tuple[int, int]

MIN_FLANK = 3  # points, with the one that it shares with the move
_SPIKE_RISE, _SPIKE_SPAN, _MIN_REST = 2, 8, 4  # in checkpoints
_INDISTINCT = 10.0  # a shift that costs less than this in chi-squared cannot be ruled out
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
    cause: Cause | None = None  # which only a report can know, from the rest of a run


class ChangePoint(NamedTuple):
    """The change lies in the steps (`before`, `after`]."""

    before: int
    after: int
    size: float  # the value at `after` less that at `before`
    score: float  # in standard errors


class Shape(NamedTuple):
    kind: Kind
    before: int
    after: int
    moves: tuple[Move, ...]  # one, or the way to a turning point and the way back
    score: float
    p_value: float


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
    kept = is_informative(y)
    grid, y = grid[kept], y[kept]
    scaled = dithered(y / np.abs(y).max())
    trend = fit_trend(grid.astype(float) - float(grid[0]), scaled)
    line = trend.line * np.ptp(scaled) * np.abs(y).max()
    return [_in_steps(shape, grid.tolist(), y, line) for shape in _shapes_of(trend, level)]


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


def _in_steps(shape: Shape, steps: list[int], values: np.ndarray, line: np.ndarray) -> Landmark:
    legs = []
    for first, last in shape.moves:
        seen, fitted = values[last] - values[first], line[last] - line[first]
        # Two noisy values can hide a change that many points show.
        legs.append(Leg(steps[first], steps[last], float(seen if seen / fitted > 0.5 else fitted)))
    ends = steps[shape.before], steps[shape.after]
    return Landmark(shape.kind, *ends, legs[0].size, shape.score, shape.p_value, tuple(legs))


def _shapes_of(trend: Trend, alpha: float) -> list[Shape]:
    """Those with a p-value of at most `alpha`, in order."""
    spiked = _spikes(trend, alpha)
    # What has a transition's shape and fails its test is not tried again as an onset.
    steps = _transitions(trend, spiked, alpha)
    stepped = [shape for shape in steps if shape.p_value <= alpha]
    turned = list(_turns(trend, spiked, alpha))
    # Where a series lies flat for long and then moves off, the start of the move is the landmark.
    flat = [t for t in turned if t.after - t.before > (t.moves[1][1] - t.moves[0][0]) / 2]
    sharp = [turn for turn in turned if turn not in flat]
    begun = _onsets(trend, _moves([*spiked, *steps, *sharp]) + [t.moves[0] for t in flat], alpha)
    flat = [turn for turn in flat if not _overlaps(turn.moves[1], _moves([*stepped, *begun]))]
    found = [*spiked, *stepped, *begun, *sharp, *flat]
    return sorted(found, key=lambda shape: (shape.before, shape.after))


def _change(trend: Trend, move: Move) -> float:
    return float(trend.line[move[1]] - trend.line[move[0]])


def _speed(trend: Trend, move: Move) -> float:
    return _change(trend, move) / float(trend.axis[move[1]] - trend.axis[move[0]])


def _flanks(trend: Trend, move: Move) -> tuple[Move, Move] | None:
    """To the nearest knots that are far enough away, if the series has room on both sides."""
    (first, last), knots = move, trend.knots
    if first < MIN_FLANK - 1 or last > knots[-1] - MIN_FLANK + 1:
        return None
    reach = max(MIN_FLANK - 1, (last - first) // 2)
    start = knots[knots <= first - reach].max(initial=0)
    stop = knots[knots >= last + reach].min(initial=knots[-1])
    return (int(start), first), (last, int(stop))


def _is_in_the_values(trend: Trend, move: Move) -> bool:
    """Where the noise is large the line pays it little heed, and may move as the values do not."""
    change, seen = _change(trend, move), trend.values[move[1]] - trend.values[move[0]]
    noise = trend.sigma[trend.likeliest] * trend.size.relative[list(move)].max()
    return bool(seen * np.sign(change) >= abs(change) / 2 - 4 * noise)


def _searched(trend: Trend, contrast: np.ndarray, move: Move, alpha: float, end: int = 0) -> float:
    """The chance that noise makes so large a change anywhere. `contrast` is a change of value.

    `end` is where the landmark ends, if that is after the move.
    """
    normal = places_tried(len(trend.axis), move[1] - move[0]) * trend.chance(contrast, *move)
    if normal > alpha or not _is_in_the_values(trend, move):
        return 1.0
    return normal + chance_by_heavy_tails(trend, contrast, move[0], end or move[1])


def _score(trend: Trend, contrast: np.ndarray) -> float:
    return float(trend.posterior @ trend.scores(contrast))


def _overlaps(move: Move, others: Sequence[Move]) -> bool:
    return any(move[0] < last and first < move[1] for first, last in others)


def _moves(shapes: Sequence[Shape]) -> list[Move]:
    return [move for shape in shapes for move in shape.moves]


def _spike(trend: Trend, foot: int, top: int, end: int, alpha: float) -> Shape | None:
    """It is judged against the drift on either side, since that may outrun its way back."""
    if (flanks := _flanks(trend, (foot, end))) is None:
        return None
    moves, p_value, scores = ((foot, top), (top, end)), 0.0, []
    sign = np.sign(_speed(trend, moves[0]) - _speed(trend, moves[1]))
    excesses = [
        way * sign * (trend.rise(*move) - np.ptp(trend.axis[list(move)]) * trend.slope(*flank))
        for move, way in zip(moves, (1, -1), strict=True)
        for flank in flanks
    ]
    sizes = np.array(excesses) @ trend.heights[trend.likeliest]
    if sizes.min() < max(trend.least, sizes.max() / 2):
        return None
    for contrast in excesses[:2]:
        p_value = max(p_value, _searched(trend, contrast, (foot, top), alpha, end))
        scores.append(_score(trend, contrast))
    back = SIDE_TESTS * max(trend.chance(contrast, top, end) for contrast in excesses[2:])
    return Shape("spike", foot, end, moves, min(scores), max(p_value, back))


def _spikes(trend: Trend, alpha: float) -> list[Shape]:
    knots, found = trend.knots.tolist(), []
    for index, foot in enumerate(knots):
        near = [knot for knot in knots[index + 1 :] if knot <= foot + _SPIKE_SPAN]
        for top, end in itertools.combinations(near, 2):
            shape = _spike(trend, foot, top, end, alpha) if top <= foot + _SPIKE_RISE else None
            if shape and shape.p_value <= alpha:
                found.append(shape)
    kept: list[Shape] = []
    for shape in sorted(found, key=lambda s: (-abs(_change(trend, s.moves[0])), s.after)):
        if not _overlaps((shape.before, shape.after), _moves(kept)):
            kept.append(shape)
    return kept


def _stands_out(trend: Trend, move: Move) -> bool:
    """Whether it is twice as fast as what surrounds it, and neither undoes a move nor is undone."""
    (first, last), line, end = move, trend.line, len(trend.line) - 1
    change, reach = _change(trend, move), max(MIN_FLANK - 1, last - first)
    around = (max(0, first - reach), first), (last, min(end, last + reach))
    speeds = [np.ptp(line[a : b + 1]) / (trend.axis[b] - trend.axis[a]) for a, b in around]
    if not change or max(speeds) > abs(_speed(trend, move)) / 2:
        return False
    earlier = (line[max(0, first - 3 * reach) : first] - line[first]) / change
    later = (line[last] - line[last : last + 3 * reach + 1]) / change
    return bool(abs(change) >= trend.least and max(earlier.max(), later.max()) < 2 / 3)


def _slack(trend: Trend, move: Move, start: int, stop: int) -> int:
    """By how many points a move could be shifted and still fit."""
    width, index = move[1] - move[0], np.arange(start, stop + 1)
    shifts = np.unique(np.geomspace(1, max(1, stop - start), 24).astype(int))
    ramps = np.clip((index - move[0] - np.append(0, shifts)[:, None]) / width, 0, 1)
    costs = np.sum(trend.whiten(_change(trend, move) * (ramps[1:] - ramps[0]), start) ** 2, 1)
    # A shift of less than half its width leaves the middle of the move inside it.
    return max(0, int(shifts[costs < _INDISTINCT].max(initial=0)) - width // 2)


def _transition(trend: Trend, move: Move, flanks: Sequence[Move], alpha: float) -> Shape | None:
    sign, length = np.sign(_change(trend, move)), np.ptp(trend.axis[list(move)])
    excesses = [sign * (trend.rise(*move) - length * trend.slope(*flank)) for flank in flanks]
    pooled = np.average(excesses, axis=0, weights=[last - first for first, last in flanks])
    sides = SIDE_TESTS * max(trend.chance(excess, *move) for excess in excesses)
    if sides > alpha:
        return None
    p_value = max(sides, _searched(trend, pooled, move, alpha))
    start, stop = flanks[0][0], flanks[1][1]
    p_value = max(p_value, chance_if_smooth(trend, start, *move, stop))
    slack = _slack(trend, move, start, stop)
    before, after = max(start, move[0] - slack), min(stop, move[1] + slack)
    return Shape("transition", before, after, (move,), _score(trend, pooled), p_value)


def _transitions(trend: Trend, taken: Sequence[Shape], alpha: float) -> list[Shape]:
    def steepness(move: Move) -> float:
        """Greatest for the core of an S, and for each stair rather than the staircase."""
        return abs(_change(trend, move)) / np.sqrt(np.ptp(trend.axis[list(move)]))

    tried, found = _moves(taken), []
    moves = itertools.combinations(trend.knots[1:-1].tolist(), 2)
    for move in sorted(moves, key=steepness, reverse=True):
        if (
            not _overlaps(move, tried)
            and (flanks := _flanks(trend, move))
            and _stands_out(trend, move)
        ):
            tried.append(move)
            if shape := _transition(trend, move, flanks, alpha):
                found.append(shape)
    return found


def _best_leg(trend: Trend, top: int, feet: Sequence[int], sign: int) -> tuple[Move, np.ndarray]:
    """Of the ways between a turning point and each of `feet`, the clearest, and its contrast."""
    legs = {(min(top, foot), max(top, foot)): sign * trend.rise(foot, top) for foot in feet}
    return min(legs.items(), key=lambda leg: trend.chance(leg[1], *leg[0]))


def _near(trend: Trend, at: int, move: Move, tolerance: float) -> Move:
    """The points of `move` just beyond those around `at` that are within `tolerance` of it."""
    far = np.flatnonzero(np.abs(trend.line - trend.line[at]) > tolerance)
    return int(far[far < at].max(initial=move[0])), int(far[far > at].min(initial=move[1]))


def _turn(trend: Trend, top: int, feet: Sequence[list[int]], sign: int, alpha: float) -> Shape:
    legs = [_best_leg(trend, top, side, sign) for side in feet]
    moves = tuple(move for move, _ in legs)
    p_value = max(_searched(trend, contrast, move, alpha) for move, contrast in legs)
    error = max(trend.errors(contrast)[trend.likeliest] for _, contrast in legs)
    return Shape(
        "peak" if sign > 0 else "trough",
        *_near(trend, top, (moves[0][0], moves[1][1]), 2 * error),
        moves,
        min(_score(trend, contrast) for _, contrast in legs),
        p_value,
    )


def _with_tail(trend: Trend, spike: Shape) -> range:
    """The points that a spike holds up or down, until the line is level with its foot or turns."""
    excess = np.sign(_change(trend, spike.moves[0])) * (trend.line - trend.line[spike.before])
    end = spike.after
    while end < len(excess) - 1 and excess[end] > max(0, excess[end + 1]):
        end += 1
    return range(spike.before + 1, end)


def _turns(trend: Trend, spiked: Sequence[Shape], alpha: float) -> Iterator[Shape]:
    """Peaks and troughs. Each is the extreme between the nearest knots that go beyond it."""
    held = [_with_tail(trend, spike) for spike in spiked]
    knots = [k for k in trend.knots.tolist() if not any(k in points for points in held)]
    for sign, (index, top) in itertools.product((1, -1), enumerate(knots)):
        depths = sign * (trend.line[top] - trend.line)
        # Of two knots at one height, the earlier stands for both.
        left, right = np.array(knots[:index][::-1], int), np.array(knots[index + 1 :], int)
        left = left[np.minimum.accumulate(depths[left]) > 0]
        right = right[np.minimum.accumulate(depths[right]) >= 0]
        feet = [side[depths[side] >= trend.least].tolist() for side in (left, right)]
        if all(feet) and (shape := _turn(trend, top, feet, sign, alpha)).p_value <= alpha:
            yield shape


def _onset(trend: Trend, move: Move, alpha: float) -> Shape | None:
    (first, last), change = move, _change(trend, move)
    reach = max(_MIN_REST, (last - first) // 4)
    if first < reach or abs(change) < trend.least:
        return None
    rest = int(trend.knots[trend.knots <= first - reach].max()), first
    stirring = np.ptp(trend.line[rest[0] : first + 1]) / np.ptp(trend.axis[list(rest)])
    later = (trend.line[last] - trend.line[last : 2 * last - first + 2]) / change
    if stirring > abs(_speed(trend, move)) / 4 or later.max() > 0.5:
        return None
    length = np.ptp(trend.axis[list(move)])
    excess = np.sign(change) * (trend.rise(*move) - length * trend.slope(*rest))
    if (p_value := _searched(trend, excess, move, alpha)) > alpha:
        return None
    p_value = max(p_value, chance_if_smooth(trend, rest[0], *move, last))
    # The line is flat before the knot, so only the move can say how far off the knot may be.
    error = trend.errors(excess)[trend.likeliest]
    _, after = _near(trend, first, move, 2 * error)
    before = max(rest[0], 2 * first - after)
    return Shape("onset", before, after, (move,), _score(trend, excess), p_value)


def _onsets(trend: Trend, taken: Sequence[Move], alpha: float) -> list[Shape]:
    """Moves out of a rest that are no part of the `taken` landmarks. The clearest goes first."""
    moves = itertools.combinations(trend.knots[1:].tolist(), 2)
    found: list[Shape] = []
    for move in sorted(moves, key=lambda m: -abs(_change(trend, m)) / np.sqrt(m[1] - m[0])):
        beside = move[0] - 1, move[1] + 2 * (move[1] - move[0])
        shape = None if _overlaps(beside, [*taken, *_moves(found)]) else _onset(trend, move, alpha)
        if shape and shape.p_value <= alpha:
            found.append(shape)
    return found
