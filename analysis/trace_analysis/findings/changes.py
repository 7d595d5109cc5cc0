"""What a run's watched series did: their landmarks, and whether they only restate the loss.

A landmark must stand out from the noise of training, from that of the examples, and among all the
series that are searched, so that at most 5% of a report's discoveries are false.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import scipy.special

from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import (
    FALSE_ALARMS,
    MIN_POINTS,
    Better,
    Landmark,
    landmarks,
)
from trace_analysis.findings.records import Change, Point, Watched
from trace_analysis.findings.swings import CLEARLY, usual_swing
from trace_analysis.findings.timing import Sample, filled, paired
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.signals.display import is_performance
from trace_analysis.store.results import Key, Series

# Given a step, how much each of some disjoint groups of examples pulls the value there, if known.
Parts = Callable[[int], np.ndarray | None]
_LATE, _LATE_SHARE = 4, 0.02  # times any recent move, and of the range
_SMALL_LOSS = 0.01
_RESTATED, _RESTATED_IN_REST = 0.98, 0.9  # shares of a series' variance
_ONE_WAY = 0.9  # of its range
# Series with a label can number hundreds. They share this much of the allowance between them, so
# that they cannot drown the few without one.
_LABELLED_SHARE = 0.25
# Under heavy tails the smallest p-values are too small, and the rule at full level lets in 10%.
LEVEL = FALSE_ALARMS / 2


def watch(glossary: Glossary, folders: Mapping[str, str]) -> tuple[Watched, ...]:
    """`folders` are by skill, and empty for one that is in none."""
    searched = []
    for key, sample in samples_of(glossary):
        series, parts = trusted(glossary, key), functools.partial(glossary.run.parts, key)
        scale = glossary.is_logarithmic(key)
        found = changes(series, parts, sample.errors, glossary.better(key), scale)
        searched.append(Watched(glossary.watched[key], key, len(series.steps), found))
    families = {key: family_of(glossary, key, folders) for key in glossary.watched}
    return tuple(_described(glossary, one) for one in controlled(searched, families))


def samples_of(glossary: Glossary) -> Iterator[tuple[Key, Sample]]:
    """Each watched series in turn, with its errors paired where its signal gives parts."""
    for signal, own in itertools.groupby(glossary.watched, lambda key: key.signal):
        keys = dict.fromkeys(own)
        parts = {x.step: x.parts_of(signal, keys) for x in glossary.run.records(signal)}
        yield from ((key, _sample(trusted(glossary, key), key, parts)) for key in keys)


def _sample(series: Series, key: Key, parts: Mapping[int, Mapping[Key, np.ndarray]]) -> Sample:
    each = [parts.get(step, {}).get(key) for step in series.steps.tolist()] if parts else [None]
    known = [x for x in each if x is not None and np.isfinite(x).all()]
    if len(known) < len(each) or len({len(x) for x in known}) != 1 or len(known[0]) < 2:
        return Sample(series.steps, series.values, filled(series.errors))
    pulls, count = np.array(known, float), len(known[0])
    # A few groups give an uncertain error, which Student's t allows for.
    caution = scipy.special.stdtrit(count - 1, 1 - FALSE_ALARMS / 2) / CLEARLY
    pulls = (pulls - pulls.mean(1, keepdims=True)) * np.sqrt(count / (count - 1)) * caution
    return paired(series.steps, series.values, pulls)


def family_of(glossary: Glossary, key: Key, folders: Mapping[str, str]) -> Hashable | None:
    """Names the few series that share an error rate with a loss or a skill; None for any other."""
    metric = glossary.metric(key)
    if key.signal == LOG and is_performance(metric):
        return key.label, key.split, metric.role == "loss"
    if metric.by == "skill" and is_performance(metric):
        return ("in", folder) if (folder := folders.get(key.label)) else key.label
    return key if key == glossary.loss else None


def _point(series: Series, step: int) -> Point:
    return Point(step, float(series.values[np.searchsorted(series.steps, step)]))


def enclosing(steps: np.ndarray, before: int, after: int) -> tuple[int, int] | None:
    """The nearest of `steps` on either side of a span."""
    earlier, later = steps[steps <= before], steps[steps >= after]
    return (int(earlier[-1]), int(later[0])) if len(earlier) and len(later) else None


def error_of_change(series: Series, parts: Parts, start: int, stop: int) -> tuple[float, float]:
    """Over the examples, between two steps; with its degrees of freedom.

    Every step is measured on the same examples, so much of their error cancels in a change. Where
    the groups' parts do not say how much, the larger of the two values' errors stands in.
    """
    first, last = parts(start), parts(stop)
    if first is None or last is None or len(first) < 2:
        ends = np.searchsorted(series.steps, [start, stop])
        return float(np.nan_to_num(series.errors[ends]).max()), np.inf
    return float(np.sqrt(len(first) * np.var(last - first, ddof=1))), len(first) - 1


def chance_by_sampling(series: Series, parts: Parts, start: int, stop: int) -> float:
    """That the examples measured, and not the model, make the change between two steps."""
    (change,) = np.diff(series.values[np.searchsorted(series.steps, [start, stop])])
    error, dof = error_of_change(series, parts, start, stop)
    return float(2 * scipy.special.stdtr(dof, -abs(change) / error)) if error > 0 else 0.0


def _extreme(series: Series, found: Landmark) -> Point:
    """Of a turn. The fitted line may bend a point or two away from it."""
    start, stop = (
        max(found.before, found.legs[0].start + 1),
        min(found.after, found.legs[1].stop - 1),
    )
    near = series.where((series.steps >= start) & (series.steps <= stop))
    return _point(series, int(near.steps[np.argmax(np.sign(found.size) * near.values)]))


def _change(series: Series, parts: Parts, found: Landmark) -> Change:
    steps = [found.legs[0].start, *(leg.stop for leg in found.legs)]
    by_sampling = [chance_by_sampling(series, parts, leg.start, leg.stop) for leg in found.legs]
    course, size = [_point(series, step) for step in steps], found.size
    if len(found.legs) == 2:
        top = _extreme(series, found)
        course[1], size = top, size + top.value - course[1].value
    return Change(
        kind=found.kind,
        before=found.before,
        after=found.after,
        size=size,
        score=found.score,
        p_value=max(found.p_value, *by_sampling),
        course=tuple(course),
        flagged=any(point.step in series.notes for point in course),
    )


def _is_flank_of(turn: Change, spike: Change) -> bool:
    """The first point of a slow spike can pass for a peak of its own."""
    is_pair = turn.kind in ("peak", "trough") and spike.kind == "spike"
    is_within = spike.before <= turn.course[1].step <= spike.after
    return is_pair and is_within and spike.size / turn.size >= 0.5


def changes(
    series: Series,
    parts: Parts,
    errors: np.ndarray | None = None,
    better: Better | None = None,
    logarithmic: bool | None = None,
) -> tuple[Change, ...]:
    """The landmarks that stand out from the noise of training and from that of the examples.

    `errors` are those of the values, less what pairing cancels.
    """
    marks = landmarks(series.steps, series.values, errors, better=better, logarithmic=logarithmic)
    found = (_change(series, parts, mark) for mark in marks)
    passed = [change for change in found if change.p_value <= FALSE_ALARMS]
    return tuple(one for one in passed if not any(_is_flank_of(one, other) for other in passed))


def thresholds(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each series, the p-value to beat by Benjamini and Hochberg's rule, with `weights`.

    `p_values` has each series' smallest, and `weights` sum to 1. A series' further landmarks are
    held to the same threshold (Benjamini and Bogomolov 2014).
    """
    ranks = np.arange(1, len(p_values) + 1)
    passing = np.sort(p_values / weights) <= LEVEL * ranks
    return np.minimum(LEVEL * ranks[passing].max(initial=0) * weights, FALSE_ALARMS)


