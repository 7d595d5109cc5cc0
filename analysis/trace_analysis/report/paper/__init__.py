"""A document's figures in matplotlib, for papers: one function for each kind of chart."""

import io
from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trace_analysis.report.document import (
    GREY,
    SHADINGS,
    Chart,
    DelayLine,
    Delays,
    Estimate,
    Look,
    Panel,
    Picture,
)
from trace_analysis.report.paper import drawing
from trace_analysis.report.paper.drawing import Entries
from trace_analysis.report.words import number, plural
from trace_analysis.store.export import Outputs

_DPI, _MOST_PANELS, _SHADES_NAMED = 170, 100, 8


def save(picture: Picture, outputs: Outputs) -> None:
    """As PNG and PDF, in the report's own style."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with drawing.styled():
        figure = draw(picture.chart)
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is settled, and working it out again is slow
        figure.savefig(pdf, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    outputs.figure(picture.name, "png", png.getvalue())
    outputs.figure(picture.name, "pdf", pdf.getvalue())


def draw(chart: Chart | Delays) -> Figure:
    """Under the caller's `rcParams`. Of more panels than a sheet can hold, some are drawn."""
    with drawing.literal_text():
        if isinstance(chart, Delays):
            return _delays(chart)
        count = len(chart.panels)
        picks = np.linspace(0, count - 1, min(count, _MOST_PANELS)).round().astype(int)
        kinds = {"lines": _lines, "strips": _strips, "heatmap": _heatmap, "crossing": _crossing}
        figure = kinds[chart.kind](chart._replace(panels=[chart.panels[i] for i in picks]))
        if len(picks) < count:
            figure.suptitle(f"{len(picks)} of {count} panels, evenly spread; report.html has all")
        return figure


def _lines(chart: Chart) -> Figure:
    figure, grid = drawing.panel_grid(len(chart.panels))
    entries = _named_lines(chart)
    for axes, panel in zip(grid, chart.panels, strict=True):
        entries |= drawing.draw_panel(axes, panel)
        drawing.time_axis(axes, panel.time)
        axes.set(ylabel=drawing.wrapped(panel.y_label, 28), title=drawing.short(panel.title))
    return drawing.with_legend(figure, entries)


def _named_lines(chart: Chart) -> Entries:
    """Of shades, which run in order, a few are named. Grey lines share one entry."""
    looks = {line.name: line.look for panel in chart.panels for line in panel.values}
    named = [name for name, look in looks.items() if look != Look()]
    grey = len(looks) - len(named)
    if any(look.shade is not None for look in looks.values()):
        named = [named[round(i)] for i in np.linspace(0, len(named) - 1, _SHADES_NAMED)]
    entries = {name: Line2D([], [], **drawing.line_style(looks[name])) for name in named}
    if grey:
        entries[f"{grey} {plural('other', grey)}"] = Line2D([], [], color=GREY, alpha=0.3)
    return entries if len(looks) > 1 else {}


def _strips(chart: Chart) -> Figure:
    count, top = len(chart.panels), chart.panels[0]
    figure = drawing.new_figure(drawing.WIDTH, 0.9 + 0.5 * count, count)
    figure.get_layout_engine().set(h_pad=0.02, hspace=0)  # type: ignore[union-attr,call-arg]
    strips = figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0]
    entries: Entries = {}
    for axes, panel in zip(strips, chart.panels, strict=True):
        entries |= _strip(axes, panel)
    above: dict[str, Any] = {"transform": strips[0].get_xaxis_transform(), "ha": "center"}
    for at, names in top.time.reached.items():
        text = "\n".join(drawing.short(name, 40) for name in names)
        strips[0].text(at, 1.1, text, fontsize="small", **above)
        entries["stage complete"] = Line2D([], [], **drawing.guide(":"))
    for shading in (shading for shading in top.shadings if shading.label):
        middle = sum(top.time.in_units(shading.before, shading.after)) / 2
        strips[0].text(middle, 0.6, shading.label, fontweight="bold", **above)
    return drawing.with_legend(figure, entries)


def _strip(axes: Axes, panel: Panel) -> Entries:
    (line,) = panel.lines
    entries = drawing.draw_value(
        axes, line, panel, color=drawing.ink(), linewidth=drawing.thin(0.8)
    )
    for before, after, kind, _ in panel.shadings:
        colour, hatch = SHADINGS[kind]
        look: dict[str, Any] = {"facecolor": colour, "hatch": hatch, "edgecolor": "white"}
        look |= {"alpha": 0.25 if kind == "phase" else 0.5, "linewidth": 0}
        axes.axvspan(*panel.time.in_units(before, after), **look)
        entries[kind] = Patch(**look)
    drawing.time_axis(axes, panel.time, name_stages=False)
    axes.set_ylabel(drawing.wrapped(panel.y_label, 26), rotation=0, ha="right", va="center")
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.label_outer(remove_inner_ticks=True)
    if (finite := line.series.values[np.isfinite(line.series.values)]).size:
        ends = f"max {number(finite.max())}\nmin {number(finite.min())}"
        axes.text(1.01, 0.5, ends, size="small", color=GREY, va="center", transform=axes.transAxes)
    return entries


