"""Which parts carry a change in a skill: measure them, and save the model with some undone."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.attribution.grafts import Grafts, Ratio, is_beyond, ratio, side_effects
from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import score_of
from trace_analysis.attribution.shares import Allocation, allocated
from trace_analysis.attribution.span import Span
from trace_analysis.attribution.undoing import prefixes, smallest_group, without_luck
from trace_analysis.findings.parts import (
    OVERSHOOT,
    REMOVED,
    TOLERANCE,
    Group,
    GroupVerdict,
    PartRow,
    PartsFinding,
    SideEffect,
    Undoing,
    keep,
    parts_finding,
)
from trace_data import Skill
from trace_data.split import real_positions
from trace_data.storage import skills_digest
from trace_jax import devices, trees
from trace_jax.checkpoints.export import export_checkpoint, require_free
from trace_jax.checkpoints.trajectory import load_sound
from trace_jax.errors import require, unknown
from trace_jax.estimators.sampling import Z_95
from trace_jax.models.model import profile_of
from trace_jax.settings import JOINED

_VERSION = 2
_WORK = 4e10  # parameters times tokens in one pass over the sample, on a CPU
_FEWEST, _MOST = 32, 1024  # examples in it
_MORE, _SURE = 4, 5  # it is made so many times larger if the change is within so many errors
_PASSES_OF_HEADS, _HEADS = 32, (8, 128)  # the work of grafting heads, and how many that may be
_PASSES_OF_OTHERS, _FEWEST_OF_OTHERS = 2, 16  # for the other skills together, and for each


def _span_of(question: Question) -> Span:
    subject = question.subject
    ends = [load_sound(question.trajectory, step) for step in (subject.before, subject.after)]
    return Span(question.study.model.groups, *ends)


def _work(question: Question, skill: Skill) -> float:
    """Of one pass over all its examples, in units of `_WORK`."""
    tokens = np.count_nonzero(real_positions(skill.split))
    speed = devices.current_hardware().speed
    return tokens * trees.count(question.study.like["params"]) / speed / _WORK


def _affordable(question: Question, skill: Skill, passes: float, fewest: int) -> int:
    """How many of its examples take the work of so many passes."""
    return int(np.clip(passes * len(skill) / _work(question, skill), fewest, _MOST))


def _grafts_on_sample(question: Question, span: Span, examples: int) -> Grafts:
    skill, subject = question.skill, question.subject
    usual = _affordable(question, skill, 1, _FEWEST)
    for size in [examples] if examples else [usual, _MORE * usual]:
        grafts = Grafts(question.study, skill.sample(size), span)
        require(
            grafts.change.value is not None,
            f"The score of {subject.name} is not finite at step {subject.before:,} or "
            f"{subject.after:,}. Give two other checkpoints with --between.",
        )
        if size >= len(skill) or is_beyond(grafts.change, _SURE, 0):
            break
    return grafts


def _other_skills(question: Question) -> list[Skill]:
    subject = question.subject
    skills = [
        skill
        for skill in question.study.task.skills
        if not (subject.is_skill and subject.name in (skill.name, skill.group))
    ]
    return [
        skill.sample(
            _affordable(question, skill, _PASSES_OF_OTHERS / len(skills), _FEWEST_OF_OTHERS)
        )
        for skill in skills
    ]


def measure_parts(question: Question, *, examples: int = 0, heads: int = 0) -> PartsFinding:
    """It is stored, and measured again only if the settings or the other skills differ.

    `examples` is the most to score. Every head has a share, and only so many `heads` as this are
    grafted, those whose shares are largest. With 0, the work of a pass decides either.
    """
    others, subject = _other_skills(question), question.subject
    settings: dict[str, Any] = {
        "version": _VERSION,
        "examples": examples,
        "heads": heads,
        "groups": trees.digest(np.array(repr(question.study.model.groups))),
        "skills": skills_digest([question.skill, *others]),
    }
    if (stored := parts_finding(question.folder)) and stored.settings == settings:
        return stored
    span = _span_of(question)
    grafts = _grafts_on_sample(question, span, examples)
    finding = PartsFinding(
        skill=subject.name,
        before=subject.before,
        after=subject.after,
        metric=grafts.score.metric,
        examples=len(grafts.start),
        of_examples=len(question.skill),
        start=float(grafts.start.mean()),
        change=grafts.change.value or 0.0,
        change_error=grafts.change.error,
        changed=is_beyond(grafts.change, Z_95, grafts.start.mean()),
        settings=settings,
    )
    if finding.changed:
        finding = _with_parts(finding, question, span, grafts, others, heads)
    keep(question.folder, finding)
    return finding


def _with_parts(
    finding: PartsFinding,
    question: Question,
    span: Span,
    grafts: Grafts,
    others: Sequence[Skill],
    most_heads: int,
) -> PartsFinding:
    question.say(
        f"Measuring each part's share of {finding.skill} on {finding.examples:,} examples."
    )
    score, regions = score_of(question.study, grafts.skill), span.regions
    allocation = allocated(score, span)
    # Nothing that leads to the group may look at the examples on which it is scored.
    seen = [np.isin(fold, grafts.score.folds[grafts.choosing]).all() for fold in score.folds]
    way = np.sign(allocation.changes[seen].sum())
    leads = {name: way * terms[seen].sum() for name, terms in allocation.terms.items()}
    affordable = int(np.clip(_PASSES_OF_HEADS / 2 / _work(question, grafts.skill), *_HEADS))
    inner = sorted((x for x in leads if x in regions.inner), key=lambda x: -abs(leads[x]))
    skipped = set(inner[most_heads or affordable :])
    grafted = [name for name in sorted(leads, key=lambda x: -leads[x]) if name not in skipped]
    question.say(f"Grafting {len(grafted):,} parts, and looking for a group that undoes it.")
    rows = [_row(name, span, allocation, grafts, name not in skipped) for name in regions.every]
    rows.sort(key=lambda row: -(row.share or 0))
    total = _share(allocation, list(regions.partition)).value
    is_tied = "embedding" in regions.partition and "head" not in regions.partition
    return dataclasses.replace(
        finding,
        total=total,
        converged=total is not None and abs(total - 1) <= TOLERANCE,
        points=allocation.points,
        tied=is_tied and profile_of(question.study.model) is not None,
        rows=[row for row in rows if row.part not in regions.joined],
        joined=[row for row in rows if row.part in regions.joined],
        group=_group(question, span, allocation, grafts, grafted, others),
    )


def _share(allocation: Allocation, parts: Sequence[str]) -> Ratio:
    none = np.zeros_like(allocation.changes)
    return ratio(sum((allocation.terms.get(x, none) for x in parts), none), allocation.changes)


def _row(name: str, span: Span, allocation: Allocation, grafts: Grafts, graft: bool) -> PartRow:
    region, measures = span.regions.every[name], [Ratio(0.0, 0.0)] * 3
    if moved := name in span.moved:
        measures = [_share(allocation, [name]), Ratio(None, None), Ratio(None, None)]
        if graft:
            measures[1:] = grafts.necessity([name]), grafts.sufficiency([name])
    share, necessity, sufficiency = measures
    named = name, region.kind, region.within, span.sizes[name], moved
    return PartRow(*named, *share, *necessity, *sufficiency)


def _group(
    question: Question,
    span: Span,
    allocation: Allocation,
    grafts: Grafts,
    ranked: Sequence[str],
    others: Sequence[Skill],
) -> Group:
    partition = [name for name in ranked if name in span.regions.partition]
    heads: Mapping[str, list[str]] = collections.defaultdict(list)
    for name in (name for name in ranked if name in span.regions.inner):
        heads[span.regions.inner[name].within].append(name)

    def undone(parts: Sequence[str]) -> float:
        found = grafts.necessity(parts, grafts.choosing).value
        return math.nan if found is None else found

    def doubt(group: Sequence[str], narrow: Sequence[str]) -> float:
        error = grafts.addition(group, narrow, grafts.choosing).error or 0
        return Z_95 * error / abs(grafts.change.value or 1)

    parts = smallest_group(undone, partition, heads, span.sizes, doubt)
    parts = without_luck(parts, grafts, len(ranked))
    order = list(dict.fromkeys([*parts, *partition]))
    curve = [
        Undoing(len(some), *grafts.necessity(some, grafts.scoring))
        for some in prefixes(order, through=len(parts))
    ]
    held_out, effects = (
        grafts.necessity(parts, grafts.scoring),
        side_effects(question.study, others, span, parts),
    )
    chosen_on = len(grafts.score.folds[grafts.choosing])
    return Group(
        parts,
        sum(span.sizes[part] for part in parts),
        *_share(allocation, parts),
        chosen_on,
        len(grafts.start) - chosen_on,
        *held_out,
        order,
        curve,
        effects,
        _verdict(held_out.value or 0, allocation.changes.sum() > 0, effects),
    )


def _verdict(undone: float, improved: bool, effects: Sequence[SideEffect]) -> GroupVerdict:
    if undone < REMOVED:
        return "partial"
    if improved and undone > OVERSHOOT:
        return "breaks"
    if not effects:
        return "undoes"
    return "shared" if any(effect.clear for effect in effects) else "specific"


def save_graft(question: Question, out: Path, parts: Sequence[str] = ()) -> list[str]:
    """The checkpoint at the end of the span, with `parts` as they were at its start.

    By default those are the group that was found. It returns them.
    """
    require_free(out)
    if not parts:
        finding = parts_finding(question.folder) or measure_parts(question)
        require(
            finding.group,
            f"The change in {finding.skill} is within its error, so no group undoes it. Name the "
            "parts whose old weights to put back.",
        )
        parts = finding.group.parts if finding.group else ()
    span = _span_of(question)
    known = span.regions.every
    names = [x for part in parts for x in ([part] if part in known else part.split(JOINED))]
    for name in names:
        if name not in known:
            raise unknown("part", name, known)
    export_checkpoint(question.study.model, span.undone(names), question.subject.after, out)
    return names
