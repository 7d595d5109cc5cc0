"""How a run ended, its stages and its freezing study, in plain sentences."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.records import Course, Effect, Findings, Plasticity
from trace_analysis.findings.stages import PATIENCE
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Claim, Link
from trace_analysis.report.plots import cell
from trace_analysis.report.words import listed, number, numbers
from trace_analysis.store.metrics import Key, Metrics

WINDOWS = "Plasticity windows"
_WHAT_FORKS_ARE = (
    "A fork trains on from a saved state with one part frozen, and its delay is counted from an "
    "unfrozen twin's time."
)


def _went(course: Course) -> str:
    return "from {} to {}".format(*numbers([course.first.value, course.last.value]))


def scores(courses: Sequence[Course], time: Timeline, unless: Sequence[str]) -> Iterator[Claim]:
    """How the loss and accuracy went across a phase, but for those whose title is in `unless`."""
    if own := [course for course in courses if course.title not in unless]:
        span = time.span(own[0].first.step, own[0].last.step)
        went = listed(
            [f"{course.title[0].lower() + course.title[1:]} went {_went(course)}" for course in own]
        )
        yield Claim(f"Between {span}, {went}.")


def _ends(metrics: Metrics, titles: Mapping[Key, str]) -> Iterator[str]:
    for key, title in titles.items():
        if (series := metrics.get(key)) is not None:
            first = number(series.values[0]) + " †" * (series.steps[0] in series.notes)
            went = f"went from {first} to" if len(series.steps) > 1 else "is"
            yield f"{title} {went} {cell(metrics, key)}."
            if note := series.notes.get(series.steps[-1]) or series.notes.get(series.steps[0]):
                yield f"({'† ' * (not note.startswith('undefined'))}{note}.)"


def outcome(
    metrics: Metrics, titles: Mapping[Key, str], findings: Findings, time: Timeline
) -> Iterator[Claim]:
    said = list(_ends(metrics, titles))
    if findings.loss and (lowest := findings.loss.lowest):
        at = f"{time.unit} {time.when(lowest.step)}"
        said.append(f"The loss was lowest, at {number(lowest.value)}, at {at}.")
    if (floor := metrics.get(roles.LOSS_FLOOR)) and np.isfinite(floor.values[-1]):
        said.append(f"A perfect model's loss is {number(floor.values[-1])}.")
    if said:
        yield Claim(" ".join(said), [Link("figure", roles.LOSS)])
    yield from map(Claim, _stages(findings.stages, time))


def _stages(stages: dict[str, int | None], time: Timeline) -> Iterator[str]:
    reached = sorted((step, name) for name, step in stages.items() if step is not None)
    if reached:
        times = [f"{name} at {time.unit} {time.when(step)}" for step, name in reached]
        yield f"Stages complete: {listed(times)}."
    if missed := [name for name, step in stages.items() if step is None]:
        yield (
            f"Not complete by the last measurement: {listed(missed)}. A stage must hold at "
            f"{PATIENCE} measurements in a row."
        )


def size_of_delay(found: Effect, time: Timeline) -> str:
    """A fork that never completed the stage bounds the delay from below, and such a twin above."""
    if found.censored and found.twins_censored:
        return "of unknown size, since some forks and some twins never got there"
    bound = "at least " if found.censored else "at most " if found.twins_censored else ""
    size = f"{bound}{time.when(found.delay)} {time.unit}s"
    if found.low is not None:
        high = "or more" if found.high is None else f"to {time.when(found.high)}"
        return f"{size}, 95% interval {time.when(found.low)} {high}"
    return size if found.high is None else f"{size}, 95% interval {time.when(found.high)} or less"


def _delay(found: Effect, time: Timeline) -> str:
    return f"{found.layer} from {time.unit} {time.when(found.step)} ({size_of_delay(found, time)})"


def _effects(
    stage: str, effects: Sequence[Effect], tolerance: float, time: Timeline
) -> Iterator[str]:
    """Of each layer, the latest freeze that delayed the stage."""
    tested = [found for found in effects if found.tested]
    if late := {e.layer: _delay(e, time) for e in tested if e.verdict == "delayed"}:
        yield f"{stage} was delayed by freezing {listed(list(late.values()))}."
    if harmless := [found for found in tested if found.verdict == "no_effect"]:
        earliest = [
            f"{layer} from {time.unit} "
            + time.when(min(found.step for found in harmless if found.layer == layer))
            for layer in dict.fromkeys(found.layer for found in harmless)
        ]
        yield (
            f"In {len(harmless)} of {len(tested)} tested freezes, any delay of {stage} is within "
            f"the tolerance of {time.when(tolerance)} {time.unit}s. Each layer's earliest such "
            f"freeze: {listed(earliest)}."
        )
    if doubtful := [found for found in tested if found.verdict == "unresolved"]:
        cut_short = any(found.censored or found.twins_censored for found in doubtful)
        yield (
            f"In {len(doubtful)} of {len(tested)} tested freezes, the effect on {stage} is "
            "unresolved. Add replicates"
            + ", or let the run and its forks go on for longer" * cut_short
            + "."
        )
    if single := [found for found in effects if not found.tested]:
        seen = {e.layer: _delay(e, time) for e in single if e.censored or e.delay > tolerance}
        what = f"came later after freezing {listed(list(seen.values()))}" if seen else ""
        yield (
            f"Untested, with one fork each: {stage} {what or 'came within the tolerance'}. One "
            "fork cannot tell a delay from luck; freeze with 3 or more replicates."
        )


def _came_too_late(found: Effect, study: Plasticity) -> bool:
    """A freeze just after a stage can still undo it, since a stage must hold for a while."""
    complete = study.control[found.stage]
    return complete is not None and found.step >= complete and not (found.delay or found.censored)


def effects_on(stage: str, study: Plasticity, time: Timeline) -> Iterator[Claim]:
    if stage not in study.worth_showing:
        return
    effects = [found for found in study.effects if found.stage == stage]
    in_time = [found for found in effects if not _came_too_late(found, study)]
    texts = list(_effects(stage, in_time, study.tolerance, time))
    if late := len(effects) - len(in_time):
        texts.append(
            f"{stage} was already complete at {late} of the {len(effects)} freezes. A freeze that "
            "late cannot show what it needed."
        )
    for index, text in enumerate(texts):
        yield Claim(text, [Link("figure", to=WINDOWS)], _WHAT_FORKS_ARE * (index == 0))
