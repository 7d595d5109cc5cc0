"""The findings of one run. `summarise` calls on each of the other modules in turn."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.answers import answers_of, carrying_parts, teaching_examples
from trace_analysis.findings.causes import with_causes
from trace_analysis.findings.changes import watch
from trace_analysis.findings.explanations import explanations, moments_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.inside import insides_of
from trace_analysis.findings.outcomes import fork_outcomes
from trace_analysis.findings.phases import phases_of
from trace_analysis.findings.plasticity import cautions_on_forks, plasticity
from trace_analysis.findings.records import (
    Course,
    Crossing,
    Curve,
    Explanation,
    Findings,
    ForkTest,
    Point,
)
from trace_analysis.findings.skills import skill_findings
from trace_analysis.findings.stages import PATIENCE, Stage, stages_of
from trace_analysis.findings.timings import orders_of, timings_of
from trace_analysis.findings.tokens import token_losses
from trace_analysis.findings.troubles import troubles_of
from trace_analysis.store.results import Metrics, Series
from trace_analysis.store.stored_run import StoredRun

_NORMALISATION = "each series scaled to run from 0 at its minimum to 1 at its maximum"


def summarise(run: StoredRun) -> Findings:
    glossary = Glossary(run)
    stages, tokens = stages_of(run), token_losses(glossary)
    skills, on_skills = skill_findings(glossary)
    folders = {skill.name: skill.group for skill in skills}
    watched = with_causes(glossary, watch(glossary, folders))
    moments = moments_of(glossary, stages, watched)
    phases, unplaced = phases_of(glossary, moments, watched)
    explained = explanations(glossary, moments, tokens, folders)
    troubles = troubles_of(glossary, watched, skills)
    timings = timings_of(glossary, watched, skills, troubles)
    answers = answers_of(run)
    return Findings(
        stages={stage.name: stage.completion(run.metrics, run.steps_per_unit) for stage in stages},
        transitions=watched,
        crossing=crossing(run.metrics, glossary),
        plasticity=plasticity(run),
        loss=_loss(glossary),
        damaged=run.index.damaged,
        skipped=run.index.skipped,
        warnings=tuple(run.warnings),
        cautions=(*_cautions(glossary, stages), *on_skills),
        explanations=explained,
        token_groups=tokens.groups() if tokens else None,
        fork_tests=_fork_tests(run, explained),
        phases=phases,
        unplaced=unplaced,
        skills=skills,
        token_types=tokens.types() if tokens else None,
        troubles=troubles,
        timings=timings,
        orders=orders_of(glossary, timings, skills),
        inside=tuple(insides_of(glossary, skills)),
        fork_outcomes=fork_outcomes(run),
        explained=answers,
        parts=carrying_parts(answers),
        examples=teaching_examples(answers),
    )


def crossing(metrics: Metrics, glossary: Glossary) -> Crossing | None:
    """TRACE marks its phase shift where the curvature falls below the dimension."""
    curvature, dimension = glossary.main("curvature"), glossary.main("dimension")
    if not (curvature and dimension and {curvature, dimension} <= metrics.keys()):
        return None
    return Crossing(
        Curve(curvature, "curvature", "Curvature score"),
        Curve(dimension, "dimension", "Mean dimension"),
        *last_fall_below(metrics[curvature], metrics[dimension]),
        _NORMALISATION,
    )


def last_fall_below(falling: Series, rising: Series) -> tuple[float | None, int]:
    """Where the first passes below the second for good, if it does, and how often they cross."""
    steps = np.intersect1d(falling.steps, rising.steps)
    pair = np.stack([series.values[np.isin(series.steps, steps)] for series in (falling, rising)])
    steps, pair = steps[np.isfinite(pair).all(0)], pair[:, np.isfinite(pair).all(0)]
    if len(steps) < 2 or not np.ptp(pair, axis=1).all():
        return None, 0
    upper, lower = (pair - pair.min(1, keepdims=True)) / np.ptp(pair, axis=1, keepdims=True)
    lead = upper - lower
    flips = np.flatnonzero(np.diff(lead > 0))
    if not len(flips) or lead[-1] > 0:
        return None, len(flips)
    around = slice(flips[-1], flips[-1] + 2)
    return float(np.interp(0, -lead[around], steps[around])), len(flips)


def _loss(glossary: Glossary) -> Course | None:
    if glossary.loss is None:
        return None
    loss = glossary.run.metrics[glossary.loss]
    if not np.isfinite(loss.values).any():
        return None
    first, last, lowest = (
        Point(int(loss.steps[at]), float(loss.values[at]))
        for at in (0, -1, np.nanargmin(loss.values))
    )
    rose = last.value - lowest.value > 0.05 * abs(lowest.value) + 2 * np.nan_to_num(loss.errors[-1])
    return Course(glossary.scores[glossary.loss], first, last, lowest if rose else None)


def _fork_tests(run: StoredRun, explained: Sequence[Explanation]) -> tuple[ForkTest, ...]:
    """A head that was frozen as a control, but has a part in the finding, counts as a candidate."""
    tests = []
    for folder in run.folder.fork_tests():
        design, study = folder.design(), plasticity(StoredRun(folder))
        if design and study:
            before, after = design.span
            near = [x for x in explained if x.moment.before < after and before < x.moment.after]
            involved = set(design.candidates).union(*(one.involved for one in near))
            frozen = dict.fromkeys([*design.candidates, *design.controls])
            candidates = tuple(head for head in frozen if head in involved)
            controls = tuple(head for head in frozen if head not in involved)
            effects = tuple(study.effects)
            tests.append(ForkTest(before, after, candidates, controls, study.tolerance, effects))
    return tuple(sorted(tests, key=lambda test: test.after))


def _cautions(glossary: Glossary, stages: Sequence[Stage]) -> Iterator[str]:
    run = glossary.run
    yield from (text for _, text in sorted(run.index.damaged.items()))
    yield from run.warnings
    if run.progress and run.progress.status == "training":
        yield f"Training has not finished: it had reached step {run.progress.step:,}."
    if run.progress and run.progress.status == "diverged":
        yield (
            "Training stopped when the loss was no longer finite, after step "
            f"{run.progress.step:,}."
        )
    if run.manifest.config.get("mask") == "inverted":
        yield (
            "This is the inverted-mask control: the model sees the tokens that it is asked to "
            "predict."
        )
    yield from _leaks(glossary)
    yield from glossary.unmatched()
    for stage in stages:
        if stage.key(run.metrics) is None:
            yield f"The stage {stage.name} has no measurements, so it could not be timed."
        elif stage.is_lost(run.metrics, run.steps_per_unit):
            yield (
                f"The stage {stage.name} was complete, but holds at none of the last {PATIENCE} "
                "measurements."
            )
    yield from cautions_on_forks(run)


def _leaks(glossary: Glossary) -> Iterator[str]:
    """One for each metric. A model may pass the floor on its training data just by memorising."""
    metrics, leaking = glossary.run.metrics, set()
    for key in glossary.with_role("loss"):
        # The floor of all the examples says nothing of those with one label.
        floors = [metrics[x] for x in glossary.companions(key, "floor") if x.label == key.label]
        if not floors or key.split == "train" or key[:2] in leaking:
            continue
        loss = metrics[key]
        least = np.interp(loss.steps, floors[0].steps, floors[0].values)
        is_below = loss.values + 3 * np.nan_to_num(loss.errors) < least
        if is_below.any():
            leaking.add(key[:2])
            title = glossary.watched.get(key, key.path)
            text = f"{title} is below its floor, so the model is seeing its targets."
            if np.isnan(loss.errors[is_below]).all():
                text += " But it has no standard error, so a small gap may be chance."
            yield text
