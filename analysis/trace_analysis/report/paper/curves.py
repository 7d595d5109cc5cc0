"""Each kind of `Chart` in matplotlib."""

from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trace_analysis.report.charts import COLOURS, Chart, Look, Panel
from trace_analysis.report.paper import style
from trace_analysis.report.paper.series import Entries, draw_panel, draw_value
from trace_analysis.report.words import number

_MOST_PANELS, _SHADES_NAMED = 100, 8
_SHADING: dict[str, Any] = {"alpha": 0.5, "edgecolor": "white", "linewidth": 0}
_SHADINGS: dict[str, dict[str, Any]] = {
    "phase": {"facecolor": COLOURS[4], "alpha": 0.25},
    "transition up": {"facecolor": COLOURS[4]},
    "transition down": {"facecolor": COLOURS[5], "hatch": "///"},
    "peak": {"facecolor": COLOURS[1], "hatch": "|||"},
    "trough": {"facecolor": COLOURS[0], "hatch": "---"},
    "onset": {"facecolor": COLOURS[2], "hatch": "..."},
    "spike": {"facecolor": COLOURS[3], "hatch": "xxx"},
}


def _named_lines(chart: Chart) -> Entries:
    """Of shades, which run in order, a few are named. Grey lines share one entry."""
    looks = {line.name: line.look for panel in chart.panels for line in panel.values}
    named = [name for name, look in looks.items() if look != Look()]
    grey = len(looks) - len(named)
    if any(look.shade is not None for look in looks.values()):
        named = [named[round(i)] for i in np.linspace(0, len(named) - 1, _SHADES_NAMED)]
    entries = {name: Line2D([], [], **style.line_style(looks[name])) for name in named}
    if grey:
        entries[f"{grey} other{'s' * (grey > 1)}"] = Line2D([], [], color=style.GREY, alpha=0.3)
    return entries if len(looks) > 1 else {}


def _lines(chart: Chart) -> Figure:
    figure, grid = style.panel_grid(len(chart.panels))
    entries = _named_lines(chart)
    for axes, panel in zip(grid, chart.panels, strict=True):
        entries |= draw_panel(axes, panel)
        style.time_axis(axes, panel.time)
        axes.set_ylabel(style.wrapped(panel.y_label, 28))
        axes.set_title(style.short(panel.title))
    style.legend(figure, entries)
    return figure


def _strip(axes: Axes, panel: Panel) -> Entries:
    (line,), per_unit = panel.lines, panel.time.steps_per_unit
    entries = draw_value(axes, line, panel, color=style.ink(), linewidth=style.thin(0.8))
    for shading in panel.shadings:
        look = _SHADING | _SHADINGS[shading.kind]
        axes.axvspan(shading.before / per_unit, shading.after / per_unit, **look)
        entries[shading.kind] = Patch(**look)
    style.time_axis(axes, panel.time, name_stages=False)
    axes.set_ylabel(style.wrapped(panel.y_label, 26), rotation=0, ha="right", va="center")
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.label_outer(remove_inner_ticks=True)
    if (finite := line.series.values[np.isfinite(line.series.values)]).size:
        extremes = f"max {number(finite.max())}\nmin {number(finite.min())}"
        where: dict[str, Any] = {"transform": axes.transAxes, "va": "center"}
        axes.text(1.01, 0.5, extremes, fontsize="small", color=style.GREY, **where)
    return entries


def _strips(chart: Chart) -> Figure:
    count, top = len(chart.panels), chart.panels[0]
    figure = style.new_figure(style.WIDTH, 0.9 + 0.5 * count, count)
    figure.get_layout_engine().set(h_pad=0.02, hspace=0)  # type: ignore[union-attr,call-arg]
    strips = figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0]
    entries: Entries = {}
    for axes, panel in zip(strips, chart.panels, strict=True):
        entries |= _strip(axes, panel)
    above: dict[str, Any] = {"transform": strips[0].get_xaxis_transform(), "ha": "center"}
    for at, names in style.stages_by_step(top.time).items():
        text = "\n".join(style.short(name, 40) for name in names)
        strips[0].text(at, 1.1, text, fontsize="small", **above)
        entries["stage complete"] = Line2D([], [], **style.stage_style())
    for shading in (shading for shading in top.shadings if shading.label):
        middle = sum(top.time.in_units(shading.before, shading.after)) / 2
        strips[0].text(middle, 0.6, shading.label, fontweight="bold", **above)
    style.legend(figure, entries)
    return figure


