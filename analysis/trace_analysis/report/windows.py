"""The plasticity section: each stage's delay against the time of freezing."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.findings.plasticity import averaged
from trace_analysis.findings.records import Fork, Plasticity
from trace_analysis.report import style
from trace_analysis.report.document import Document
from trace_analysis.report.style import Timeline

_CAPTION = (
    "How much later than in its unfrozen twin a stage was complete, when one layer was frozen from "
    "the time on the x axis. A bar is the 95% interval over replicates, and a point without one is "
    "untested or unbounded. A triangle is censored: in some fork the stage never came."
)
Studies = Mapping[str, Plasticity]


def _forks(study: Plasticity, stage: str, layer: str) -> list[Fork]:
    return [fork for fork in study.forks if fork.layer == layer and stage in fork.stages]


def _draw(axes: Axes, study: Plasticity, stage: str, layers: Sequence[str], time: Timeline) -> None:
    unit = time.steps_per_unit
    for index, layer in enumerate(layers):
        forks, look = _forks(study, stage, layer), style.line_style(index)
        x = np.array([fork.step - study.origin for fork in forks]) / unit
        y = np.array([fork.stages[stage].delay for fork in forks]) / unit
        censored = np.array([fork.stages[stage].censored for fork in forks], bool)
        axes.plot(x, y, **look, marker="o", markersize=3.5, markevery=(~censored).tolist())
        axes.plot(
            x[censored],
            y[censored],
            "^",
            color=look["color"],
            markerfacecolor="none",
            markersize=7 + 1.5 * index,
        )
        for found in study.effects:
            if (found.layer, found.stage) == (layer, stage):
                ends = [found.delay if end is None else end for end in (found.low, found.high)]
                at = (found.step - study.origin) / unit
                axes.plot([at, at], np.divide(ends, unit), "_-", color=look["color"], alpha=0.6)
    axes.axhline(study.tolerance / unit, color=style.GREY, linestyle="--", linewidth=0.9)
    axes.set_xlabel(style.wrapped(f"Freeze {time.unit}, from completion of {study.anchor}", 44))
    axes.set_ylabel(f"Delay ({time.unit}s)")


def _figure(
    studies: Studies, stages: Sequence[str], layers: Sequence[str], time: Timeline
) -> Figure:
    figure, grid = style.panel_grid(len(studies) * len(stages), columns=len(stages))
    for axes, (name, stage) in zip(grid, itertools.product(studies, stages), strict=True):
        _draw(axes, studies[name], stage, layers, time)
        axes.set_title(style.short(", ".join(filter(None, (stage, name))), 56))
    entries = {layer: Line2D([], [], **style.line_style(i)) for i, layer in enumerate(layers)}
    entries["tolerance"] = Line2D([], [], color=style.GREY, linestyle="--", linewidth=0.9)
    entries["censored"] = Line2D(
        [], [], color=style.GREY, marker="^", markerfacecolor="none", linestyle="none"
    )
    style.legend(figure, entries)
    return figure


def _rows(
    studies: Studies, stages: Sequence[str], layers: Sequence[str], time: Timeline
) -> Iterator[list[Any]]:
    for (name, study), stage, layer in itertools.product(studies.items(), stages, layers):
        if found := study.windows.get(stage, {}).get(layer):
            ends = [
                "none" if step is None else (step - study.origin) / time.steps_per_unit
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
                    *("" if step is None else step / time.steps_per_unit for step in steps),
                    found.replicates,
                    found.censored,
                    found.twins_censored,
                    found.verdict.replace("_", " ") if found.tested else "untested",
                ]


def add_windows(
    document: Document, studies: Studies, time: Timeline, title: str = "Plasticity windows"
) -> None:
    """`studies` are of one run, or of several seeds by name, which all timed the same stages."""
    if len(studies) > 1:
        studies = {"mean of seeds": averaged(list(studies.values())), **studies}
    first = next(iter(studies.values()))
    stages = list(dict.fromkeys(stage for s in studies.values() for stage in s.worth_showing))
    layers = list(dict.fromkeys(fork.layer for study in studies.values() for fork in study.forks))
    document.figure(title, functools.partial(_figure, studies, stages, layers, time), _CAPTION)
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
    )
