"""The figures that set signals side by side: the timeline, and two series that cross."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trace_analysis.findings.records import Crossing, Watched
from trace_analysis.report import style
from trace_analysis.report.style import Timeline
from trace_analysis.store.metrics import Metrics

_SHADING: dict[str, Any] = {"alpha": 0.5, "edgecolor": "white", "linewidth": 0}
_LOOKS: dict[str, dict[str, Any]] = {
    "transition up": {"facecolor": style.COLOURS[4]},
    "transition down": {"facecolor": style.COLOURS[5], "hatch": "///"},
    "peak": {"facecolor": style.COLOURS[1], "hatch": "|||"},
    "trough": {"facecolor": style.COLOURS[0], "hatch": "---"},
    "onset": {"facecolor": style.COLOURS[2], "hatch": "..."},
    "spike": {"facecolor": style.COLOURS[3], "hatch": "xxx"},
}


def timeline(metrics: Metrics, transitions: Sequence[Watched], time: Timeline) -> Figure:
    """A strip for each watched series, on one time axis, with its landmarks shaded."""
    figure = Figure(figsize=(style.WIDTH, 0.9 + 0.5 * len(transitions)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.02, hspace=0)  # type: ignore[union-attr,call-arg]
    strips = figure.subplots(len(transitions), 1, sharex=True, squeeze=False)[:, 0]
    entries: dict[str, Any] = {}
    for axes, found in zip(strips, transitions, strict=True):
        series = metrics[found.key]
        entries |= style.draw_series(axes, series, time, color="black", linewidth=1.1)
        for change in found.landmarks:
            span = change.before / time.steps_per_unit, change.after / time.steps_per_unit
            way = (" up" if change.size > 0 else " down") * (change.kind == "transition")
            look = _SHADING | _LOOKS[change.kind + way]
            axes.axvspan(*span, **look)
            entries[change.kind + way] = Patch(**look)
        style.time_axis(axes, time, name_stages=False)
        axes.set_ylabel(style.wrapped(found.title, 26), rotation=0, ha="right", va="center")
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
        axes.label_outer(remove_inner_ticks=True)
        if (finite := series.values[np.isfinite(series.values)]).size:
            extremes = f"max {style.number(finite.max())}\nmin {style.number(finite.min())}"
            axes.text(
                1.01,
                0.5,
                extremes,
                transform=axes.transAxes,
                va="center",
                fontsize=7,
                color=style.GREY,
            )
    for step in {step for step in time.stages.values() if step is not None}:
        names = "\n".join(style.short(name, 40) for name, at in time.stages.items() if at == step)
        strips[0].text(
            step / time.steps_per_unit,
            1.1,
            names,
            transform=strips[0].get_xaxis_transform(),
            ha="center",
            fontsize=8,
        )
        entries["stage complete"] = Line2D([], [], color=style.GREY, linewidth=0.8, linestyle=":")
    style.legend(figure, entries)
    return figure


class Panel(NamedTuple):
    crossing: Crossing
    metrics: Metrics
    time: Timeline
    title: str = ""


def _draw_crossing(
    axes: Axes, crossing: Crossing, metrics: Metrics, time: Timeline
) -> dict[str, Any]:
    """Each axis spans its own series, so the lines cross where the stated normalisation says."""
    twin = axes.twinx()
    twin.grid(False)
    twin.spines["right"].set_visible(True)
    entries: dict[str, Any] = {}
    for index, (side, curve) in enumerate(((axes, crossing.falling), (twin, crossing.rising))):
        key, label = curve.key, curve.label
        colour, values = style.COLOURS[index], metrics[key].values
        entries[label] = Line2D([], [], color=colour)
        entries |= style.draw_series(side, metrics[key], time, color=colour)  # type: ignore[arg-type]
        side.set_ylabel(label, color=colour)
        if (finite := values[np.isfinite(values)]).size and (margin := 0.12 * np.ptp(finite)):
            side.set_ylim(finite.min() - margin, finite.max() + margin)
    style.time_axis(axes, time)
    if crossing.step is not None:
        entries["crossing"] = axes.axvline(
            crossing.step / time.steps_per_unit, color="black", linewidth=0.8, linestyle="--"
        )
    return entries


def crossings(panels: Sequence[Panel], columns: int = 0) -> Figure:
    figure, grid = style.panel_grid(len(panels), columns)
    figure.set_figwidth(figure.get_figwidth() * (1.25 if len(panels) > 2 else 1))
    entries: dict[str, Any] = {}
    for axes, panel in zip(grid, panels, strict=True):
        entries |= _draw_crossing(axes, panel.crossing, panel.metrics, panel.time)
        axes.set_title(style.wrapped(panel.title, 40))
    style.legend(figure, entries)
    return figure
