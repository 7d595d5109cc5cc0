"""What went wrong: spikes, setbacks, divergence, NaN, overfitting, forgetting, weights gone back.

A landmark for the worse is a trouble if it is large enough to matter. So is a series that ends
clearly worse than its best, however slowly it got there.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
import scipy.ndimage

from trace_analysis.findings.causes import constant_steps, occasions_of, training_of
from trace_analysis.findings.changes import (
    chance_by_sampling,
    error_of_change,
    family_of,
    trusted,
    undefined,
)
from trace_analysis.findings.glossary import Glossary, is_head
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import (
    Change,
    Point,
    SkillFinding,
    Trouble,
    TroubleKind,
    Watched,
)
from trace_analysis.findings.swings import usual_swing
from trace_analysis.findings.timing import Sample, timing_of
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.store.results import Key, Series
from trace_analysis.store.schemas import earlier_read_by

# How much worse a series must get, as a share of where it was.
_LASTING, _LOSS_SPIKE, _SCORE_SPIKE, _GRADIENT_SPIKE = 0.02, 0.05, 0.25, 4.0
_STARK, _DIVERGED = 0.1, 0.25
# Near 0 any move is a large share. It must also pass this, or this share of the series' range.
_LEAST, _LEAST_SHARE = 0.05, 0.02
_SWINGS = 5  # usual swings, which a decline must exceed
_LEVEL, _SEARCH = FALSE_ALARMS / 25, 5  # of a decline from the best value; the price of choosing it
_NEAR, _NEAR_POINTS = 0.1, 200  # of the run, and at most. Spikes so near are one burst
_REMAINS = 0.25  # of a spike or a peak: with less left, it has passed
_WIDEST = 4  # a spike has at most this share of the points: one in so many
_SMOOTHED = 25  # a running median has this share of the points: one in so many
_WENT_BACK = 0.25  # of a part's distance from the start
_OVERFLOWS = 0.1  # of the steps. Mixed precision skips a few whose gradients overflow


@dataclasses.dataclass(frozen=True, eq=False)
class _Curve:
    """A watched series in which one way is worse."""

    glossary: Glossary
    watched: Watched

    @functools.cached_property
    def series(self) -> Series:
        return trusted(self.glossary, self.watched.key)

    @property
    def is_loss(self) -> bool:
        return self.glossary.metric(self.watched.key).role == "loss"

    @property
    def is_gradient(self) -> bool:
        return _is_gradient_norm(self.watched.key)

    @property
    def is_on_training_data(self) -> bool:
        key = self.watched.key
        return key.split == "train" and (key.signal == LOG or not self.glossary.wording.of_samples)

    @property
    def worse(self) -> int:
        """The sign of a move for the worse."""
        return -1 if self.glossary.better(self.watched.key) == "higher" else 1

    @functools.cached_property
    def badness(self) -> np.ndarray:
        """[K]: the running median, signed so that higher is worse."""
        width = len(self.series.steps) // _SMOOTHED | 1
        return scipy.ndimage.median_filter(self.worse * self.series.values, width, mode="nearest")

    @functools.cached_property
    def swing(self) -> float:
        return usual_swing(self.series.values)

    @functools.cached_property
    def _floor(self) -> float:
        return min(_LEAST, _LEAST_SHARE * float(np.ptp(self.series.values)))

    def parts(self, step: int) -> np.ndarray | None:
        return self.glossary.run.parts(self.watched.key, step)

    def matters(self, start: float, end: float, share: float) -> bool:
        share = _GRADIENT_SPIKE if self.is_gradient else share
        return bool(self.worse * (end - start) > max(share * abs(start), self._floor))

    def point(self, at: int) -> Point:
        return Point(int(self.series.steps[at]), float(self.series.values[at]))

    def trouble(self, kind: TroubleKind, start: Point, worst: Point) -> Trouble:
        key, title = self.watched.key, self.watched.title
        return Trouble(kind, title, key, start.step, worst.step, start, worst)


class _Training(NamedTuple):
    losses: Sequence[_Curve] = ()  # on the training data
    has_failed: bool = False  # one of those got worse for good


def _is_gradient_norm(key: Key) -> bool:
    return key.signal == LOG and meaning_of(key.metric).kind == "gradient_norm"


def _not_finite(curve: _Curve) -> Iterator[Trouble]:
    """Other measures are undefined for harmless reasons, or because the loss is."""
    title, key = curve.watched.title, curve.watched.key
    steps, values, *_ = curve.glossary.run.metrics[key]
    broken = np.flatnonzero(undefined(curve.glossary, key))
    if not len(broken) or not (curve.is_loss or curve.is_gradient):
        return
    lasts = broken[-1] == len(steps) - 1
    if curve.is_gradient and len(broken) < (3 if lasts else max(3, _OVERFLOWS * len(steps))):
        return
    first = broken[0]
    yield Trouble(
        "nan",
        title,
        key,
        int(steps[max(0, first - 1)]),
        int(steps[first]),
        start=curve.point(first - 1) if first else None,
        worst=Point(int(steps[first]), float(values[first])),
        recovered=None if lasts else int(steps[broken[-1] + 1]),
        count=len(broken),
    )


def _jumps(curve: _Curve) -> list[Change]:
    """Its landmarks for the worse. A held-out loss may peak on the way to generalising."""
    spike = _LOSS_SPIKE if curve.is_loss else _SCORE_SPIKE
    shares = {"spike": spike, "setback": _LASTING, "transition": _LASTING}
    if curve.is_on_training_data:
        shares |= {"peak": spike, "trough": spike}
    found: list[Change] = []
    # A turn may be only another name for a jump, so turns come last.
    for change in sorted(curve.watched.landmarks, key=lambda x: x.kind in ("peak", "trough")):
        start, top, *_ = change.course
        is_told = any(x.course[0].step < top.step and start.step < x.course[1].step for x in found)
        is_new = change.kind in shares and not is_told and (start, top) != curve.watched.late
        if is_new and curve.matters(start.value, top.value, shares[change.kind]):
            found.append(change)
    return found


def _wander(curve: _Curve, best: int) -> float:
    """The furthest that it went against its course: worse before its best, or better after."""
    legs = curve.badness[: best + 1], -curve.badness[best:]
    return max(float((leg - np.minimum.accumulate(leg)).max()) for leg in legs)


def _is_beyond_noise(curve: _Curve, best: int, level: float) -> bool:
    """Whether the decline from there to the end is more than the noise of the series."""
    series, start, last = curve.series, curve.point(best), curve.point(-1)
    level *= 1 if best else _SEARCH
    if np.isfinite(series.errors[[best, -1]]).all():
        # Errors that cannot be paired may be of other examples at each step.
        apart = series._replace(errors=np.sqrt(2) * series.errors)
        return chance_by_sampling(apart, curve.parts, start.step, last.step) <= level
    # A rolling mean, as of rewards, is smooth from point to point and yet wanders far.
    if not curve.is_loss and curve.badness[-1] - curve.badness[best] < 2 * _wander(curve, best):
        return False
    steps, values = series.steps[best:], series.values[best:]
    found = timing_of(Sample(steps, values, np.zeros(len(values))))
    if curve.worse * found.change > 0 and found.p_value <= level:
        return True
    # Too few points to test: a loss that is far worse at each of the last two.
    end, share = series.values[-2:].min(), _DIVERGED if curve.is_on_training_data else _STARK
    is_far = end - start.value > 2 * _SWINGS * curve.swing
    return curve.is_loss and is_far and curve.matters(start.value, last.value, share)


def _jump_behind(curve: _Curve, jumps: Sequence[Change], left: int, size: float) -> Change | None:
    """The one that began a decline of that size, from the best level at the step `left`."""
    end = float(curve.series.values[-1])
    for jump in sorted(jumps, key=lambda jump: jump.before):
        start, top, *back = jump.course
        is_part = left < top.step and (start.step <= left or abs(jump.size) >= size / 2)
        # Much of a spike must remain, or it did pass, unless the series ends on its way down.
        share = _REMAINS if jump.after < curve.point(-1).step else 0
        least = max(_SWINGS * curve.swing, share * abs(jump.size)) if back else 0
        remains = curve.worse * (end - start.value) > least
        if is_part and remains and curve.matters(start.value, end, _LASTING):
            return jump
    return None


def _decline(curve: _Curve, jumps: Sequence[Change], level: float) -> Trouble | None:
    """If it ends clearly worse than its best. It is a "setback" if it began with a jump."""
    series = curve.series
    if len(series.steps) < 3:
        return None
    best, swing = int(curve.badness[:-1].argmin()), curve.swing
    bottom, bad = curve.badness[best], curve.worse * series.values
    end = bad[-2:].min()
    settled = series.values[-2 if curve.watched.late else -1]
    if end <= bottom or not curve.matters(curve.worse * bottom, settled, _LASTING):
        return None
    # A series that never gained has declined from its start.
    if not curve.matters(curve.worse * bottom, series.values[0], _LASTING):
        best = 0
    near = max(_STARK * min(end - bottom, abs(bottom)), swing)
    was_near = np.flatnonzero(np.minimum(curve.badness, bad)[:-1] <= bottom + near)
    left = int(series.steps[was_near[-1]])
    if jump := _jump_behind(curve, jumps, left, end - bottom):
        found = curve.trouble("setback", *jump.course[:2])
        found = dataclasses.replace(found, occasion=jump.occasion)
    elif curve.is_gradient:  # it grows slowly in many healthy runs
        return None
    elif bad[-1] - bottom > _SWINGS * swing and _is_beyond_noise(curve, best, level):
        start, stop = best, len(bad) - 1
        if curve.is_on_training_data:
            # Long waits near its best and near its end are no part of the move.
            start = was_near[-1] if best else best
            arrived = 1 + np.flatnonzero(curve.badness < end - near).max(initial=start)
            stop = arrived if stop - arrived > arrived - start else stop
        found = curve.trouble("forgetting", curve.point(start), curve.point(stop))
    else:
        return None
    error, _ = error_of_change(series, curve.parts, found.before, curve.point(-1).step)
    return dataclasses.replace(found, last=curve.point(-1), error=error or None)


def _is_validated_over_epochs(curve: _Curve) -> bool:
    key = curve.watched.key
    occasions = occasions_of(curve.glossary.run)[training_of(key)]
    is_plain = key.signal == LOG and meaning_of(key.metric).is_plain
    return is_plain and any(one.cause == "epoch" for one in occasions)


def _start(decline: Trouble) -> float:
    return decline.start.value if decline.start else 0


def _named(curve: _Curve, decline: Trouble, training: _Training) -> Trouble:
    kind, ends = decline.kind, [decline.before, curve.point(-1).step]
    fell = any(np.diff(np.interp(ends, x.series.steps, x.badness)) < 0 for x in training.losses)
    # The first evaluation may come after the best, as at the end of the first of several epochs.
    has_gained = decline.before > curve.point(0).step or _is_validated_over_epochs(curve)
    if curve.is_on_training_data or curve.is_gradient or training.has_failed:
        kind = "setback"
    elif fell and decline.cause not in ("resume", "schedule"):
        kind = "overfitting" if curve.is_loss and has_gained else "forgetting"
    start, end = _start(decline), curve.series.values[-3:].min()
    if kind == "setback" and curve.is_loss and curve.matters(start, end, _DIVERGED):
        kind = "divergence"
    return dataclasses.replace(decline, kind=kind)


def _passing(curve: _Curve, change: Change) -> Trouble:
    """A jump that is not how the series ends."""
    steps, (start, top, *_) = curve.series.steps, change.course
    if change.kind == "spike":
        found = curve.trouble("spike", start, top)
        found = dataclasses.replace(found, after=change.after, recovered=change.after)
    else:
        near = curve.worse * (start.value + _STARK * (top.value - start.value))
        left = _REMAINS * abs(top.value - start.value)
        # A running median hides a brief peak and the calm after it, but its own end tells.
        ends = [x.step for x in change.course[2:] if abs(x.value - start.value) <= left]
        back = steps[(steps > top.step) & ((curve.badness <= near) | np.isin(steps, ends))]
        found = curve.trouble("setback", start, top)
        found = dataclasses.replace(found, recovered=int(back[0]) if len(back) else None)
    last = curve.point(-1) if found.recovered is None else None
    return dataclasses.replace(found, last=last, occasion=change.occasion)


def _repeats(curve: _Curve, told: Sequence[Trouble], until: float) -> Iterator[Trouble]:
    """Later spikes, which the search takes for noise once the first have made the series rough.

    Each is half as high as the highest confirmed one, and twice as high as all before the first.
    """
    if not (spikes := [one for one in told if one.kind == "spike"]):
        return
    steps, bad = curve.series.steps, curve.worse * curve.series.values
    width = len(bad) // _WIDEST | 1  # the padding keeps a steep start from passing for a spike
    heights = bad - scipy.ndimage.grey_opening(np.pad(bad, width, "edge"), width)[width:-width]
    first = min(one.before for one in spikes)
    highest = heights[np.isin(steps, [one.worst.step for one in spikes])].max()
    least = max(highest / 2, 2 * heights[steps <= first].max())
    # It lasts until it is half-way down from that height, so a ragged top counts once.
    for (span,) in scipy.ndimage.find_objects(scipy.ndimage.label(heights > least / 2)[0]):
        at = span.start + int(heights[span].argmax())
        if heights[at] <= least or span.stop == len(steps):
            continue
        start, top, back = curve.point(span.start - 1), curve.point(at), int(steps[span.stop])
        is_told = any(x.before < top.step <= (x.recovered or np.inf) for x in told)
        if back <= until and not is_told:
            found = curve.trouble("spike", start, top)
            yield dataclasses.replace(found, after=back, recovered=back)


def in_bursts(passing: Sequence[Trouble], near: float) -> Iterator[Trouble]:
    """Brief troubles of one series and one cause are one burst, if `near` steps or less apart."""
    bursts = collections.defaultdict[object, list[list[Trouble]]](list)
    for one in sorted(passing, key=lambda one: one.before):
        own = bursts[one.cause]
        if one.kind != "spike" and (one.recovered or np.inf) - one.before > near:
            yield one
        elif own and one.before - own[-1][-1].after <= near:
            own[-1].append(one)
        else:
            own.append([one])
    for first, *more in (burst for own in bursts.values() for burst in own):
        if not more:
            yield first
            continue
        worst, end = max(first, *more, key=_size), more[-1].recovered or more[-1].after
        burst = dataclasses.replace(worst, kind="burst", count=1 + len(more))
        yield dataclasses.replace(burst, before=first.before, after=end, recovered=end)


def _size(trouble: Trouble) -> float:
    """As a share of where it set out."""
    if trouble.start is None or not np.isfinite(trouble.worst.value):
        return np.inf
    return abs(trouble.worst.value - trouble.start.value) / (abs(trouble.start.value) or 1)


def _of_curve(curve: _Curve, level: float, training: _Training) -> list[Trouble]:
    found, steps = list(_not_finite(curve)), curve.series.steps
    if len(steps) < 2:
        return found
    jumps, late, until = _jumps(curve), curve.watched.late, np.inf
    if decline := _decline(curve, jumps, level):
        found.append(_named(curve, decline, training))
        # Spikes on the way are a part of a divergence, but not of a slow decline.
        # A lasting jump that is larger than the first is an event of its own.
        if decline.kind == "setback" or found[-1].kind == "divergence":
            until, first = decline.before, abs(decline.worst.value - _start(decline))
            larger = [x for x in jumps if x.kind == "setback" and x.before >= decline.after]
            larger = [x for x in larger if abs(x.size) > first]
            jumps = [jump for jump in jumps if jump.course[1].step <= until] + larger
        else:
            jumps = [x for x in jumps if x.kind in ("spike", "peak") or x.after <= decline.before]
    elif late and curve.matters(late[0].value, late[1].value, _LOSS_SPIKE):
        found.append(curve.trouble("late", *late))
    near = min(_NEAR * len(steps), _NEAR_POINTS) * (steps[-1] - steps[0]) / len(steps)
    passing = [_passing(curve, jump) for jump in jumps]
    found += in_bursts([*passing, *_repeats(curve, passing, until)], near)
    # How the series ends is told by the last lasting trouble alone.
    final = max((one.before for one in found if one.recovered is None), default=0)
    found = [x if x.before >= final else dataclasses.replace(x, last=None) for x in found]
    # What one answer scored was never a skill, so it cannot be lost.
    guessed = constant_steps(curve.glossary, curve.watched.key)
    return [one for one in found if not (one.start and one.start.step in guessed)]


def _of_training(curves: Sequence[_Curve], levels: Mapping[Key, float]) -> list[Trouble]:
    """The training loss comes first, since it says what a decline in any other series means."""
    losses = [x for x in curves if x.is_loss and x.is_on_training_data]
    found = [one for x in losses for one in _of_curve(x, levels[x.watched.key], _Training())]
    training = _Training(
        losses=[x for x in losses if len(x.series.steps)],
        has_failed=any(one.kind != "late" and one.recovered is None for one in found),
    )
    others = (x for x in curves if x not in losses)
    return found + [one for x in others for one in _of_curve(x, levels[x.watched.key], training)]


def _of_skills(skills: Sequence[SkillFinding], watched: Sequence[Watched]) -> Iterator[Trouble]:
    by_key = {series.key: series for series in watched}
    for skill in skills:
        lost = [move for move in (*skill.turn[1:], skill.overall) if move.verdict == "loss"]
        for move in lost[:1]:
            start, end, series = move.first, move.last, by_key[move.key]
            falls = (x for x in series.changes if x.size * move.change >= move.change**2 / 2)
            occasion = next((fall.occasion for fall in falls), None)
            where = series.title, move.key, *(move.timing.span or (start.step, end.step))
            yield Trouble(
                "forgetting", *where, start, end, end, error=move.error, occasion=occasion
            )


def falls_back(distances: np.ndarray) -> list[int]:
    """The points at which a part's distance from the start is suddenly much less than before.

    Weight decay takes several checkpoints over such a fall, and wander makes many lesser ones.
    """
    falls = -np.diff(distances)
    is_large = falls > _WENT_BACK * distances[:-1]
    is_alone = ~(np.append(False, is_large[:-1]) | np.append(is_large[1:], False))
    is_sudden = is_large & is_alone
    usual = falls[~is_sudden].max(initial=0)
    return [int(gap) + 1 for gap in np.flatnonzero(is_sudden & (falls > _SWINGS * usual))]


def _gone_back(glossary: Glossary) -> Iterator[Trouble]:
    run = glossary.run
    resumes = [one for one in occasions_of(run)[""] if one.cause == "resume"]
    for key in (key for key in run.measured if key.label and not is_head(key)):
        declared, by = run.index.signals[key.signal], glossary.metric(key).by
        is_distance = earlier_read_by(key.metric, declared.needs_earlier) == "start"
        # Nothing is reloaded in a run that was trained here.
        if run.manifest.trained_here or not (declared.built_in and is_distance and by):
            continue
        steps, values, *_ = trusted(glossary, key)
        for at in falls_back(values) if len(steps) > 2 else ():
            start, end = (Point(int(steps[i]), float(values[i])) for i in (at - 1, at))
            resume = next((one for one in resumes if start.step < one.step <= end.step), None)
            name = "the output layer (“head”)" if key.label == "head" else f"the {by} “{key.label}”"
            where = name, key, start.step, end.step
            yield Trouble("went_back", *where, start, end, occasion=resume)


def troubles_of(
    glossary: Glossary, watched: Sequence[Watched], skills: Sequence[SkillFinding]
) -> tuple[Trouble, ...]:
    """The gravest first. Of the series with a label, only skills and the runs of logs count."""
    trainings = collections.defaultdict(list)
    for series in watched:
        key = series.key
        is_whole = key.label == training_of(key)
        if is_whole and (glossary.better(key) or _is_gradient_norm(key)):
            trainings[training_of(key)].append(_Curve(glossary, series))
    families = {series.key: family_of(glossary, series.key, {}) for series in watched}
    sizes = collections.Counter(filter(None, families.values()))
    levels = {key: _LEVEL / sizes.get(family, 1) for key, family in families.items()}
    found = [one for curves in trainings.values() for one in _of_training(curves, levels)]
    if glossary.wording.of_answers:  # the samples are the skills' own answers
        found = [one for one in found if one.key.signal == LOG or one.kind != "forgetting"]
    found += [*_of_skills(skills, watched), *_gone_back(glossary)]

    members = {name for skill in skills for name in skill.members}

    def gravity(one: Trouble) -> tuple[object, ...]:
        is_loss = glossary.metric(one.key).role == "loss"
        # A logged training loss has the most points, so it tells the step best.
        is_dense = (one.key.signal, one.key.split) == (LOG, "train")
        is_minor = not is_loss, not is_dense, one.key != glossary.loss, one.key.label in members
        is_symptom = _is_gradient_norm(one.key) and one.kind != "nan"
        return is_symptom, get_args(TroubleKind).index(one.kind), is_minor, -_size(one)

    return tuple(sorted(found, key=gravity))
