"""The findings of a run in plain sentences."""

from collections.abc import Iterator, Sequence

from trace_analysis.findings.change_points import MIN_FLANK
from trace_analysis.findings.records import Course, Findings, Plasticity, Watched
from trace_analysis.report.style import Timeline, number

_MAX_TRANSITIONS = 6


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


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
        yield f"Stages complete: {_listed(times)}."
    if missed := [name for name, step in stages.items() if step is None]:
        yield f"Not complete by the last measurement: {_listed(missed)}."


def _transitions(watched: Sequence[Watched], time: Timeline) -> Iterator[str]:
    largest = {s.title: max(s.changes, key=lambda c: abs(c.size)) for s in watched if s.changes}
    for title in sorted(list(largest)[:_MAX_TRANSITIONS], key=lambda title: largest[title].before):
        change = largest[title]
        yield (
            f"{title} {'rose' if change.size > 0 else 'fell'} from {number(change.value_before)} "
            f"to {number(change.value_after)} in a transition between {time.unit}s "
            f"{time.when(change.before)} and {time.when(change.after)}"
            + (", where its values are flagged." if change.flagged else ".")
        )
    if others := list(largest)[_MAX_TRANSITIONS:]:
        yield f"The timeline also shows transitions in: {_listed(others)}."
    if steady := [s.title for s in watched if not s.changes and s.points >= 2 * MIN_FLANK]:
        yield (
            f"No transition with {MIN_FLANK} checkpoints on each side stands out from drift and "
            f"noise in: {_listed(steady)}."
        )
    if few := [s.title for s in watched if s.points < 2 * MIN_FLANK]:
        yield f"Too few values (under {2 * MIN_FLANK}) to look for transitions in: {_listed(few)}."


def _windows(plasticity: Plasticity, time: Timeline) -> Iterator[str]:
    for stage, layers in plasticity.windows.items():
        late = [
            f"{layer} (as late as {time.unit} {time.when(window.last_delayed)})"
            for layer, window in layers.items()
            if window.last_delayed is not None
        ]
        if late:
            yield f"{stage} was delayed by freezing {_listed(late)}."
        elif stage != plasticity.anchor or len(plasticity.windows) == 1:
            yield f"No freeze delayed {stage} by more than the tolerance."


def sentences(findings: Findings, time: Timeline) -> list[str]:
    return [
        *([_course(findings.loss, time)] if findings.loss else ()),
        *_stages(findings.stages, time),
        *_transitions(findings.transitions, time),
        *(_windows(findings.plasticity, time) if findings.plasticity else ()),
    ]
