"""`explain`: which parts carry a change, which examples taught it, and the forks that test that."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trace_analysis.attribution.influence import score_examples
from trace_analysis.attribution.parts import measure_parts, save_graft
from trace_analysis.attribution.question import Question, skill_of
from trace_analysis.findings import subjects
from trace_analysis.findings.answers import answer_of
from trace_analysis.findings.examples import data_finding
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Findings, Moment, SkillFinding
from trace_analysis.findings.summary import summarise
from trace_analysis.findings.timing import Span
from trace_analysis.report import answers, write_report
from trace_analysis.store.explained import Subject, begin
from trace_analysis.store.files import lock
from trace_analysis.store.stored_run import StoredRun
from trace_data import TrainingData
from trace_data.progress import say_beside_progress
from trace_experiments import training
from trace_experiments.confirmation import confirm
from trace_experiments.experiment import Experiment
from trace_experiments.fork_plans import signals_named
from trace_experiments.head_tests import freeze_heads
from trace_experiments.manifest import check_training
from trace_experiments.spec import Explaining
from trace_jax.checkpoints.export import require_free
from trace_jax.checkpoints.trainer_settings import settings_of
from trace_jax.errors import local_path, require, unknown
from trace_jax.training.optimiser import learning_rate

_WORTH_A_REPORT = 90  # seconds of work on earlier skills


def explain(
    experiment: Experiment, spec: Explaining, data: TrainingData | None = None, command: str = ""
) -> Path | None:
    """Returns the report, once no worker has work left. `command` is the line that asked."""
    _check(experiment, spec)
    of_skills = bool(experiment.study.task.skills) and spec.near < 0
    # Heads are frozen only where nothing else was asked, since that takes many forks.
    freezes = not (of_skills or spec.between or spec.graft or data is not None)
    freezes &= experiment.checkpoints is None and "head" in experiment.study.model.groups
    require(
        freezes or not (spec.candidates or spec.at >= 0),
        "`at` and `candidates` are for freezing heads before a transition. That needs a run that "
        "trace-jax trained, a model that declares its heads among its `groups`, and no `skill`, "
        "`between`, `graft` or `data`. Leave them out, or use `fork`.",
    )
    run = _measured(experiment, of_skills, with_heads=freezes)
    findings, trajectory = summarise(run), training.trajectory_of(experiment)
    at_hand, unit, moment = list(map(int, trajectory.steps)), run.steps_per_unit, None
    between = (spec.between[0] * unit, spec.between[1] * unit) if spec.between else None
    if of_skills:
        chosen = list(_of_skills(run, findings, spec.skill, between, at_hand))
    else:
        near = spec.near * unit if spec.near >= 0 else None
        moment = None if between else subjects.chosen_moment(run, findings, near)
        chosen = [_of_moment(run, findings, moment, between, at_hand)]
    require(
        len(chosen) == 1 or not spec.graft,
        f"A graft undoes the change in one skill, and there are {len(chosen)} to explain. "
        + ("Name one with --skill." if chosen else "Give two checkpoints with --between."),
    )
    questions = [
        Question(
            subject,
            begin(experiment.folder, subject),
            experiment.study,
            trajectory,
            skill_of(subject, experiment.study.task),
            say_beside_progress,
            command,
        )
        for subject in chosen
    ]
    finished, reported = list[bool](), time.monotonic()
    for question in questions:
        if finished and all(finished) and time.monotonic() - reported > _WORTH_A_REPORT:
            experiment.host.say(f"The report so far is {write_report(experiment.folder)}.")
            reported = time.monotonic()
        finished.append(_answer(experiment, question, spec, data))
    if not all(finished):
        experiment.host.say("Examples are left to the other shards. The last writes the report.")
        return None
    heads = next((x for x in findings.explanations if x.moment == moment and x.heads), None)
    if freezes and heads:
        return freeze_heads(experiment, spec, run, heads)
    return write_report(experiment.folder)


def _check(experiment: Experiment, spec: Explaining) -> None:
    """Before any long work."""
    if experiment.checkpoints is None:
        check_training(experiment)
    skills = experiment.study.task.skills
    known = [name for skill in skills for name in (skill.name, skill.group) if name]
    for name in spec.skill:
        require(
            known and (name in known or not Path(name).expanduser().exists()),
            f"This run has no skill named {name}. Add its file with `trace-jax replay "
            f"{experiment.folder.path} --skill=FILE`, and then give `explain` its name.",
        )
        if name not in known:
            raise unknown("skill", name, dict.fromkeys(known))
    if spec.graft:
        require_free(local_path(spec.graft))


def _measured(experiment: Experiment, of_skills: bool, with_heads: bool) -> StoredRun:
    """With the signals that show the change, whichever others were chosen.

    It also finds out whether the checkpoints are still the ones that the folder's curves are of.
    """
    task, selection = experiment.study.task, experiment.selection
    names = ["skills"] * bool(task.skills)
    if not of_skills:
        names += ["performance", "events"] if task.events else ["performance"]
    if with_heads:
        names.append("heads")
    signals = signals_named(experiment, names)
    with experiment.folder.designing():
        only = dataclasses.replace(selection, signals=signals, skipped={}, optional=())
        return training.measure(experiment, only)


def _of_skills(
    run: StoredRun,
    findings: Findings,
    names: Sequence[str],
    between: Span | None,
    at_hand: Sequence[int],
) -> Iterator[Subject]:
    """By default each skill or folder of skills. One that did not change has nothing to explain."""
    found = {skill.name: skill for skill in findings.skills}
    for name in dict.fromkeys(names or [one.name for one in subjects.principals(findings.skills)]):
        require(name in found, f"The skill {name} has no finite score at any checkpoint.")
        if between:
            yield subjects.skill_subject(run, found[name], between, at_hand)
        else:
            yield from _of_own_change(run, found[name], at_hand)


def _of_own_change(
    run: StoredRun, skill: SkillFinding, at_hand: Sequence[int]
) -> Iterator[Subject]:
    """One or none. What is left unexplained is told, with the flag that asks about it."""

    def leave(why: str, before: int, after: int) -> None:
        flag = f"--between={before // run.steps_per_unit},{-(-after // run.steps_per_unit)}"
        say_beside_progress(f"{skill.name} {why}. To ask about that all the same, give {flag}.")

    if not (span := skill.timed_move.timing.span):
        why = f"{_why_unchanged(skill)}, so no part or example is named"
        leave(why, skill.overall.first.step, skill.overall.last.step)
        return
    subject = subjects.skill_subject(run, skill, span, at_hand)
    if skill.main_move.timing.changed and subjects.opposes_accuracy(run, subject):
        why = "moved one way in accuracy and the other in margin, which alone can be explained"
        leave(why, subject.before, subject.after)
        return
    for leg in skill.turn:
        if leg is not skill.main_move:
            why = f"also {'improved' if leg.verdict == 'gain' else 'got worse'} at another time"
            leave(why, *(leg.timing.span or (leg.first.step, leg.last.step)))
    yield subject


def _why_unchanged(skill: SkillFinding) -> str:
    if skill.overall.verdict == "constant_answer":
        why = "gets nearly the same answer on every example at one end, and does not beat guessing"
        if not (margin := skill.margin):
            return why
        return f"{why} (its margin went from {margin.first.value:.3g} to {margin.last.value:.3g})"
    if skill.examples == 1:
        return "has one example, which cannot tell a change from luck"
    return "did not clearly change"


def _of_moment(
    run: StoredRun,
    findings: Findings,
    moment: Moment | None,
    between: Span | None,
    at_hand: Sequence[int],
) -> Subject:
    span = (moment.before, moment.after) if moment else between
    span = span or subjects.span_of_loss(run, findings)
    require(
        span,
        f"In {run.folder.path} the validation loss did not clearly change, and there is no "
        "transition or stage. Give a skill, or two checkpoints with --between.",
    )
    assert span is not None
    name = Glossary(run).skill_of(moment.key) if moment else ""
    if skill := next((skill for skill in findings.skills if skill.name == name), None):
        return subjects.skill_subject(run, skill, span, at_hand)
    return subjects.loss_subject(run, span, at_hand)


def _rates(experiment: Experiment) -> Callable[[int], float] | None:
    """The learning rate of each step, where it is known."""
    if experiment.checkpoints is not None:
        return settings.rate if (settings := settings_of(experiment.checkpoints)) else None
    recipe = experiment.recipe
    return (lambda step: float(learning_rate(recipe, step))) if recipe.is_named else None


def _answer(
    experiment: Experiment, question: Question, spec: Explaining, data: TrainingData | None
) -> bool:
    """Each answer is told as soon as it is known. False if other shards have yet to finish."""
    explained = question.folder

    def tell(*names: str) -> None:
        run = StoredRun(experiment.folder)
        said = answers.sentences(answer_of(run, explained), run)
        for name in filter(said.__contains__, names):
            experiment.host.say(said[name])

    def find_parts() -> None:
        with lock(explained.path, "parts", wait=True):
            measure_parts(question, examples=spec.part_examples, heads=spec.part_heads)

    if spec.shard.worker == 0:
        find_parts()
        tell("when", "parts")
        if spec.graft:
            undone = save_graft(question, local_path(spec.graft), spec.undo)
            experiment.host.say(
                f"{spec.graft} is the model of step {explained.subject.after:,}, with "
                f"{', '.join(undone)} as at step {explained.subject.before:,}."
            )
    if data is not None:
        rates, most = _rates(experiment), spec.data_checkpoints
        if not score_examples(question, data, rates=rates, shard=spec.shard, checkpoints=most):
            return False
        tell("data")
        if (found := data_finding(explained)) and found.culprits:
            confirm(experiment, question, data, found.culprits, spec)
            tell("forks")
    find_parts()  # for the report, if the first worker is yet to finish them
    return True
