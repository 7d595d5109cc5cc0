"""What freezing did, in matplotlib."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.report.charts import DelayLine, Delays, Estimate
from trace_analysis.report.paper import style


def _ends(found: Estimate) -> list[float]:
    return [found.delay if end is None else end for end in (found.low, found.high)]


def _over_time(axes: Axes, line: DelayLine, index: int) -> None:
    look, found = style.line_style(line.look), line.estimates
    x, y = np.array([one.at for one in found]), np.array([one.delay for one in found])
    censored = np.array([one.censored for one in found], bool)
    look |= {"marker": "o", "markersize": 3.5, "markevery": (~censored).tolist()}
    axes.plot(x, y, **look)
    hollow: dict[str, Any] = {"markerfacecolor": "none", "markersize": 7 + 1.5 * (index % 4)}
    axes.plot(x[censored], y[censored], "^", color=look["color"], **hollow)
    for one in found:
        axes.plot([one.at, one.at], _ends(one), "_-", color=look["color"], alpha=0.6)


def _in_rows(axes: Axes, line: DelayLine) -> None:
    colour = style.line_style(line.look)["color"]
    for one in line.estimates:
        axes.plot(_ends(one), [one.at, one.at], color=colour)
        axes.plot(one.delay, one.at, ">" if one.censored else "o", color=colour)


def figure_of(chart: Delays) -> Figure:
    dashed: dict[str, Any] = {"color": style.GREY, "linestyle": "--", "linewidth": style.thin()}
    if chart.rows:
        figure = style.new_figure(6.4, 1 + 0.3 * len(chart.rows))
        grid = [figure.subplots()]
    else:
        figure, grid = style.panel_grid(len(chart.panels), chart.columns)
    for axes, panel in zip(grid, chart.panels, strict=True):
        axes.set_title(style.short(panel.title, 56))
        if chart.rows:
            for line in panel.lines:
                _in_rows(axes, line)
            axes.set_yticks(range(len(chart.rows)), chart.rows)
            axes.axvline(panel.tolerance, **dashed)
            axes.set_xlabel(f"Delay ({chart.unit}s)")
        else:
            for index, line in enumerate(panel.lines):
                _over_time(axes, line, index)
            axes.axhline(panel.tolerance, **dashed)
            axes.set(xlabel=style.wrapped(chart.at_label, 44), ylabel=f"Delay ({chart.unit}s)")
    lines = [line for panel in chart.panels for line in panel.lines]
    entries = {line.name: Line2D([], [], **style.line_style(line.look)) for line in lines}
    entries["tolerance"] = Line2D([], [], **dashed)
    if any(found.censored for line in lines for found in line.estimates):
        marker: dict[str, Any] = {"marker": ">" if chart.rows else "^", "linestyle": "none"}
        entries["censored"] = Line2D([], [], color=style.GREY, markerfacecolor="none", **marker)
    style.legend(figure, entries)
    return figure
