"""What to explain: the change in a skill or a transition, and the checkpoints around it."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.changes import enclosing
from trace_analysis.findings.explanations import moments_of, suspicion
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.outcomes import LOSS
from trace_analysis.findings.records import Findings, Moment, SkillFinding
from trace_analysis.findings.stages import stages_of
from trace_analysis.findings.timing import Span
from trace_analysis.store.explained import Subject, digest_of
from trace_analysis.store.results import Key
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require

_MANY, _MOST_OF_A_FOLDER = 0.25, 6


def leaders(skills: Sequence[SkillFinding]) -> list[SkillFinding]:
    """The means of groups, and the skills that no mean stands for."""
    covered = {name for one in skills for name in one.members}
    return [one for one in skills if one.name not in covered]


def is_mixed(folder: SkillFinding, skills: Sequence[SkillFinding]) -> bool:
    """Whether its mean hides what its skills did: many went each way, or it went neither."""
    verdicts = [x.overall.verdict for x in skills if x.name in folder.members]
    counts = [verdicts.count("gain"), verdicts.count("loss")]
    if folder.overall.verdict in ("gain", "loss") or not sum(counts):
        return min(counts) >= max(1, _MANY * sum(counts))
    return True


def principals(skills: Sequence[SkillFinding]) -> Iterator[SkillFinding]:
    """Each skill or folder that was given. A mixed folder gives way to those that moved most."""
    for one in leaders(skills):
        if is_mixed(one, skills):
            own = [x for x in skills if x.name in one.members and x.main_move.timing.changed]
            own.sort(key=lambda x: (not x.guessing, -abs(x.main_move.change)))
            yield from own[:_MOST_OF_A_FOLDER]
        else:
            yield one


def skill_subject(
    run: StoredRun, skill: SkillFinding, span: Span, at_hand: Sequence[int]
) -> Subject:
    """An accuracy has no gradient, so it is the margin that is explained."""
    key, examples = (skill.margin or skill.overall).key, digest_of(run.folder.skills(), skill.name)
    return _subject(run, skill.name, key, span, at_hand, examples)


def accuracy_at_ends(run: StoredRun, subject: Subject) -> tuple[float, float] | None:
    key = subject.key._replace(metric="accuracy")
    if not (subject.is_skill and key in run.metrics):
        return None
    start, end = np.interp([subject.before, subject.after], *run.metrics[key][:2]).tolist()
    return start, end


def opposes_accuracy(run: StoredRun, subject: Subject) -> bool:
    """Whether that went against the margin, as when a few sure answers grow less sure."""
    start, end = accuracy_at_ends(run, subject) or (0, 0)
    return start != end and (end > start) != subject.improved


def loss_subject(run: StoredRun, span: Span, at_hand: Sequence[int]) -> Subject:
    glossary = Glossary(run)
    require(glossary.loss, "The run has no validation loss. Replay it with --signals=performance.")
    assert glossary.loss is not None
    return _subject(run, LOSS, glossary.loss, span, at_hand, examples="")


def _subject(
    run: StoredRun, name: str, key: Key, span: Span, at_hand: Sequence[int], examples: str
) -> Subject:
    series = run.metrics[key]
    steps, values, *_ = series.where(np.isin(series.steps, at_hand) & np.isfinite(series.values))
    # Where the start or the end has been deleted, what is left of the span stands for it.
    before, after = np.clip(span, steps[0], steps[-1]).tolist() if len(steps) else (0, 0)
    require(
        before < after,
        f"There are no two checkpoints from step {span[0]:,} to {span[1]:,}, at which to explain "
        f"{name}. Give two others with --between, or say where they are with --checkpoints.",
    )
    before, after = enclosing(steps, before, after) or span
    inside = (before <= steps) & (steps <= after)
    rose = values[inside][-1] > values[inside][0]
    return Subject(
        name=name,
        series=list(key),
        steps=steps[inside].tolist(),
        improved=bool(rose == (Glossary(run).better(key) == "higher")),
        weights=[run.index.weights[step] for step in steps[inside].tolist()],
        model=run.index.model.id if run.index.model else "",
        examples=examples,
    )


def chosen_moment(run: StoredRun, findings: Findings, near: int | None) -> Moment | None:
    """The nearest to a step; or that with the likeliest head; or the largest move of the loss."""
    glossary = Glossary(run)
    moments = moments_of(glossary, stages_of(run), findings.transitions)
    heads = {x.moment: max(map(suspicion, x.heads)) for x in findings.explanations if x.heads}

    def nearness(moment: Moment) -> tuple[float, ...]:
        before, after, step = moment.before, moment.after, near or 0
        return -max(before - step, step - after, 0), -abs(before + after - 2 * step)

    def interest(moment: Moment) -> tuple[float, ...]:
        loss = run.metrics[glossary.loss or moment.key]
        start, end = np.interp([moment.before, moment.after], loss.steps, loss.values)
        # Before the first checkpoints nothing is in place, and every head rises.
        return moment in heads, moment.before > 0, heads.get(moment, 0), abs(end - start)

    return max(moments, key=interest if near is None else nearness, default=None)


def span_of_loss(run: StoredRun, findings: Findings) -> Span | None:
    loss = Glossary(run).loss
    return next((timed.timing.span for timed in findings.timings if timed.key == loss), None)