def _crossing(chart: Chart) -> Figure:
    """Each axis spans its own series, so the lines cross where the stated normalisation says."""
    count = len(chart.panels)
    figure, grid = drawing.panel_grid(count, chart.columns, 1.25 if count > 2 else 1)
    entries: Entries = {}
    for axes, panel in zip(grid, chart.panels, strict=True):
        twin: Any = axes.twinx()
        twin.grid(False)
        twin.spines["right"].set_visible(True)
        for line in panel.lines:
            side, look = twin if line.on_right else axes, drawing.line_style(line.look)
            entries[line.name] = Line2D([], [], **look)
            entries |= drawing.draw_value(side, line, panel)
            side.set_ylabel(line.name, color=look["color"])
            finite = line.series.values[np.isfinite(line.series.values)]
            if finite.size and (margin := 0.12 * np.ptp(finite)):
                side.set_ylim(finite.min() - margin, finite.max() + margin)
        drawing.time_axis(axes, panel.time)
        if panel.crossing is not None:
            at = panel.crossing / panel.time.steps_per_unit
            entries["crossing"] = axes.axvline(at, **drawing.guide("--", drawing.ink()))
        axes.set_title(drawing.wrapped(panel.title, 40))
    return drawing.with_legend(figure, entries)


def _heatmap(chart: Chart) -> Figure:
    figure, grid = drawing.panel_grid(len(chart.panels))
    values = np.concatenate([line.series.values for line in chart.lines])
    scale = colors.Normalize(np.nanmin(values, initial=1), np.nanmax(values, initial=0))
    if chart.panels[0].log_y and (positive := values[values > 0]).size:
        scale = colors.LogNorm(max(positive.min(), 1e-8 * positive.max()), positive.max())
    for axes, panel in zip(grid, chart.panels, strict=True):
        drawn = _heatmap_panel(axes, panel, scale)
    drawing.plain_ticks(figure.colorbar(drawn, ax=grid, label=chart.value_label).ax.yaxis)
    return figure


def _heatmap_panel(axes: Axes, panel: Panel, scale: colors.Normalize) -> Any:
    """On a logarithmic scale, the empty rows at either end are cut off."""
    rows, time = panel.values, panel.time
    steps = np.unique(np.concatenate([line.series.steps for line in rows]))
    image = np.full((len(rows), len(steps)), np.nan)
    for row, line in zip(image, rows, strict=True):
        row[np.searchsorted(steps, line.series.steps)] = line.series.values
    if panel.log_y and (used := np.flatnonzero((image > scale.vmin).any(1))).size:
        image, rows = image[used[0] : used[-1] + 1], rows[used[0] : used[-1] + 1]
    drawn = axes.imshow(image, origin="lower", aspect="auto", norm=scale, interpolation="none")
    names = [time.when(step) for step in steps], [line.name for line in rows]
    for axis, labels, most in zip((axes.xaxis, axes.yaxis), names, (5, 9), strict=True):
        at = np.unique(np.linspace(0, len(labels) - 1, most).round().astype(int))
        axis.set_ticks(at, [drawing.short(labels[i], 16) for i in at])
    axes.grid(False)
    xlabel = f"{time.unit.capitalize()} (a column for each checkpoint)"
    axes.set(xlabel=xlabel, ylabel=panel.y_label, title=drawing.short(panel.title))
    return drawn


def _delays(chart: Delays) -> Figure:
    delay = f"Delay ({chart.unit}s)"
    if chart.rows:
        figure = drawing.new_figure(6.4, 1 + 0.3 * len(chart.rows))
        axes, (panel,) = figure.subplots(), chart.panels
        for line in panel.lines:
            colour = drawing.line_style(line.look)["color"]
            for one in line.estimates:
                axes.plot(_ends(one), [one.at, one.at], color=colour)
                axes.plot(one.delay, one.at, ">" if one.censored else "o", color=colour)
        axes.set_yticks(range(len(chart.rows)), chart.rows)
        axes.axvline(panel.tolerance, **drawing.guide("--"))
        axes.set_xlabel(delay)
    else:
        figure, grid = drawing.panel_grid(len(chart.panels), chart.columns)
        for axes, panel in zip(grid, chart.panels, strict=True):
            for index, line in enumerate(panel.lines):
                _delays_over_time(axes, line, index)
            axes.axhline(panel.tolerance, **drawing.guide("--"))
            at_label = drawing.wrapped(chart.at_label, 44)
            axes.set(xlabel=at_label, ylabel=delay, title=drawing.short(panel.title, 56))
    lines = [line for panel in chart.panels for line in panel.lines]
    entries = {line.name: Line2D([], [], **drawing.line_style(line.look)) for line in lines}
    entries["tolerance"] = Line2D([], [], **drawing.guide("--"))
    if any(found.censored for line in lines for found in line.estimates):
        marker = ">" if chart.rows else "^"
        entries["censored"] = Line2D([], [], color=GREY, marker=marker, mfc="none", ls="none")
    return drawing.with_legend(figure, entries)


def _delays_over_time(axes: Axes, line: DelayLine, index: int) -> None:
    """Triangles differ in size by `index`, since those of several lines often coincide."""
    look, found = drawing.line_style(line.look), line.estimates
    x, y = np.array([one.at for one in found]), np.array([one.delay for one in found])
    censored, size = np.array([one.censored for one in found], bool), 7 + 1.5 * (index % 4)
    look |= {"marker": "o", "markersize": 3.5, "markevery": (~censored).tolist()}
    axes.plot(x, y, **look)
    axes.plot(x[censored], y[censored], "^", color=look["color"], mfc="none", markersize=size)
    for one in found:
        axes.plot([one.at, one.at], _ends(one), "_-", color=look["color"], alpha=0.6)


def _ends(found: Estimate) -> list[float]:
    return [found.delay if end is None else end for end in (found.low, found.high)]