def _draw_crossing(axes: Axes, panel: Panel) -> Entries:
    """Each axis spans its own series, so the lines cross where the stated normalisation says."""
    twin = axes.twinx()
    twin.grid(False)
    twin.spines["right"].set_visible(True)
    entries: Entries = {}
    for line in panel.lines:
        side, look = twin if line.on_right else axes, style.line_style(line.look)
        entries[line.name] = Line2D([], [], **look)
        entries |= draw_value(side, line, panel)  # type: ignore[arg-type]
        side.set_ylabel(line.name, color=look["color"])
        finite = line.series.values[np.isfinite(line.series.values)]
        if finite.size and (margin := 0.12 * np.ptp(finite)):
            side.set_ylim(finite.min() - margin, finite.max() + margin)
    style.time_axis(axes, panel.time)
    if panel.crossing is not None:
        at = panel.crossing / panel.time.steps_per_unit
        entries["crossing"] = axes.axvline(at, color=style.ink(), lw=style.thin(), linestyle="--")
    return entries


def _crossing(chart: Chart) -> Figure:
    count = len(chart.panels)
    figure, grid = style.panel_grid(count, chart.columns, 1.25 if count > 2 else 1)
    entries: Entries = {}
    for axes, panel in zip(grid, chart.panels, strict=True):
        entries |= _draw_crossing(axes, panel)
        axes.set_title(style.wrapped(panel.title, 40))
    style.legend(figure, entries)
    return figure


def _draw_heatmap(axes: Axes, panel: Panel, scale: colors.Normalize) -> Any:
    """On a logarithmic scale, the empty rows at either end are cut off."""
    rows, time = panel.values, panel.time
    steps = np.unique(np.concatenate([line.series.steps for line in rows]))
    image = np.full((len(rows), len(steps)), np.nan)
    for row, line in zip(image, rows, strict=True):
        row[np.searchsorted(steps, line.series.steps)] = line.series.values
    used = np.flatnonzero((image > scale.vmin).any(1) if panel.log_y else np.ones(len(image)))
    shown = slice(used.min(), used.max() + 1) if used.size else slice(None)
    names = [time.when(step) for step in steps], [line.name for line in rows[shown]]
    drawn = axes.imshow(
        image[shown], origin="lower", aspect="auto", norm=scale, interpolation="none"
    )
    for axis, labels, most in zip((axes.xaxis, axes.yaxis), names, (5, 9), strict=True):
        at = np.unique(np.linspace(0, len(labels) - 1, most).round().astype(int))
        axis.set_ticks(at, [style.short(labels[i], 16) for i in at])
    axes.grid(False)
    xlabel = f"{time.unit.capitalize()} (a column for each checkpoint)"
    axes.set(xlabel=xlabel, ylabel=panel.y_label, title=style.short(panel.title))
    return drawn


def _heatmap(chart: Chart) -> Figure:
    figure, grid = style.panel_grid(len(chart.panels))
    values = np.concatenate([line.series.values for panel in chart.panels for line in panel.lines])
    if chart.panels[0].log_y and (positive := values[values > 0]).size:
        scale: colors.Normalize = colors.LogNorm(
            max(positive.min(), 1e-8 * positive.max()), positive.max()
        )
    else:
        scale = colors.Normalize(np.nanmin(values, initial=1), np.nanmax(values, initial=0))
    for axes, panel in zip(grid, chart.panels, strict=True):
        drawn = _draw_heatmap(axes, panel, scale)
    style.plain_ticks(figure.colorbar(drawn, ax=grid, label=chart.value_label).ax.yaxis)
    return figure


def figure_of(chart: Chart) -> Figure:
    """Of more panels than a sheet can hold, some are drawn, and the figure says so."""
    count, draw = len(chart.panels), {"lines": _lines, "strips": _strips, "heatmap": _heatmap}
    picks = np.linspace(0, count - 1, min(count, _MOST_PANELS)).round().astype(int)
    figure = draw.get(chart.kind, _crossing)(
        chart._replace(panels=[chart.panels[i] for i in picks])
    )
    if len(picks) < count:
        figure.suptitle(f"{len(picks)} of {count} panels, evenly spread; report.html has all")
    return figure
