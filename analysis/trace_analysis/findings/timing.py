"""When a series changed: the step at which half of the change was done, with an interval.

The change is from the level at the start to the level at the end. Each point is tested for lying
before or after the middle of those two, so nothing is assumed of the curve between points.

Shapes: K points, N examples or groups of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from trace_analysis.findings.landmarks.search import FALSE_ALARMS, checked_series, landmarks
from trace_analysis.findings.swings import CLEARLY, jitter, resolution, unevenness
from trace_jax.errors import require

Span = tuple[int, int]

ROUNDING = 1e-4  # of a value. It can move every example the same way
_DENSE = 32  # points, from which those without errors are pooled
_LEAST_POOLS = 8  # that show the noise of a pool
_LAST_SHARE = 0.01  # of the points. So many always give the last level, lest one hard batch set it
_AGREES = 3  # standard errors
_FINE_NOISE = 0.1  # of the change. Points are pooled no further once their noise is this small
_MUCH, _BRIEF = 0.4, 0.2  # an abrupt move makes this share of the change in this share of the run
_WAITS = 4  # a longer move is abrupt only up to so many times the wait before it
_RESTING = 0.15  # of the change
_WORTH_REFINING = 0.25  # of the change, between two neighbouring points
_DECADES = 100  # no accuracy or loss is above this, while a perplexity starts far above it


class Sample(NamedTuple):
    """A series of finite values, with what is known of their error over the examples."""

    steps: np.ndarray  # [K]
    values: np.ndarray  # [K]
    errors: np.ndarray  # [K], 0 where unknown. They are taken to be independent
    # [K, N], in place of `errors`. The error of any sum of values is the norm of that of their rows
    pulls: np.ndarray | None = None

    def errors_of(self, own: float, first: float, last: float) -> np.ndarray:
        """[K]: of each value times `own`, plus these multiples of the first and the last value."""
        if self.pulls is not None:
            ends = first * self.pulls[0] + last * self.pulls[-1]
            return np.linalg.norm(own * self.pulls + ends, axis=1)
        ends = np.hypot(first * self.errors[0], last * self.errors[-1])
        return np.hypot(own * self.errors, ends)

    @property
    def gap_errors(self) -> np.ndarray:
        """[K - 1], of the changes between neighbours."""
        if self.pulls is not None:
            return np.linalg.norm(np.diff(self.pulls, axis=0), axis=1)
        return np.hypot(self.errors[1:], self.errors[:-1])

    @property
    def jitter(self) -> float:
        return jitter(self.values, float(np.sqrt(np.mean(self.gap_errors**2) / 2)))

    def where(self, kept: np.ndarray) -> "Sample":
        pulls = None if self.pulls is None else self.pulls[kept]
        return Sample(self.steps[kept], self.values[kept], self.errors[kept], pulls)

    def on_logarithm(self) -> "Sample":
        pulls = None if self.pulls is None else self.pulls / self.values[:, None]
        return Sample(self.steps, np.log(self.values), self.errors / self.values, pulls)


def pulls_of(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[K, N], for the mean of the `scores` [K, N] of examples with `weights` [N]."""
    shares, count = weights / weights.sum(), len(weights)
    return (scores - (scores @ shares)[:, None]) * shares * np.sqrt(count / max(1, count - 1))


class _Course(NamedTuple):
    """Points or pools of them, on the nearest curve that goes from 0 to 1 and never turns back."""

    starts: np.ndarray  # [K], each pool's first step
    stops: np.ndarray  # [K], and its last
    done: np.ndarray  # [K], the share of the change
    past_half: np.ndarray  # [K], the confidence that half was done by then
    gap_errors: np.ndarray  # [K - 1], as shares

    @property
    def steps(self) -> np.ndarray:
        return (self.starts + self.stops.astype(float)) / 2

    def between(self, is_before: np.ndarray, is_after: np.ndarray) -> Span:
        return self.starts[is_before][-1].item(), self.stops[is_after][0].item()

    def done_at(self, steps: Any) -> np.ndarray:
        return np.interp(steps, self.steps, self.done)


