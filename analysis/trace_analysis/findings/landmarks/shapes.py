"""The shapes in a trend that count as landmarks, and the test of each.

Positions are indices of points. A move is a stretch between two knots, and its flanks are the
stretches on either side of it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.findings.landmarks.rivals import (
    SIDE_TESTS,
    chance_by_heavy_tails,
    chance_if_smooth,
)
from trace_analysis.findings.landmarks.trend import Trend, places_tried

Kind = Literal["transition", "peak", "trough", "onset", "spike", "setback"]
Move = tuple[int, int]

_FLANK, _SPIKE_RISE, _SPIKE_SPAN, _MIN_REST = 2, 2, 8, 4  # in checkpoints
_INDISTINCT = 10.0  # a shift that costs less than this in chi-squared cannot be ruled out


class Shape(NamedTuple):
    kind: Kind
    before: int
    after: int
    moves: tuple[Move, ...]  # one, or the way to a turning point and the way back
    sizes: tuple[float, ...]  # of each move, in the units of the values
    score: float
    p_value: float


def shapes_of(trend: Trend, alpha: float) -> list[Shape]:
    """Those with a p-value of at most `alpha`."""
    # What has a transition's shape and fails its test is not tried again as an onset.
    steps = _transitions(trend, alpha)
    stepped = [shape for shape in steps if shape.p_value <= alpha]
    turned = list(_turns(trend, alpha))
    # The way back from a turn may be long, and hold a rest and an onset of its own.
    begun = _onsets(trend, _moves(steps) + [turn.moves[0] for turn in turned], alpha)
    # Where a series lies flat for long and then moves off, the start of the move is the landmark.
    flat = [t for t in turned if t.after - t.before > (t.moves[1][1] - t.moves[0][0]) / 2]
    sharp = [turn for turn in turned if turn not in flat]
    flat = [turn for turn in flat if not overlaps(turn.moves[1], _moves([*stepped, *begun]))]
    return [*stepped, *begun, *sharp, *flat]


def _change(trend: Trend, move: Move) -> float:
    return float(trend.line[move[1]] - trend.line[move[0]])


def _sizes(trend: Trend, *moves: Move) -> tuple[float, ...]:
    return tuple(trend.unit * _change(trend, move) for move in moves)


def _speed(trend: Trend, move: Move) -> float:
    return _change(trend, move) / float(trend.axis[move[1]] - trend.axis[move[0]])


def _flanks(trend: Trend, move: Move) -> tuple[Move, Move]:
    """To the nearest knots that are far enough away, or to the ends of the series."""
    (first, last), knots = move, trend.knots
    reach = max(_FLANK, (last - first) // 2)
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
    if trend.is_stated:  # the error of a mean over examples has no freaks
        return normal
    return normal + chance_by_heavy_tails(trend, contrast, move[0], end or move[1])


def _score(trend: Trend, contrast: np.ndarray) -> float:
    return float(trend.posterior @ trend.scores(contrast))


def overlaps(move: Move, others: Sequence[Move]) -> bool:
    return any(move[0] < last and first < move[1] for first, last in others)


def _moves(shapes: Sequence[Shape]) -> list[Move]:
    return [move for shape in shapes for move in shape.moves]


def _stands_out(trend: Trend, move: Move) -> bool:
    """Whether it is twice as fast as what surrounds it, and neither undoes a move nor is undone."""
    (first, last), line, end = move, trend.line, len(trend.line) - 1
    change, reach = _change(trend, move), max(_FLANK, last - first)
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


def _transition(trend: Trend, move: Move, alpha: float) -> Shape | None:
    flanks = _flanks(trend, move)
    sign, length = np.sign(_change(trend, move)), np.ptp(trend.axis[list(move)])
    excesses = [sign * (trend.rise(*move) - length * trend.slope(*flank)) for flank in flanks]
    pooled = np.average(excesses, axis=0, weights=[last - first for first, last in flanks])
    sides = SIDE_TESTS * max(trend.chance(excess, *move) for excess in excesses)
    if sides > alpha:
        return None
    p_value = max(sides, _searched(trend, pooled, move, alpha))
    start, stop = flanks[0][0], flanks[1][1]
    # On a logarithmic grid the points of a flank span few steps, too few to show a curve's start.
    earlier = np.searchsorted(trend.steps, 2 * trend.steps[move[0]] - trend.steps[move[1]])
    if p_value <= alpha:
        p_value = max(p_value, chance_if_smooth(trend, min(start, int(earlier)), *move, stop))
    slack = _slack(trend, move, start, stop)
    before, after = max(start, move[0] - slack), min(stop, move[1] + slack)
    return Shape(
        "transition", before, after, (move,), _sizes(trend, move), _score(trend, pooled), p_value
    )


def _transitions(trend: Trend, alpha: float) -> list[Shape]:
    def steepness(move: Move) -> float:
        """Greatest for the core of an S, and for each stair rather than the staircase."""
        return abs(_change(trend, move)) / np.sqrt(np.ptp(trend.axis[list(move)]))

    found: list[Shape] = []
    settled: list[Move] = []
    moves = itertools.combinations(trend.knots[1:-1].tolist(), 2)
    for move in sorted(moves, key=steepness, reverse=True):
        if not overlaps(move, settled) and _stands_out(trend, move):
            found += filter(None, [shape := _transition(trend, move, alpha)])
            # A wide move may fail only because a freak lies at its end, so others get their turn.
            if move[1] - move[0] <= _SPIKE_RISE or (shape and shape.p_value <= alpha):
                settled.append(move)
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
    """A brief one is a spike, too small to have been taken out as a jolt."""
    (up, rise), (down, fall) = (_best_leg(trend, top, side, sign) for side in feet)
    (foot, _), (_, end), sizes = up, down, _sizes(trend, up, down)
    score = min(_score(trend, rise), _score(trend, fall))
    is_brief = top - foot <= _SPIKE_RISE and end - foot <= min(_SPIKE_SPAN, len(trend.axis) // 3)
    if is_brief and foot and 0.5 <= -sizes[0] / sizes[1] <= 2:
        back = SIDE_TESTS * trend.chance(fall, *down)
        p_value = max(_searched(trend, rise, up, alpha, end), back)
        return Shape("spike", foot, end, (up, down), sizes, score, p_value)
    p_value = max(_searched(trend, rise, up, alpha), _searched(trend, fall, down, alpha))
    error = max(trend.errors(contrast)[trend.likeliest] for contrast in (rise, fall))
    near = _near(trend, top, (foot, end), 2 * error)
    return Shape("peak" if sign > 0 else "trough", *near, (up, down), sizes, score, p_value)


def _turns(trend: Trend, alpha: float) -> Iterator[Shape]:
    """Peaks and troughs. Each is the extreme between the nearest knots that go beyond it."""
    knots = trend.knots.tolist()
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
    return Shape(
        "onset", before, after, (move,), _sizes(trend, move), _score(trend, excess), p_value
    )


def _onsets(trend: Trend, taken: Sequence[Move], alpha: float) -> list[Shape]:
    """Moves out of a rest that are no part of the `taken` landmarks. The clearest goes first."""
    moves = itertools.combinations(trend.knots[1:].tolist(), 2)
    found: list[Shape] = []
    for move in sorted(moves, key=lambda m: -abs(_change(trend, m)) / np.sqrt(m[1] - m[0])):
        beside = move[0] - 1, move[1] + 2 * (move[1] - move[0])
        shape = None if overlaps(beside, [*taken, *_moves(found)]) else _onset(trend, move, alpha)
        if shape and shape.p_value <= alpha:
            found.append(shape)
    return found