def _weights(watched: Sequence[Watched]) -> np.ndarray:
    labelled = np.array([bool(series.key.label) for series in watched])
    weights = np.where(
        labelled,
        _LABELLED_SHARE / max(1, labelled.sum()),
        (1 - _LABELLED_SHARE) / max(1, (~labelled).sum()),
    )
    return weights / weights.sum()


def _limits(watched: Sequence[Watched]) -> dict[Key, float]:
    smallest = [min((found.p_value for found in s.landmarks), default=1.0) for s in watched]
    limits = thresholds(np.array(smallest), _weights(watched)) if watched else ()
    return {series.key: limit for series, limit in zip(watched, limits, strict=True)}


def controlled(
    watched: Sequence[Watched], families: Mapping[Key, Hashable | None]
) -> list[Watched]:
    """With the landmarks that do not survive moved to `candidates`.

    A series with a family is judged within it, so measuring more cannot hide its landmarks.
    """
    tested = [series for series in watched if series.landmarks or series.points >= MIN_POINTS]
    members = collections.defaultdict(list)
    for series in (series for series in tested if families.get(series.key)):
        members[families[series.key]].append(series)
    limit = _limits(tested)
    for family in members.values():
        limit |= _limits(family)
    return [
        dataclasses.replace(
            series,
            landmarks=tuple(x for x in series.landmarks if x.p_value <= limit[series.key]),
            candidates=tuple(x for x in series.landmarks if x.p_value > limit[series.key]),
        )
        for series in watched
    ]