@dataclasses.dataclass(frozen=True)
class Timing:
    """What `timing` finds. The steps are None unless the series changed."""

    changed: bool
    first: float
    last: float
    error: float  # of the change, on the scale that was tested
    p_value: float
    logarithmic: bool = False
    pooled: bool = False  # a level may be the median of several points
    half: float | None = None
    low: int | None = None
    high: int | None = None
    tenth: int | None = None
    nine_tenths: int | None = None
    abrupt: bool | None = None
    refine: Span | None = None
    _course: _Course | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def change(self) -> float:
        """The last level less the first."""
        return self.last - self.first

    @property
    def span(self) -> Span | None:
        """From when a tenth of the change was done to when nine tenths were."""
        if self.tenth is None or self.nine_tenths is None:
            return None
        return self.tenth, self.nine_tenths

    def confidence_before(self, other: "Timing") -> float:
        """Give the confidence that this series was half done before another was.

        Two changes between the same two checkpoints have no known order, so the confidences of the
        two orders need not sum to 1. The two series' errors are taken to be independent.

        Args:
            other: The timing of the other series, whose steps may be different ones.

        Returns:
            A number from 0 to 1. It is 0 unless both changed.

        Examples:
            >>> from trace_analysis import timing
            >>> steps, errors = [0, 10, 20, 30, 40], [0.02] * 5
            >>> early = timing(steps, [0.1, 0.8, 0.9, 0.9, 0.9], errors)
            >>> late = timing(steps, [0.1, 0.1, 0.1, 0.8, 0.9], errors)
            >>> round(early.confidence_before(late), 2), round(late.confidence_before(early), 2)
            (1.0, 0.0)
        """
        ours, theirs = self._course, other._course
        if ours is None or theirs is None:
            return 0.0
        next_of_theirs = np.searchsorted(theirs.starts, ours.stops[1:])
        still_to_come = 1 - np.append(theirs.past_half, 1)[next_of_theirs]
        return float(np.diff(ours.past_half) @ still_to_come)


def timing(
    steps: Sequence[int] | np.ndarray,
    values: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray | None = None,
    *,
    scores: Sequence[Sequence[float]] | np.ndarray | None = None,
    logarithmic: bool | None = None,
) -> Timing:
    """Find whether a series changed from its start to its end, and when half of that was done.

    The change must exceed both its error and the series' own jitter between points. Give `scores`
    or `errors` where you have them, and at least 4 points where you do not.

    Args:
        steps: Strictly rising steps, evenly spaced or not.
        values: One for each step. Those that are not finite are left out.
        errors: The standard error of each value, or NaN where it is unknown.
        scores: In place of `errors`, a row for each step with the score of each example, whose
            mean is the value. The examples must be the same in every row. Errors are then paired,
            and often far smaller.
        logarithmic: Whether half is half of the change in the logarithm. By default it is so for
            positive values that pass 100 and span a factor of 100, as a perplexity's do.

    Returns:
        A record. `changed` is the verdict of a test at 5%, with its `p_value`, on the `change` from
        the level `first` to the level `last`. If it changed, `half` is the step at which half was
        done, and `low` and `high` are the measured steps that bound its 95% interval. It went from
        a tenth to nine tenths between the steps `tenth` and `nine_tenths`. `abrupt` is True, False
        for gradual, or None if the points are too few to tell. `refine` is the two steps between
        which more checkpoints would tell most, or None if no gap holds much of the change.

    Raises:
        TraceError: If the steps do not rise, the shapes do not agree, or no value is finite.

    Examples:
        >>> from trace_analysis import timing
        >>> steps = [0, 100, 200, 300, 400, 500]
        >>> found = timing(steps, [0.25, 0.26, 0.24, 0.87, 0.9, 0.9], errors=[0.02] * 6)
        >>> found.changed, round(found.half), found.low, found.high
        (True, 252, 200, 300)
    """
    sample = _checked(steps, values, errors, scores)
    require(
        not logarithmic or sample.values.min() > 0,
        "A logarithmic scale needs positive values. Leave out `logarithmic`.",
    )
    found = timing_of(sample, logarithmic)
    if not found.changed:
        return found
    stated = sample.errors if sample.errors.any() else None
    marks = landmarks(sample.steps, sample.values, stated, logarithmic=logarithmic)
    moves = [(mark.legs[0].start, mark.legs[0].stop) for mark in marks if len(mark.legs) == 1]
    return with_abruptness(found, moves)


def _checked(steps: Any, values: Any, errors: Any, scores: Any) -> Sample:
    grid, y = checked_series(steps, values)
    kept = np.isfinite(y)
    require(bool(kept.any()), "No value is finite, so there is nothing to time.")
    if scores is None:
        stated = np.full(y.shape, np.nan) if errors is None else np.asarray(errors, float)
        require(
            stated.shape == y.shape and not (stated < 0).any(),
            f"Give an error of 0 or more for each of the {len(y)} values, or leave `errors` out.",
        )
        return Sample(grid[kept], y[kept], filled(stated[kept]))
    each = np.asarray(scores, float)
    require(errors is None, "Give `errors` or `scores`, not both.")
    require(
        each.ndim == 2 and len(each) == len(y) and each.shape[1] > 1,
        f"Give `scores` a row for each of the {len(y)} steps, and a column for each example; got "
        f"the shape {each.shape}.",
    )
    require(
        np.allclose(each[kept].mean(1), y[kept], rtol=1e-3, atol=1e-3 * np.ptp(y[kept])),
        "Each value must be the mean of its row of `scores`, and those must be finite.",
    )
    return paired(grid[kept], y[kept], pulls_of(each[kept], np.ones(each.shape[1])))


