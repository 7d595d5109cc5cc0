"""What forks showed: as sentences, as charts of their delays, and as tables.

A study forks a run at several times and times its stages. All that is known here of what a fork
changed is its description, a phrase that reads after "with", such as "layer_0 frozen" or "the
learning rate × 0.5". A test, which `explain` runs, freezes heads before one transition.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from trace_analysis.findings.plasticity import averaged
from trace_analysis.findings.records import Effect, Findings, ForkTest, Phase, Plasticity
from trace_analysis.findings.stages import stage_in_words
from trace_analysis.report.document import (
    Block,
    Claim,
    DelayLine,
    DelayPanel,
    Delays,
    Estimate,
    Link,
    Look,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.report.words import Cell, listed
from trace_jax.settings import JOINED

WINDOWS = "Plasticity windows"
Descriptions = Mapping[str, str]  # by a fork's short name, which is an effect's `layer`
Studies = Mapping[str, Plasticity]  # by the name of the run

_WHAT_FORKS_ARE = (
    "A fork trains on from a saved state with one thing changed. Its delay is counted from the "
    "time of a twin, in which nothing is changed."
)
_STUDY_CAPTION = (
    "How much later than in its unchanged twin a stage was complete, in a fork that began at the "
    "time on the x axis. Below 0 it came sooner. A bar is the 95% interval over replicates, and a "
    "point without one is untested or unbounded. A triangle is censored: in some fork the stage "
    "never came."
)
_TEST_CAPTION = (
    "How much later the transition came than in an unfrozen twin. A bar is the 95% interval over "
    "replicates, and an arrow is a lower bound. The dashed line is the delay that does not count."
)
_NO_CONTROLS = (
    "There are no controls: every other head has a part in the finding, or shares weights with one "
    "that has. So nothing shows how much freezing just any head would delay it."
)


def claims(
    findings: Findings,
    described: Descriptions,
    time: Timeline,
    phase: Phase | None = None,
    windows: str = WINDOWS,
) -> Iterator[Claim]:
    """What forks did to a phase, or to anything. `windows` is the title of the study's figure."""
    tests, study = list(findings.fork_tests), findings.plasticity
    stages = study.worth_showing if study else []
    if phase:
        spans = {(found.before, found.after) for found in phase.evidence}
        tests = [test for test in tests if (test.before, test.after) in spans]
        stages = [e.title for e in phase.evidence if e.kind == "stage" and e.title in stages]
    for test in tests:
        yield from _test_claims(test, time)
    for stage in stages:
        assert study is not None
        for index, text in enumerate(effects_on(stage, study, described, time)):
            yield Claim(text, [Link("figure", to=windows)], "" if index else _WHAT_FORKS_ARE)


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


def _of_twin(found: Effect) -> Effect:
    """The twin's delay behind the fork, which is how much sooner the fork was."""
    return dataclasses.replace(
        found,
        delay=0 - found.delay,  # where `-` alone could give -0
        low=None if found.high is None else 0 - found.high,
        high=None if found.low is None else 0 - found.low,
        censored=found.twins_censored,
        twins_censored=found.censored,
    )


def verdict_of_delay(found: Effect) -> str:
    return found.verdict.replace("no_effect", "no delay") if found.tested else "untested"


def _estimate(at: float, found: Effect, time: Timeline) -> Estimate:
    unit, text = time.steps_per_unit, f"{size_of_delay(found, time)} ({verdict_of_delay(found)})"
    low, high = (None if end is None else end / unit for end in (found.low, found.high))
    return Estimate(at, found.delay / unit, low, high, bool(found.censored), text)


# A study.


