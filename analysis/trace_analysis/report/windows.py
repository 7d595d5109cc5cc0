"""The plasticity section: each stage's delay against the time of freezing."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trace_analysis.findings.plasticity import averaged
from trace_analysis.findings.records import Effect, Plasticity
from trace_analysis.report.cells import Shown
from trace_analysis.report.charts import DelayLine, DelayPanel, Delays, Estimate, Look, Timeline
from trace_analysis.report.document import Document

_CAPTION = (
    "How much later than in its unfrozen twin a stage was complete, when one layer was frozen from "
    "the time on the x axis. A bar is the 95% interval over replicates, and a point without one is "
    "untested or unbounded. A triangle is censored: in some fork the stage never came."
)
Studies = Mapping[str, Plasticity]


def _verdict(found: Effect) -> str:
    return found.verdict.replace("no_effect", "no delay") if found.tested else "untested"


def estimate(at: float, found: Effect, time: Timeline) -> Estimate:
    unit = time.steps_per_unit
    low, high = (None if end is None else end / unit for end in (found.low, found.high))
    return Estimate(at, found.delay / unit, low, high, bool(found.censored), _verdict(found))


def _estimates(study: Plasticity, stage: str, layer: str, time: Timeline) -> Iterator[Estimate]:
    """A mean over seeds has delays, and no effects with intervals."""
    effects = {e.step: e for e in study.effects if (e.layer, e.stage) == (layer, stage)}
    for fork in (fork for fork in study.forks if fork.layer == layer and stage in fork.stages):
        at, delay = time.in_units(fork.step - study.origin, fork.stages[stage].delay)
        if fork.step in effects:
            yield estimate(at, effects[fork.step], time)
        else:
            yield Estimate(at, delay, None, None, fork.stages[stage].censored)


def _chart(
    studies: Studies, stages: Sequence[str], layers: Sequence[str], time: Timeline
) -> Delays:
    panels = [
        DelayPanel(
            ", ".join(filter(None, (stage, name))),
            [
                DelayLine(layer, Look(index), list(_estimates(study, stage, layer, time)))
                for index, layer in enumerate(layers)
            ],
            study.tolerance / time.steps_per_unit,
        )
        for (name, study), stage in itertools.product(studies.items(), stages)
    ]
    label = f"Freeze {time.unit}, from completion of {next(iter(studies.values())).anchor}"
    return Delays(panels, time.unit, label, columns=len(stages))


def _rows(
    studies: Studies, stages: Sequence[str], layers: Sequence[str], time: Timeline
) -> Iterator[list[Any]]:
    for (name, study), stage, layer in itertools.product(studies.items(), stages, layers):
        if found := study.windows.get(stage, {}).get(layer):
            ends = [
                Shown("none", {}) if step is None else time.cell(step - study.origin)
                for step in (found.last_delayed, found.safe_from)
            ]
            yield [*[name] * (len(studies) > 1), stage, layer, *ends]


def _effect_rows(studies: Studies, stages: Sequence[str], time: Timeline) -> Iterator[list[Any]]:
    for name, study in studies.items():
        for found in study.effects:
            steps = found.step, found.delay, found.low, found.high
            if found.stage in stages:
                yield [
                    *[name] * (len(studies) > 1),
                    found.stage,
                    found.layer,
                    *map(time.cell, steps),
                    found.replicates,
                    found.censored,
                    found.twins_censored,
                    _verdict(found),
                ]


def add_windows(document: Document, studies: Studies, time: Timeline, title: str) -> None:
    """`studies` are of one run, or of several seeds by name, which all timed the same stages."""
    if len(studies) > 1:
        studies = {"mean of seeds": averaged(list(studies.values())), **studies}
    first = next(iter(studies.values()))
    stages = list(dict.fromkeys(stage for s in studies.values() for stage in s.worth_showing))
    layers = list(dict.fromkeys(fork.layer for study in studies.values() for fork in study.forks))
    document.figure(title, _chart(studies, stages, layers, time), _CAPTION)
    document.table(
        f"{title}, in {time.unit}s from completion of {first.anchor}",
        [
            *["run"] * (len(studies) > 1),
            "stage",
            "layer",
            "last freeze that delayed it",
            "no delay from",
        ],
        list(_rows(studies, stages, layers, time)),
    )
    columns = ["stage", "layer", "frozen from", "delay", "95% from", "to", "replicates"]
    document.table(
        f"{title}: each delay, in {time.unit}s",
        [*["run"] * (len(studies) > 1), *columns, "censored", "twins censored", "verdict"],
        list(_effect_rows(studies, stages, time)),
        folded=True,
    )