def late_move(series: Series, parts: Parts) -> tuple[Point, ...]:
    """The last two of finite values, if the last alone has moved. It may prove to be a spike."""
    if len(series.steps) < MIN_POINTS - 1:
        return ()
    recent = slice(-2 - int(np.clip(len(series.steps) // 3, 3, 20)), None)
    moves, gaps = np.abs(np.diff(series.values[recent])), np.diff(series.steps[recent])
    # Over a longer gap, a steady move goes further.
    usual = (moves * np.maximum(1, gaps[-1] / gaps))[:-1].max()
    least = max(_LATE * usual, 2 * _LATE * usual_swing(series.values))
    steps = series.steps[-2:].tolist()
    is_far = moves[-1] > max(least, _LATE_SHARE * np.ptp(series.values))
    if not is_far or chance_by_sampling(series, parts, *steps) > FALSE_ALARMS / 5:
        return ()
    return tuple(_point(series, step) for step in steps)


def _parabola(loss: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """The better fit, in the loss or in its logarithm, and its share of the values' variance."""
    if not np.ptp(values) or not np.ptp(loss):
        return 0 * values, 0.0
    fits = []
    for scaled in (loss, np.log(loss)) if loss.min() > 0 else (loss,):
        powers = np.vander((scaled - scaled.mean()) / scaled.std(), 3)
        fits.append(powers @ np.linalg.lstsq(powers, values - values.mean())[0])
    fitted = min(fits, key=lambda fit: np.var(values - fit))
    return fitted, float(1 - np.var(values - fitted) / np.var(values))


def share_of_loss(series: Series, loss: Series, found: Sequence[Change]) -> float | None:
    """How much of a series a parabola in the loss, or in its logarithm, accounts for.

    None unless it runs one way, and gives nearly all of the series and most of each landmark.
    Values are finite.
    """
    steps, ours, theirs = np.intersect1d(series.steps, loss.steps, return_indices=True)
    y, x = series.values[ours], loss.values[theirs]
    if len(steps) < 2 * MIN_POINTS:
        return None
    # The first few values can hold nearly all the variance of both, so the rest must agree too.
    (fitted, share), rest = _parabola(x, y), x <= np.quantile(x, 0.9)
    if share < _RESTATED or _parabola(x[rest], y[rest])[1] < _RESTATED_IN_REST:
        return None
    # A peak halfway down the loss is news, though a parabola fits it.
    by_loss = fitted[np.argsort(x)]
    if abs(by_loss[-1] - by_loss[0]) < _ONE_WAY * np.ptp(fitted):
        return None
    for change in found:
        start, stop = np.interp([point.step for point in change.course[:2]], steps, fitted)
        if (stop - start) / change.size < 0.5:
            return None
    return share


def hidden_nans(loss: Series) -> np.ndarray:
    """[K], where a logged loss ends in zeros that stand for NaN, as in Hugging Face's Trainer.

    A loss that is rounded to 0 was small just before.
    """
    is_zero = loss.values == 0
    latest = np.maximum.accumulate(np.where(is_zero, -1, np.arange(len(is_zero))))
    follows_large = (latest < 0) | ~(np.abs(loss.values[latest]) < _SMALL_LOSS)
    return is_zero & follows_large & (latest == latest[-1])


def undefined(glossary: Glossary, key: Key) -> np.ndarray:
    """[K], where a series has no value."""
    series = glossary.run.metrics[key]
    may_hide = (key.signal, key.split, glossary.metric(key).role) == (LOG, "train", "loss")
    return ~np.isfinite(series.values) | (hidden_nans(series) if may_hide else False)


def as_meant(glossary: Glossary, key: Key) -> Series:
    """A Trainer logs a loss that is NaN as 0, which would pass for the best."""
    series = glossary.run.metrics[key]
    is_hidden = undefined(glossary, key) & np.isfinite(series.values)
    return series._replace(values=np.where(is_hidden, np.nan, series.values))


def trusted(glossary: Glossary, key: Key) -> Series:
    """A series without its undefined values."""
    return glossary.run.metrics[key].where(~undefined(glossary, key))


def _described(glossary: Glossary, watched: Watched) -> Watched:
    key, loss, share = watched.key, glossary.loss, None
    series = trusted(glossary, key)
    # A log's series are not measures of the checkpoints, so none is an echo of their loss.
    if loss is not None and key != loss and (key.signal == LOG) == (loss.signal == LOG):
        share = share_of_loss(series, trusted(glossary, loss), watched.every)
    in_last_gap = (x.course for x in watched.landmarks if x.course[0].step == series.steps[-2])
    late = next(in_last_gap, ()) or late_move(series, functools.partial(glossary.run.parts, key))
    return dataclasses.replace(watched, late=late, restates_loss=share)
