"""One panel's lines in matplotlib, with their bands and marks."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from trace_analysis.report.charts import Line, Look, Panel
from trace_analysis.report.paper import style

Entries = dict[str, Any]  # of a legend
_UNDEFINED: dict[str, Any] = {"marker": "|", "color": style.GREY, "linestyle": "none"}


def _marks(axes: Axes, line: Line, panel: Panel) -> Entries:
    series, x = line.series, line.series.steps / panel.per_unit(line)
    entries = {}
    flagged = np.isin(series.steps, list(series.notes)) & np.isfinite(series.values)
    if flagged.any():
        cross: dict[str, Any] = {"marker": "x", "markersize": 4.5, "markeredgewidth": 0.8}
        cross |= {"color": style.ink(), "linestyle": "none"}
        axes.plot(x[flagged], series.values[flagged], **cross)
        entries["flagged"] = Line2D([], [], **cross)
    if (undefined := x[np.isnan(series.values)]).size:
        bottom = np.full(len(undefined), 0.02)
        axes.plot(undefined, bottom, transform=axes.get_xaxis_transform(), **_UNDEFINED)
        entries["undefined"] = Line2D([], [], **_UNDEFINED)
    if panel.time.gaps:
        entries["damaged checkpoint"] = Line2D([], [], **style.GAP_STYLE)
    return entries


def _with_gaps(line: Line, panel: Panel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its times, values and errors, broken at each damaged checkpoint."""
    series = line.series
    missing = np.setdiff1d(np.array(panel.time.gaps, int), series.steps)
    at = np.searchsorted(series.steps, missing)
    y, error = (np.insert(part, at, np.nan) for part in (series.values, series.errors))
    return np.insert(series.steps, at, missing) / panel.per_unit(line), y, error


def draw_value(axes: Axes, line: Line, panel: Panel, **look: Any) -> Entries:
    """A line with a band of one standard error. Returns legend entries for the marks it made."""
    (x, y, error), look = _with_gaps(line, panel), style.line_style(line.look) | look
    alone = np.isfinite(y) & ~np.convolve(np.isfinite(y), [1, 0, 1])[1:-1].astype(bool)
    axes.plot(x, y, **({"marker": ".", "markevery": alone.tolist()} if alone.any() else {}) | look)
    if np.nanmax(error, initial=0) > 0:
        axes.fill_between(x, y - error, y + error, color=look["color"], alpha=0.16, linewidth=0)
        if alone.any():  # a band has no width there
            axes.vlines(x[alone], (y - error)[alone], (y + error)[alone], look["color"], alpha=0.3)
    return _marks(axes, line, panel)


def _draw_faint(axes: Axes, lines: list[Line], panel: Panel) -> None:
    """As one collection, since there may be hundreds."""
    paths = [np.column_stack(_with_gaps(line, panel)[:2]) for line in lines]
    colours = [style.line_style(line.look)["color"] for line in lines]
    faint = {"alpha": 0.25, "linewidths": style.thin(0.5), "rasterized": len(lines) > 100}
    axes.add_collection(LineCollection(paths, colors=colours, **faint))  # type: ignore[arg-type]
    if dots := [(*path[0], c) for path, c in zip(paths, colours, strict=True) if len(path) == 1]:
        x, y, own = zip(*dots, strict=True)
        axes.scatter(x, y, 6, own, alpha=0.25)


def _log_scale(axes: Axes, values: np.ndarray) -> None:
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    if not len(positive) or positive.max() <= 8 * positive.min():
        return
    if len(positive) < len(values):
        axes.set_yscale("symlog", linthresh=10.0 ** np.floor(np.log10(positive.min())))
    else:
        axes.set_yscale("log")
        axes.set_ylim(values.min() / 1.3, values.max() * 1.3)
        if values.max() < 100 * values.min():
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    style.plain_ticks(axes.yaxis)


def draw_panel(axes: Axes, panel: Panel) -> Entries:
    """Returns legend entries for the references and the marks."""
    entries: Entries = {}
    grey = [line for line in panel.values if line.look == Look()]
    if faint := [*(line for line in panel.lines if line.role == "seed"), *grey]:
        _draw_faint(axes, faint, panel)
    for line in panel.values:
        entries |= (_marks if line.look == Look() else draw_value)(axes, line, panel)
    for line in (line for line in panel.lines if line.role == "reference"):
        steps, values, *_ = line.series
        dashes = {"color": style.line_style(line.look)["color"], "linewidth": style.thin()}
        axes.plot(steps / panel.per_unit(line), values, "--" if len(steps) > 1 else "_", **dashes)
        entries[line.name] = Line2D([], [], linestyle="--", color=style.GREY, lw=style.thin())
    if panel.log_y:
        _log_scale(axes, np.concatenate([line.series.values for line in panel.lines]))
    return entries
