"""The plasticity section: each stage's delay against the time of freezing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trace_analysis.findings.plasticity import averaged, window
from trace_analysis.report import style
from trace_analysis.report.page import Page
from trace_analysis.report.style import Timeline

_CAPTION = (
    "How much later than in the control a stage was complete, when one layer was frozen from the "
    "time on the x axis. A triangle is censored: the stage never came, so the delay is "
    "at least that."
)


def _draw(
    axes: Axes, study: dict[str, Any], stage: str, layers: Sequence[str], time: Timeline
) -> None:
    origin, unit = study["control"][study["anchor"]] or 0, time.steps_per_unit
    for index, layer in enumerate(layers):
        forks = [
            fork for fork in study["forks"] if fork["layer"] == layer and stage in fork["stages"]
        ]
        x = np.array([fork["step"] - origin for fork in forks]) / unit
        y = np.array([fork["stages"][stage]["delay"] for fork in forks]) / unit
        censored = np.array([fork["stages"][stage]["censored"] for fork in forks], bool)
        look = style.line_style(index)
        axes.plot(x, y, **look, marker="o", markersize=3.5, markevery=(~censored).tolist())
        axes.plot(
            x[censored],
            y[censored],
            "^",
            color=look["color"],
            markerfacecolor="none",
            markersize=7 + 1.5 * index,
        )
    axes.axhline(study["tolerance"] / unit, color=style.GREY, linestyle="--", linewidth=0.9)
    axes.set_xlabel(style.wrapped(f"Freeze {time.unit}, from completion of {study['anchor']}", 44))
    axes.set_ylabel(f"Delay ({time.unit}s)")


def add_windows(
    page: Page,
    studies: Mapping[str, dict[str, Any]],
    time: Timeline,
    title: str = "Plasticity windows",
) -> None:
    """`studies` are the plasticity findings of one run, or of several seeds by name."""
    if len(studies) > 1:
        studies = {"mean of seeds": averaged(list(studies.values())), **studies}
    first = next(iter(studies.values()))
    stages = [s for s in first["control"] if s != first["anchor"]] or [first["anchor"]]
    layers = list(
        dict.fromkeys(fork["layer"] for study in studies.values() for fork in study["forks"])
    )
    figure, grid = style.panel_grid(len(studies) * len(stages), columns=len(stages))
    rows = []
    for axes, (name, stage) in zip(grid, ((n, s) for n in studies for s in stages), strict=True):
        study = studies[name]
        _draw(axes, study, stage, layers, time)
        axes.set_title(style.short(", ".join(filter(None, (stage, name))), 56))
        for layer in layers:
            if forks := [f for f in study["forks"] if f["layer"] == layer and stage in f["stages"]]:
                origin = study["control"][study["anchor"]] or 0
                ends = window(forks, stage, study["tolerance"]).values()
                rows.append(
                    [
                        name,
                        stage,
                        layer,
                        *(
                            "none" if e is None else (e - origin) / time.steps_per_unit
                            for e in ends
                        ),
                    ]
                )
    entries = {layer: Line2D([], [], **style.line_style(i)) for i, layer in enumerate(layers)}
    entries["tolerance"] = Line2D([], [], color=style.GREY, linestyle="--", linewidth=0.9)
    entries["censored"] = Line2D(
        [], [], color=style.GREY, marker="^", markerfacecolor="none", linestyle="none"
    )
    style.legend(figure, entries)
    page.figure(title, figure, _CAPTION)
    header = ["run", "stage", "layer", "last freeze that delayed it", "no delay from"]
    skip = int(len(studies) == 1)
    page.table(
        f"{title}, in {time.unit}s from completion of {first['anchor']}",
        header[skip:],
        [r[skip:] for r in rows],
    )
