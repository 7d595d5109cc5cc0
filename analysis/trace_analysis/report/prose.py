"""The findings of a run in plain sentences."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings.records import Course, Effect, Findings, Plasticity
from trace_analysis.report import landmark_prose
from trace_analysis.report.style import Timeline, listed, number


def _course(course: Course, time: Timeline) -> str:
    text = (
        f"{course.title} went from {number(course.first.value)} to {number(course.last.value)} "
        f"between {time.unit}s {time.when(course.first.step)} and {time.when(course.last.step)}."
    )
    if lowest := course.lowest:
        text += (
            f" It was lowest, at {number(lowest.value)}, at {time.unit} {time.when(lowest.step)}."
        )
    return text


def _stages(stages: dict[str, int | None], time: Timeline) -> Iterator[str]:
    reached = sorted((step, name) for name, step in stages.items() if step is not None)
    if reached:
        times = [f"{name} at {time.unit} {time.when(step)}" for step, name in reached]
        yield f"Stages complete: {listed(times)}."
    if missed := [name for name, step in stages.items() if step is None]:
        yield f"Not complete by the last measurement: {listed(missed)}."


def size_of_delay(found: Effect, time: Timeline) -> str:
    size = f"{'at least ' * bool(found.censored)}{time.when(found.delay)} {time.unit}s"
    if found.low is not None:
        high = "or more" if found.high is None else f"to {time.when(found.high)}"
        size += f", 95% interval {time.when(found.low)} {high}"
    return size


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
        yield (
            f"In {len(harmless)} of {len(tested)} tested freezes, any delay of {stage} is within "
            f"the tolerance of {time.when(tolerance)} {time.unit}s."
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


def _windows(plasticity: Plasticity, time: Timeline) -> Iterator[str]:
    for stage in plasticity.worth_showing:
        effects = [found for found in plasticity.effects if found.stage == stage]
        yield from _effects(stage, effects, plasticity.tolerance, time)


def sentences(findings: Findings, time: Timeline) -> list[str]:
    return [
        *([_course(findings.loss, time)] if findings.loss else ()),
        *_stages(findings.stages, time),
        *landmark_prose.sentences(findings.transitions, time),
        *(_windows(findings.plasticity, time) if findings.plasticity else ()),
    ]