def effects_on(
    stage: str, study: Plasticity, described: Descriptions, time: Timeline
) -> Iterator[str]:
    """Of each intervention it names the latest fork that moved the stage."""

    def named(found: Effect) -> str:
        return f"with {described[found.layer]} from {time.at(found.step)}"

    def latest(effects: Sequence[Effect]) -> str:
        sized = {e.layer: f"{named(e)} ({size_of_delay(e, time)})" for e in effects}
        return listed(list(sized.values()))

    name = stage_in_words(stage)
    every = [found for found in study.effects if found.stage == stage]
    effects = [found for found in every if not _came_too_late(found, study)]
    tested = [found for found in effects if found.tested]
    if late := [found for found in tested if found.verdict == "delayed"]:
        yield f"{name} was delayed {latest(late)}."
    if early := [_of_twin(found) for found in tested if found.verdict == "hastened"]:
        yield f"{name} came sooner {latest(early)}."
    if harmless := [found for found in tested if found.verdict == "no_effect"]:
        earliest: dict[str, str] = {}
        for found in harmless:
            earliest.setdefault(found.layer, named(found))
        yield (
            f"In {len(harmless)} of {len(tested)} tested forks, any delay of {name} is within "
            f"the tolerance of {time.when(study.tolerance)} {time.unit}s. The earliest such fork "
            f"of each kind: {listed(list(earliest.values()))}."
        )
    if doubtful := [found for found in tested if found.verdict == "unresolved"]:
        remedy = "Add replicates"
        if any(found.censored or found.twins_censored for found in doubtful):
            remedy += ", or let the run and its forks go on for longer"
        count = f"{len(doubtful)} of {len(tested)}"
        yield f"In {count} tested forks, the effect on {name} is unresolved. {remedy}."
    if single := [found for found in effects if not found.tested]:
        late = [found for found in single if found.seems_late(study.tolerance)]
        twins = [_of_twin(found) for found in single if found not in late]
        ways = {"later": late, "sooner": [x for x in twins if x.seems_late(study.tolerance)]}
        came = ", and ".join(f"{way} {latest(own)}" for way, own in ways.items() if own)
        yield (
            f"Untested, with one fork each: {name} came {came or 'within the tolerance'}. One "
            "fork cannot tell an effect from luck; use 3 or more replicates."
        )
    if len(effects) < len(every):
        yield (
            f"{name} was already complete at {len(every) - len(effects)} of the {len(every)} "
            "forks. A fork that late cannot show what it needed."
        )


def _came_too_late(found: Effect, study: Plasticity) -> bool:
    """A fork just after a stage can still undo it, since a stage must hold for a while."""
    complete = study.control[found.stage]
    return complete is not None and found.step >= complete and not (found.delay or found.censored)


def study_blocks(
    studies: Studies, described: Descriptions, time: Timeline, title: str = WINDOWS
) -> Iterator[Block]:
    """`studies` are of one run, or of several seeds, which all timed the same stages."""
    if len(studies) > 1:
        studies = {"mean of seeds": averaged(list(studies.values())), **studies}
    stages = list(dict.fromkeys(stage for s in studies.values() for stage in s.worth_showing))
    forks = {
        fork.layer: Cell(described[fork.layer], {"": fork.layer, "in words": described[fork.layer]})
        for study in studies.values()
        for fork in study.forks
    }
    panels, windows, delays = [], [], []
    for (run, study), stage in itertools.product(studies.items(), stages):
        lines = [
            DelayLine(described[name], Look(index), list(_estimates(study, stage, name, time)))
            for index, name in enumerate(forks)
        ]
        tolerance = study.tolerance / time.steps_per_unit
        panels.append(
            DelayPanel(", ".join(filter(None, [stage_in_words(stage), run])), lines, tolerance)
        )
        for name, window in study.windows.get(stage, {}).items():
            ends = [
                Cell("none", {}) if step is None else time.cell(step - study.origin)
                for step in (window.last_delayed, window.safe_from)
            ]
            windows.append([run, stage, forks[name], *ends])
    for run, study in studies.items():
        for found in (found for found in study.effects if found.stage in stages):
            times = map(time.cell, (found.step, found.delay, found.low, found.high))
            counts = found.replicates, found.censored, found.twins_censored
            delays.append(
                [run, found.stage, forks[found.layer], *times, *counts, verdict_of_delay(found)]
            )

    def table(title: str, columns: list[str], rows: Sequence[list], folded: bool) -> Table:
        header, first = ["run", "stage", "fork", *columns], 0 if len(studies) > 1 else 1
        return Table(title, header[first:], [row[first:] for row in rows], folded)

    since = f"from completion of {next(iter(studies.values())).anchor}"
    label = f"{time.unit.capitalize()} of the fork, {since}"
    yield Picture(title, Delays(panels, time.unit, label, columns=len(stages)), _STUDY_CAPTION)
    columns = ["last fork that delayed it", "no delay from"]
    yield table(f"{title}, in {time.unit}s {since}", columns, windows, folded=False)
    columns = ["from", "delay", "95% from", "to", "replicates", "censored", "twins censored"]
    yield table(f"{title}: each delay, in {time.unit}s", [*columns, "verdict"], delays, folded=True)


