"""The figures that set signals side by side: the timeline, and curvature against dimension."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trace_analysis.findings.summary import CURVATURE, DIMENSION
from trace_analysis.report import style
from trace_analysis.report.style import Timeline
from trace_analysis.store.metrics import Key, Metrics

_RISE, _FALL = style.COLOURS[4], style.COLOURS[5]


def timeline(metrics: Metrics, transitions: Sequence[dict[str, Any]], time: Timeline) -> Figure:
    """A strip for each watched series, on one time axis, with its transitions shaded."""
    figure = Figure(figsize=(style.WIDTH, 0.9 + 0.5 * len(transitions)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.02, hspace=0)  # type: ignore[union-attr,call-arg]
    strips = figure.subplots(len(transitions), 1, sharex=True, squeeze=False)[:, 0]
    entries: dict[str, Any] = {
        "transition up": Patch(color=_RISE, alpha=0.5),
        "transition down": Patch(facecolor=_FALL, edgecolor="white", alpha=0.5, hatch="///"),
    }
    for axes, found in zip(strips, transitions, strict=True):
        series = metrics[Key(*(found[field] for field in Key._fields))]
        entries |= style.draw_series(axes, series, time, color="black", linewidth=1.1)
        for change in found["changes"]:
            span = change["before"] / time.steps_per_unit, change["after"] / time.steps_per_unit
            look: dict[str, Any] = (
                {"facecolor": _RISE} if change["size"] > 0 else {"facecolor": _FALL, "hatch": "///"}
            )
            axes.axvspan(*span, alpha=0.5, edgecolor="white", linewidth=0, **look)
        style.time_axis(axes, time, name_stages=False)
        axes.set_ylabel(style.wrapped(found["title"], 26), rotation=0, ha="right", va="center")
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


def curvature_and_dimension(
    axes: Axes, metrics: Metrics, time: Timeline, crossing: float | None
) -> dict[str, Any]:
    """Each axis spans its own series, so the lines cross where the stated normalisation says."""
    twin = axes.twinx()
    twin.grid(False)
    twin.spines["right"].set_visible(True)
    entries: dict[str, Any] = {}
    for side, key, label, index in (
        (axes, CURVATURE, "Curvature score", 0),
        (twin, DIMENSION, "Mean dimension", 1),
    ):
        colour, values = style.COLOURS[index], metrics[key].values
        entries[label] = Line2D([], [], color=colour)
        entries |= style.draw_series(side, metrics[key], time, color=colour)  # type: ignore[arg-type]
        side.set_ylabel(label, color=colour)
        if (finite := values[np.isfinite(values)]).size and (margin := 0.12 * np.ptp(finite)):
            side.set_ylim(finite.min() - margin, finite.max() + margin)
    style.time_axis(axes, time)
    if crossing is not None:
        entries["crossing"] = axes.axvline(
            crossing / time.steps_per_unit, color="black", linewidth=0.8, linestyle="--"
        )
    return entries
