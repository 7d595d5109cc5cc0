"""The timing of each of a run's watched series, and the order in which its skills changed."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trace_analysis.findings.changes import samples_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import Cause
from trace_analysis.findings.records import Order, SkillFinding, Timed, Trouble, Watched
from trace_analysis.findings.timing import (
    Sample,
    Timing,
    share_within,
    timing_of,
    with_abruptness,
)
from trace_analysis.store.results import Key

_MOST_PAIRED = 12  # of more skills, only neighbours in time are compared
_DECLINES = ("divergence", "setback", "overfitting", "forgetting")
_MOST = 0.5  # of a change


def _timed(watched: Watched, found: Timing) -> Timed:
    lasting = [one for one in watched.every if len(one.course) == 2]
    moves = [(one.course[0].step, one.course[1].step) for one in lasting]
    shares = collections.defaultdict[Cause, float](float)
    for one, move in zip(lasting, moves, strict=True):
        if one.cause and one.size * found.change > 0:
            shares[one.cause] += share_within(found, move)
    cause = next((cause for cause, share in shares.items() if share >= _MOST), None)
    turns = any(
        one.kind in ("peak", "trough") or (one in lasting and one.size * found.change < 0)
        for one in watched.landmarks
    )
    return Timed(watched.title, watched.key, with_abruptness(found, moves), cause, turns)


def _with_legs(
    timed: Timed, sample: Sample, troubles: Sequence[Trouble], better: str | None
) -> Timed:
    """The net change of a series that gained and then declined for good tells of neither move."""
    lasting = (x for x in troubles if x.key == timed.key and x.kind in _DECLINES and x.last)
    if (start := min((one.before for one in lasting), default=None)) is None:
        return timed
    earlier = sample.values[sample.steps <= start]
    turn = sample.steps[earlier.argmax() if better == "higher" else earlier.argmin()]
    sides = sample.where(sample.steps <= turn), sample.where(sample.steps >= turn)
    if min(len(side.steps) for side in sides) < 2:
        return timed
    gain = timing_of(sides[0], timed.timing.logarithmic)
    is_gain = gain.changed and better == ("higher" if gain.change > 0 else "lower")
    if not is_gain or gain.change * timing_of(sides[1], gain.logarithmic).change >= 0:
        return timed
    decline = timing_of(sides[1], gain.logarithmic, changed=True)  # the trouble was its test
    return dataclasses.replace(timed, turns=True, legs=(gain, decline))


def timings_of(
    glossary: Glossary,
    watched: Sequence[Watched],
    skills: Sequence[SkillFinding],
    troubles: Sequence[Trouble],
) -> tuple[Timed, ...]:
    """A skill's own measures are timed by each example's scores, and keep their verdicts."""
    moves = {x.key: x for skill in skills for x in (skill.overall, skill.margin) if x}
    found = []
    for one, (key, sample) in zip(watched, samples_of(glossary), strict=True):
        if key in moves:
            timed = _timed(one, moves[key].timing)
            is_flip = moves[key].verdict == "constant_answer"
            found.append(dataclasses.replace(timed, cause="constant_answer") if is_flip else timed)
        elif len(sample.steps) > 1:
            timed = _timed(one, timing_of(sample, glossary.is_logarithmic(key)))
            found.append(_with_legs(timed, sample, troubles, glossary.better(key)))
    return tuple(found)


class _Peer(NamedTuple):
    name: str
    key: Key
    timing: Timing
    is_gain: bool


def _peers(
    glossary: Glossary, timed: Sequence[Timed], skills: Sequence[SkillFinding]
) -> Iterator[list[_Peer]]:
    """Series that are skills of one model: its own, a folder's, or a log's accuracies."""
    by_key = {one.key: one for one in timed if not one.cause}
    families = collections.defaultdict[tuple[str, str], list[_Peer]](list)
    for skill in (x for x in skills if x.overall.key in by_key):
        move = skill.main_move
        peer = _Peer(skill.name, move.key, move.timing, move.verdict == "gain")
        families["skills", skill.group].append(peer)
    for key, one in by_key.items():
        if key in glossary.run.logged and key.split != "train" and glossary.better(key) == "higher":
            peer = _Peer(key.metric, key, one.moves[0], one.moves[0].change > 0)
            families["log", key.label].append(peer)
    return iter(families.values())


def orders_of(
    glossary: Glossary, timed: Sequence[Timed], skills: Sequence[SkillFinding]
) -> tuple[Order, ...]:
    """Within each family of skills, in order of time."""
    orders = []
    for peers in _peers(glossary, timed, skills):
        moved = sorted((x for x in peers if x.timing.changed), key=lambda x: x.timing.half or 0)
        for (i, a), (j, b) in itertools.combinations(enumerate(moved), 2):
            if j == i + 1 or len(moved) <= _MOST_PAIRED:
                confidence, gains = a.timing.confidence_before(b.timing), (a.is_gain, b.is_gain)
                orders.append(Order(a.name, b.name, confidence, a.key, b.key, gains))
    return tuple(orders)