def _estimates(study: Plasticity, stage: str, name: str, time: Timeline) -> Iterator[Estimate]:
    """A mean over seeds has delays, and no effects with intervals."""
    effects = {e.step: e for e in study.effects if (e.layer, e.stage) == (name, stage)}
    for fork in (fork for fork in study.forks if fork.layer == name and stage in fork.stages):
        mean = fork.stages[stage]
        at, delay = time.in_units(fork.step - study.origin, mean.delay)
        if fork.step in effects:
            yield _estimate(at, effects[fork.step], time)
        else:
            text = f"{'at least ' if mean.censored else ''}{time.when(mean.delay)} {time.unit}s"
            yield Estimate(at, delay, None, None, mean.censored, text)


# A test of heads.


def _test_title(test: ForkTest, time: Timeline) -> str:
    return f"Freezing before the transition between {time.span(test.before, test.after)}"


def _side(test: ForkTest, found: Effect) -> str:
    return "control" if set(found.layer.split(JOINED)) <= set(test.controls) else "candidate"


def _frozen(found: Effect) -> str:
    parts = found.layer.split(JOINED)
    return f"{listed(parts)} together" if len(parts) > 1 else found.layer


def _verdicts(effects: Sequence[Effect], time: Timeline) -> Iterator[str]:
    late = [e for e in effects if e.verdict == "delayed"]
    for found in sorted(late, key=lambda found: -found.delay):
        yield f"freezing {_frozen(found)} delays it ({size_of_delay(found, time)})"
    if harmless := [_frozen(e) for e in effects if e.verdict == "no_effect"]:
        yield f"freezing {' or '.join(harmless)} does not delay it"
    for found in (_of_twin(e) for e in effects if e.verdict == "hastened"):
        yield f"freezing {_frozen(found)} brings it sooner ({size_of_delay(found, time)})"
    for found in (e for e in effects if e.verdict == "unresolved"):
        yield f"freezing {_frozen(found)} is unresolved ({size_of_delay(found, time)})"


def _test_claims(test: ForkTest, time: Timeline) -> Iterator[Claim]:
    link = Link("figure", to=_test_title(test, time))
    for step in dict.fromkeys(found.step for found in test.effects):
        effects = [found for found in test.effects if found.step == step]
        yield Claim(
            f"Forks at {time.at(step)} tested the transition between "
            f"{time.span(test.before, test.after)}, timed as {stage_in_words(effects[0].stage)}.",
            [link],
            "A fork trains on with one part frozen. Its delay, against an unfrozen twin, counts if "
            f"it is surely over {time.when(test.tolerance)} {time.unit}s. The candidates are "
            "heads that may have a part in the transition, and the controls have none in the "
            "finding.",
        )
        for side in ("candidate", "control"):
            if own := [found for found in effects if _side(test, found) == side]:
                text = f"Of the {side}s, {'; '.join(_verdicts(own, time))}."
                if side == "control" and any(found.verdict == "delayed" for found in own):
                    text += " So the controls matter too: compare the sizes."
                yield Claim(text)
        if not test.controls:
            yield Claim(_NO_CONTROLS, [link])


def blocks_of_test(test: ForkTest, time: Timeline) -> Iterator[Block]:
    effects = sorted(test.effects, key=lambda e: (_side(test, e) == "candidate", e.delay))
    lines = []
    for side, look in (("candidate", Look(1)), ("control", Look())):
        if own := [_estimate(i, e, time) for i, e in enumerate(effects) if _side(test, e) == side]:
            lines.append(DelayLine(side, look, own))
    title = _test_title(test, time)
    panel = DelayPanel("", lines, test.tolerance / time.steps_per_unit)
    names = [f"{found.layer} from {time.when(found.step)}" for found in effects]
    yield Picture(title, Delays([panel], time.unit, rows=names), _TEST_CAPTION)
    rows = []
    for found in test.effects:
        times = map(time.cell, (found.step, found.delay, found.low, found.high))
        outcome = found.replicates, found.censored, found.verdict.replace("_", " ")
        rows.append([found.layer, _side(test, found), *times, *outcome])
    header = ["frozen", "as", "from", "delay", "95% from", "to", "replicates", "censored"]
    yield Table(f"{title}: each delay", [*header, "verdict"], rows, folded=True)