def filled(errors: np.ndarray) -> np.ndarray:
    """An error that is not stated is taken to be like those that are, or 0 if none is."""
    known = np.isfinite(errors)
    return np.where(known, errors, np.median(errors[known]) if known.any() else 0.0)


def paired(steps: np.ndarray, values: np.ndarray, pulls: np.ndarray) -> Sample:
    """Its `errors` leave out what all the steps share, which no change has."""
    own = np.linalg.norm(pulls - pulls.mean(0), axis=1)
    return Sample(steps, values, own * np.sqrt(len(own) / max(1, len(own) - 1)), pulls)


class _Level(NamedTuple):
    value: float
    jitter: float


def _pools(values: np.ndarray, width: int) -> np.ndarray:
    """The medians of `width` points at a time. The few that are left over are left out."""
    return np.median(values[: len(values) // width * width].reshape(-1, width), axis=1)


def _jitters(sample: Sample) -> dict[int, float]:
    """By the number of points in a pool, the noise of its median.

    Noise with a memory shrinks slowly as points are pooled, so it is measured at each width.
    """
    count, single, least = len(sample.values), sample.jitter, resolution(sample.values) / 2
    if sample.errors.any():
        return {1: single}
    most = int(np.log2(count / _LEAST_POOLS)) if count >= _DENSE else 0
    # A few pools give a very cautious figure, but noise cannot be wider than the series itself.
    spread = float(np.ptp(np.quantile(sample.values, [0.25, 0.75])))
    return {
        width: max(
            least, single / np.sqrt(width), min(spread, jitter(_pools(sample.values, width)))
        )
        for width in (2**power for power in range(most + 1))
    }


def _with_wander(jitters: dict[int, float], width: int) -> float:
    """Slow noise shows only in wide pools, but is in narrow ones too."""
    return max(size for wider, size in jitters.items() if wider >= width)


def _level(values: np.ndarray, jitters: dict[int, float], least: float) -> _Level:
    """At the start: that of the widest pool which agrees with all narrower ones (Lepski's rule)."""
    levels: dict[int, float] = {}
    for width in (width for width in jitters if width >= min(least, max(jitters))):
        level = float(np.median(values[:width]))
        if any(abs(level - other) > _AGREES * jitters[w] for w, other in levels.items()):
            break
        levels[width] = level
    return _Level(levels[max(levels)], _with_wander(jitters, max(levels)))


def timing_of(
    sample: Sample, logarithmic: bool | None = None, changed: bool | None = None
) -> Timing:
    """Without abruptness. `changed` is the verdict of a better test, if the caller has one."""
    least, most = sample.values.min(), sample.values.max()
    if logarithmic is None:
        logarithmic = most > _DECADES * max(1, least)
    if logarithmic := bool(logarithmic and least > 0):
        sample = sample.on_logarithm()
    values, has_errors = sample.values, bool(sample.errors.any())
    jitters = _jitters(sample) if len(values) > 1 else {1: 0.0}
    first = _level(values, jitters, 1)
    last = _level(values[::-1], jitters, _LAST_SHARE * len(values))
    change = last.value - first.value
    error = float(sample.errors_of(0, -1, 1)[0] + np.hypot(first.jitter, last.jitter))
    unit = 1.0 if logarithmic else max(abs(first.value), abs(last.value))
    p_value = 1.0
    if abs(change) > ROUNDING * unit and (has_errors or len(values) >= 4):
        p_value = float(2 * scipy.special.ndtr(-abs(change) / error)) if error else 0.0
    ends = [float(np.exp(end.value)) if logarithmic else end.value for end in (first, last)]
    changed = p_value <= FALSE_ALARMS if changed is None else changed
    found = Timing(changed, ends[0], ends[1], error, p_value, logarithmic, len(jitters) > 1)
    return _located(found, _course(sample, jitters, first, last)) if changed else found


def _with_overshoots(done: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A series that first goes the wrong way, or later too far, is the surer of its side there."""
    under = np.minimum.accumulate(np.where(done <= 0, shares, 0)[::-1])[::-1]
    over = np.maximum.accumulate(np.where(done >= 1, shares - 1, 0))
    return done + under + over


def _course(sample: Sample, jitters: dict[int, float], first: _Level, last: _Level) -> _Course:
    change = last.value - first.value
    jitters = {width: _with_wander(jitters, width) for width in jitters}
    width = next((w for w in jitters if jitters[w] <= _FINE_NOISE * abs(change)), max(jitters))
    values, starts, stops = sample.values, sample.steps, sample.steps
    errors, gap_errors = sample.errors_of(1, -0.5, -0.5), sample.gap_errors
    if width > 1:
        # The two levels stand at the very ends, since a pool there may hide a steep start.
        values = np.concatenate([[first.value], _pools(values[1:-1], width), [last.value]])
        stops = np.append(sample.steps[: (len(values) - 1) * width : width], sample.steps[-1])
        starts = np.concatenate([sample.steps[:1], sample.steps[1::width][: len(values) - 2]])
        starts = np.append(starts, sample.steps[-1])
        errors, gap_errors = np.zeros(len(values)), np.zeros(len(values) - 1)
    shares = (values - first.value) / change
    done = scipy.optimize.isotonic_regression(shares.clip(0, 1)).x
    done[[0, -1]] = 0, 1
    noise = jitters[width] if errors.any() else max(jitters[width], unevenness(values))
    errors = errors + np.linalg.norm([noise, first.jitter / 2, last.jitter / 2])
    from_half = (_with_overshoots(done, shares) - 0.5) * abs(change)
    past_half = scipy.special.ndtr(from_half / errors.clip(ROUNDING * abs(change)))
    past_half[[0, -1]] = 0, 1
    # Where errors differ, a point is no surer of its side than those further from the middle.
    from_start = np.maximum.accumulate(past_half)
    from_end = np.minimum.accumulate(past_half[::-1])[::-1]
    gap_errors = (gap_errors + np.sqrt(2) * noise) / abs(change)
    return _Course(starts, stops, done, np.where(done < 0.5, from_start, from_end), gap_errors)


def _located(found: Timing, course: _Course) -> Timing:
    done, steps, tail = course.done, course.steps, FALSE_ALARMS / 2
    low, high = course.between(course.past_half <= tail, course.past_half >= 1 - tail)
    tenth, nine_tenths = course.between(done <= 0.1, done >= 0.9)
    # A series may rest at exactly a half, and then the middle of the rest is taken.
    gaps = (slice(at - 1, at + 1) for at in (np.argmax(done >= 0.5), np.argmax(done > 0.5)))
    half = float(np.mean([np.interp(0.5, done[gap], steps[gap]) for gap in gaps]))
    gains = np.diff(done)
    widest = int(gains.argmax())
    refine = course.stops[widest].item(), course.starts[widest + 1].item()
    is_pooled = (course.starts < course.stops).any()
    is_coarse = gains[widest] >= _WORTH_REFINING and refine[1] - refine[0] > 1 and not is_pooled
    return dataclasses.replace(
        found,
        half=half,
        low=low,
        high=high,
        tenth=tenth,
        nine_tenths=nine_tenths,
        refine=refine if is_coarse else None,
        _course=course,
    )


def share_within(found: Timing, span: Span) -> float:
    """Of the change, between two steps."""
    if (course := found._course) is None:
        return 0.0
    # A pool that the span only touches may hold a part of its move.
    before, after = course.done[course.stops <= span[0]], course.done[course.starts >= span[1]]
    return float(after.min(initial=1) - before.max(initial=0))


def with_abruptness(found: Timing, moves: Sequence[Span]) -> Timing:
    """`moves` are the spans of the series' lasting landmarks."""
    if (course := found._course) is None or found.half is None:
        return found
    steps, gains = course.steps, np.diff(course.done)
    brief = _BRIEF * (steps[-1] - steps[0])
    soon = course.done_at(steps + brief) - course.done
    is_fast = soon.max() >= _MUCH
    # A long move after a short wait is the run's first descent, which a warm-up held back.
    sudden = [(a, b) for a, b in moves if b - a <= max(brief, _WAITS * (a - steps[0]))]
    if is_fast and any(share_within(found, move) >= _MUCH for move in sudden):
        return dataclasses.replace(found, abrupt=True)
    may_hide_a_jump = (gains + CLEARLY * course.gap_errors).max() >= 0.5
    # A decay has made a quarter of its change by half its half-way time. A fast curve that has not
    # may have a landmark that was missed.
    may_be_an_s = is_fast and course.done_at((steps[0] + found.half) / 2) < _RESTING
    return dataclasses.replace(found, abrupt=None if may_hide_a_jump or may_be_an_s else False)
