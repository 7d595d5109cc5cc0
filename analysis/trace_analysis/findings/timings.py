"""The timing of each of a run's watched series, and the order in which its skills changed."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from trace_analysis.findings.changes import samples_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import Cause
from trace_analysis.findings.records import Order, SkillFinding, Timed, Watched
from trace_analysis.findings.timing import (
    Timing,
    share_within,
    timing_of,
    with_abruptness,
)

_MOST_PAIRED = 12  # of more skills, only neighbours in time are compared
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


def timings_of(
    glossary: Glossary, watched: Sequence[Watched], skills: Sequence[SkillFinding]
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
            found.append(_timed(one, timing_of(sample, glossary.is_logarithmic(key))))
    return tuple(found)


def _peers(
    glossary: Glossary, timed: Sequence[Timed], skills: Sequence[SkillFinding]
) -> Iterator[dict[str, Timed]]:
    """By name, series that are skills of one model: its own, a folder's, or a log's accuracies."""
    by_key = {one.key: one for one in timed}
    families: dict[tuple[str, str], dict[str, Timed]] = collections.defaultdict(dict)
    for skill in (x for x in skills if x.overall.key in by_key and not x.turn):
        families["skills", skill.group][skill.name] = by_key[skill.overall.key]
    for key in (key for key in by_key if key in glossary.run.logged and key.split != "train"):
        if glossary.better(key) == "higher":
            families["log", key.label][key.metric] = by_key[key]
    return iter(families.values())


def orders_of(
    glossary: Glossary, timed: Sequence[Timed], skills: Sequence[SkillFinding]
) -> tuple[Order, ...]:
    """Within each family of skills, in order of time."""
    orders = []
    for peers in _peers(glossary, timed, skills):
        moved = [(name, x) for name, x in peers.items() if x.timing.changed and not x.cause]
        moved.sort(key=lambda item: item[1].timing.half or 0)
        for (i, (first, a)), (j, (second, b)) in itertools.combinations(enumerate(moved), 2):
            if j == i + 1 or len(moved) <= _MOST_PAIRED:
                confidence = a.timing.confidence_before(b.timing)
                orders.append(Order(first, second, confidence, a.key, b.key))
    return tuple(orders)
