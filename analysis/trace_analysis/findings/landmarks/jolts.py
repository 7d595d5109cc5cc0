"""Jolts: moves that the points just before them did not foretell, and what became of each.

A jolt is judged against the noise before it, because what follows a blow-up is rough itself. If it
is undone it is a spike, and if it lasts, a transition. In the last gap it is too late to tell, and
it is an onset.

Shapes: N points.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter, uniform_filter1d

from trace_analysis.findings.landmarks.noise import FLOOR, MIN_POINTS
from trace_analysis.findings.landmarks.rivals import chance_at_worst, largest_freak, tails_of
from trace_analysis.findings.landmarks.shapes import Shape
from trace_analysis.findings.landmarks.trend import least_move

_FORECASTS = (1, 3, 7, 15)  # points whose median foretells the next: 1 suits a random walk
_WINDOWS = np.array([24, 50, 100, 200])  # the points that give the size of the noise
_MEDIAN_SIZE = 0.6745  # of normal noise
_DOUBT = 0.8  # the variance of the logarithm of that size, times those points
_CANDIDATE, _SWEEP, _ORDINARY = 5.0, 4.0, 2.0  # in deviations
_SUDDENNESS = 4  # how many times as fast as the move before it a jolt is
_LONGEST_RISE, _PAUSE, _BRIEF, _LAG = 5, 3, 8, 16  # in checkpoints
_FURTHER, _LEFT = 0.25, 0.15  # shares of a jolt's height: that extend it, and that it may leave
_NEARBY, _ENOUGH_FALLS = 3000, 100  # points on either side that show the tails
_SECOND_TRY = 3  # a freak that fails here may still pass in the trend, so it must pass by more
_LASTING = 4.0  # in deviations of the moves that follow


class _Scores(NamedTuple):
    """How surprising each point is. All are [N]."""

    scores: np.ndarray  # in deviations of the noise before it
    sizes: np.ndarray  # those deviations
    doubts: np.ndarray  # the variances of their logarithms
    is_noise: np.ndarray


def jolts(steps: np.ndarray, values: np.ndarray, alpha: float) -> tuple[list[Shape], np.ndarray]:
    """Those with a p-value of at most `alpha`; and the values with a line under each spike."""
    if len(values) < MIN_POINTS:
        return [], values
    scores, sizes, doubts, is_noise = _scored(values)
    is_large = np.abs(scores) > np.maximum(_CANDIDATE, least_move(values) / sizes)
    both_ways = {1: values.copy(), -1: -values}  # in which every jolt is a rise
    found, free = [], 1
    for at in np.flatnonzero(is_large).tolist():
        way, foot = int(np.sign(scores[at])), at - 1
        rising = both_ways[way]
        if at <= free or not _is_sudden(steps, rising, at, sizes[at]):
            continue
        dip = rising[max(0, foot - _PAUSE) : foot].min() - rising[foot]
        if min(dip / sizes[at], -way * scores[foot]) > _SWEEP:  # the way back from a freak
            continue
        if (top := _top(rising, foot)) - foot > _LONGEST_RISE:  # which is for the trend to judge
            free = top
            continue
        if not _outruns_past(steps, rising, foot, top, sizes[at]):
            continue
        end = _end(steps, rising, foot, top, sizes[at])
        # The later points of a rise add what they gain beyond an ordinary move.
        later = np.diff(rising[at : top + 1]) / sizes[at]
        score = float(way * scores[at] + np.sum(later - _ORDINARY))
        near = np.r_[max(0, at - _NEARBY) : at, (end or top) + 1 : min(len(values), at + _NEARBY)]
        others = way * scores[near[is_noise[near]]]
        tries = len(values) if len(values) > _NEARBY else len(others) + 1
        if (p_value := tries * _chance(score, others, doubts[at], bool(end))) > alpha:
            continue
        is_noise[at : (end or top) + 1] = False
        free = end or top + 1  # a jump may overshoot, and fall back
        if not (end or _lasts(values, foot, top)):
            continue
        if end:
            top = at + int(rising[at:end].argmax())
            for copy in both_ways.values():
                copy[at:end] = np.interp(steps[at:end], steps[[foot, end]], copy[[foot, end]])
        elif at == len(values) - 1:  # which may yet turn out to be a spike
            both_ways[1][at] = values[foot]
        found.append(_shape(values, foot, top, end, score, p_value))
    return found, both_ways[1]


def _scored(values: np.ndarray) -> _Scores:
    surprises = min((_surprises(values, points) for points in _FORECASTS), key=_roughness)
    floor = FLOOR * np.ptp(values)
    # A stretch that is exactly constant tells nothing of the noise, nor does a sweeping move.
    is_noise = np.abs(surprises) > 1e-9 * floor
    rough = surprises / _past(np.abs(surprises), is_noise, median_filter).clip(floor) * _MEDIAN_SIZE
    is_noise &= ~_is_sweeping(rough)
    is_ordinary = is_noise & (np.abs(rough) < _CANDIDATE)
    sizes = np.sqrt(_past(surprises**2, is_ordinary, uniform_filter1d).clip(floor**2))
    return _Scores(surprises / sizes, sizes, _DOUBT / _windows(is_ordinary).clip(3), is_noise)


def _shape(
    values: np.ndarray, foot: int, top: int, end: int | None, score: float, p_value: float
) -> Shape:
    moves = ((foot, top), (top, end)) if end else ((foot, top),)
    sizes = tuple(float(values[last] - values[first]) for first, last in moves)
    if end:
        return Shape("spike", foot, end, moves, sizes, score, p_value)
    if top == len(values) - 1:
        return Shape("onset", foot, foot + 1, moves, sizes, score, p_value)
    return Shape("transition", foot, top, moves, sizes, score, p_value)


def _surprises(values: np.ndarray, points: int) -> np.ndarray:
    """[N]: each value less the median of the `points` before it, and less the drift around it."""
    recent = median_filter(values, points, origin=points // 2, mode="nearest")
    gaps = values[1:] - recent[:-1]
    reach = min(3 + 2 * points, len(gaps) - 1)
    around = np.lib.stride_tricks.sliding_window_view(np.pad(gaps, reach, "reflect"), 2 * reach + 1)
    return np.append(0, gaps - np.median(np.delete(around, reach, axis=1), axis=1))


def _roughness(surprises: np.ndarray) -> float:
    """A mean that a few jolts hardly move."""
    return float(np.mean(np.sqrt(np.abs(surprises))))


def _is_sweeping(scores: np.ndarray) -> np.ndarray:
    """[N]: in a run of large surprises that go one way, as freaks of noise do not."""
    ways = np.sign(scores) * (np.abs(scores) > _SWEEP)
    is_pair = ways[1:] * ways[:-1] > 0
    return np.append(is_pair, False) | np.append(False, is_pair)


def _windows(counts: np.ndarray) -> np.ndarray:
    """[N]: the longest of the windows that the earlier points where `counts` is true can fill."""
    earlier = np.cumsum(counts) - counts
    filled = _WINDOWS[np.searchsorted(_WINDOWS[1:], earlier, "right")]
    return np.minimum(filled, counts.sum())


def _past(sizes: np.ndarray, counts: np.ndarray, running: Callable[..., np.ndarray]) -> np.ndarray:
    """[N]: a `running` average of the `sizes` before each point, where `counts` is true.

    The first points share the first full window. Fewer than 3 give 0.
    """
    windows, earlier, past = _windows(counts), np.cumsum(counts) - counts, np.zeros_like(sizes)
    for window in np.unique(windows[windows >= 3]).tolist():
        averages = running(sizes[counts], window, origin=(window - 1) // 2)
        past[windows == window] = averages[np.maximum(earlier[windows == window], window) - 1]
    return past


def _is_sudden(steps: np.ndarray, values: np.ndarray, at: int, size: float) -> bool:
    """Whether the rise to `at` is more than a curve that speeds up, or a longer stride, gives."""
    foot, stride = at - 1, steps[at] - steps[at - 1]
    starts = np.arange(max(0, foot - _BRIEF), foot)
    speeds = (values[foot] - values[starts] - size) / (steps[foot] - steps[starts])
    expected = speeds.max() * max(stride, steps[foot] - steps[foot - 1])
    return bool(values[at] - values[foot] > max(_CANDIDATE / 2 * size, _SUDDENNESS * expected))


def _outruns_past(steps: np.ndarray, values: np.ndarray, foot: int, top: int, size: float) -> bool:
    """Whether the series is known to have been slower before a rise.

    On a logarithmic grid the earlier points span so few steps that a ramp looks like a rest.
    """
    starts, stops = np.arange(max(0, foot - _BRIEF), foot), np.arange(foot + 1, top + 1)
    at_most = (values[foot] - values[starts] + 2 * size) / (steps[foot] - steps[starts])
    at_least = (values[stops] - values[foot] - 2 * size) / (steps[stops] - steps[foot])
    return bool(at_least.max() > 2 * at_most.min())


def _top(values: np.ndarray, foot: int) -> int:
    """Where a rise stops going much further."""
    top = foot + 1
    while len(ahead := values[top + 1 : top + 1 + _PAUSE]):
        # After a fall, what rises again is another jolt.
        height = values[top] - values[foot]
        held = np.minimum.accumulate(ahead) > values[top] - height / 2
        further = np.flatnonzero(held & (ahead > values[top] + _FURTHER * height))
        if not len(further):
            break
        top += 1 + int(further[0])
    return top


def _end(steps: np.ndarray, values: np.ndarray, foot: int, top: int, size: float) -> int | None:
    """Where a rise is undone, if that is sooner than a random walk would undo it."""
    height, start = values[top] - values[foot], max(0, foot - _BRIEF)
    wander = min(size, _wander(values[max(0, foot - _WINDOWS[-1]) : foot + 1]))
    patience = int(max(_BRIEF, min((height / wander / 3) ** 2, len(values) / 4)))
    after = np.arange(top + 1, min(len(values), top + 1 + patience))
    # A series that was rising anyway need only come back to its course, but at least halfway.
    drift = np.median(np.diff(values[start : foot + 1]) / np.diff(steps[start : foot + 1]))
    drift *= drift * (steps[foot] - steps[foot - 1]) > size
    course = drift * (steps[after.clip(max=top + _BRIEF)] - steps[foot])
    left = values[after] - values[foot] - np.minimum(course, height / 2)
    back = np.flatnonzero(left <= max(_LEFT * height, min(2 * size, height / 3)))
    if len(back):  # its tail goes on until it is about as low as it gets
        tail = left[back[0] : 3 * back[0] + 1]
        return int(after[back[0] + np.argmax(tail <= max(0, tail.min()) + size)])
    is_cut_short = 0 < len(values) - 1 - top <= _PAUSE and left[-1] < height / 2
    return len(values) - 1 if is_cut_short else None


def _wander(past: np.ndarray) -> float:
    """The step of a random walk that would stray as far over many points, if `past` can show it."""
    if len(past) < 6 * _LAG:
        return np.inf
    return float(np.std(past[_LAG:] - past[:-_LAG]) / np.sqrt(_LAG)) or np.inf


def _lasts(values: np.ndarray, foot: int, top: int) -> bool:
    """Whether a rise also stands out from the moves beside it, as one in a rough patch does not."""
    sides = values[max(0, foot - 2 * _BRIEF) : foot + 1], values[top : top + 2 * _BRIEF]
    size = max(np.median(np.abs(np.diff(side))) for side in sides if len(side) > 1) / _MEDIAN_SIZE
    return bool(abs(values[top] - values[foot]) > _LASTING * size)


def _chance(score: float, others: np.ndarray, doubt: float, is_spike: bool) -> float:
    """That one point of noise has `score`, given the `others`, with rises positive.

    Noise goes both ways and spikes one, so for a spike the falls show how heavy the tails are, if
    there are enough. Noise may be skewed too, so a rise must also stand out from an exponential
    tail through the other rises.
    """
    others = others[np.abs(others) < largest_freak(len(others) + 1)]
    if len(others) < 3:
        others = np.array([-1.0, 1.0])
    falls = others[others < 0]
    tails = tails_of(falls if is_spike and len(falls) >= _ENOUGH_FALLS else others, doubt)
    high, highest = np.quantile(others, [0.9, 0.99])
    skewed = 0.1 ** (2 + (score - highest) / max(highest - high, 1e-9)) if score > highest else 1.0
    fitted = max(_SECOND_TRY * float(tails.freak(np.array([score]))[0]), skewed)
    # The rest of a burst can make the tails look heavier than any noise has them.
    return min(fitted, chance_at_worst(score, doubt))
