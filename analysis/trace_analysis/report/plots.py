"""A signal's `Plot` as a figure or a table."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.findings.roles import spelled
from trace_analysis.report import style
from trace_analysis.report.document import Cell, Document
from trace_analysis.report.style import Timeline
from trace_analysis.signals.display import Plot
from trace_analysis.store.metrics import Key, Metrics

_MAX_LINES, _MAX_PANELS = 16, 24
_PLACE = ("split", "layer", "label")
_COLUMNS = ("metric", *_PLACE)


def _keys(metrics: Metrics, signal: str, name: str) -> list[Key]:
    name = name.removesuffix("@first")
    own = [key for key in metrics if (key.signal, key.metric) == (signal, name)]
    return own or [key for key in metrics if f"{key.signal}:{key.metric}" == name]


def _name(key: Key, columns: Sequence[str]) -> str:
    parts = (
        spelled(key.metric) if column == "metric" else getattr(key, column) for column in columns
    )
    return ", ".join(filter(None, parts))


def _by_panel(keys: Sequence[Key], plot: Plot) -> dict[str, list[Key]]:
    panels: dict[str, list[Key]] = {}
    for key in keys:
        panels.setdefault(_name(key, plot.panels), []).append(key)
    return dict(list(panels.items())[:_MAX_PANELS])


def _varying(groups: Sequence[Sequence[Key]], among: Sequence[str] = _COLUMNS) -> list[str]:
    return [c for c in among if any(len({getattr(key, c) for key in keys}) > 1 for keys in groups)]


def _belongs(reference: Key, key: Key) -> bool:
    """Whether the reference is for this series' split, layer and label, or for any."""
    return all(getattr(reference, c) in ("", getattr(key, c)) for c in _PLACE)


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


def _highest(metrics: Metrics, panels: dict[str, list[Key]], columns: Sequence[str]) -> list[str]:
    """The names of the lines to draw. The panels take turns to choose their highest."""
    ranked = [
        sorted(keys, key=lambda key: -np.nanmax(metrics[key].values, initial=-np.inf))
        for keys in panels.values()
    ]
    in_turn = (key for rank in itertools.zip_longest(*ranked) for key in rank if key)
    return list(dict.fromkeys(_name(key, columns) for key in in_turn))[:_MAX_LINES]


def _lines(
    metrics: Metrics,
    signal: str,
    plot: Plot,
    keys: list[Key],
    time: Timeline,
    seeds: Sequence[Metrics],
) -> Figure:
    panels = _by_panel(keys, plot)
    columns = _varying(list(panels.values()))
    drawn = _highest(metrics, panels, columns)
    names = dict.fromkeys(name for key in keys if (name := _name(key, columns)) in drawn)
    looks = {name: style.line_style(index) for index, name in enumerate(names)}
    entries: dict[str, Any] = {
        n: Line2D([], [], **look) for n, look in looks.items() if len(looks) > 1
    }
    references = {
        key: own for name, own in plot.references.items() for key in _keys(metrics, signal, name)
    }
    figure, grid = style.panel_grid(len(panels))
    for axes, (title, members) in zip(grid, panels.items(), strict=True):
        members = [key for key in members if _name(key, columns) in looks]
        guides: dict[Key, str] = {}
        for key in members:
            look = looks[_name(key, columns)]
            for series in (seed[key] for seed in seeds if key in seed):
                style.draw_seed(axes, series, time, **look)
            entries |= style.draw_series(axes, metrics[key], time, **look)
            guides |= {
                reference: look["color"] if own else style.GREY
                for reference, own in references.items()
                if own in ("", key.metric) and _belongs(reference, key)
            }
        for key, colour in guides.items():
            axes.plot(
                metrics[key].steps / time.steps_per_unit,
                metrics[key].values,
                "--" if len(metrics[key].steps) > 1 else "_",
                color=colour,
                linewidth=0.9,
            )
            entries[spelled(key.metric).partition("(")[0]] = Line2D(
                [], [], color=style.GREY, linestyle="--", linewidth=0.9
            )
        if plot.log_y:
            _log_scale(axes, np.concatenate([metrics[key].values for key in (*members, *guides)]))
        style.time_axis(axes, time)
        axes.set_ylabel(style.short(plot.y_label or (title[:1].upper() + title[1:])))
        axes.set_title(style.short(title) if plot.y_label else "")
    style.legend(figure, entries)
    return figure


def _lines_left_out(plot: Plot, keys: Sequence[Key]) -> str:
    columns = _varying(list(_by_panel(keys, plot).values()))
    count = len({_name(key, columns) for key in keys})
    return f"The {_MAX_LINES} highest of {count} lines are drawn." * (count > _MAX_LINES)


def _heatmap(metrics: Metrics, plot: Plot, keys: list[Key], time: Timeline) -> Figure:
    panels = _by_panel(keys, plot)
    figure, grid = style.panel_grid(len(panels))
    values = np.concatenate([metrics[key].values for key in keys])
    if plot.log_y and (positive := values[values > 0]).size:
        scale: colors.Normalize = colors.LogNorm(
            max(positive.min(), 1e-8 * positive.max()), positive.max()
        )
    else:
        scale = colors.Normalize(np.nanmin(values, initial=1), np.nanmax(values, initial=0))
    for axes, (title, members) in zip(grid, panels.items(), strict=True):
        steps = np.unique(np.concatenate([metrics[key].steps for key in members]))
        image = np.full((len(members), len(steps)), np.nan)
        for row, key in zip(image, members, strict=True):
            row[np.searchsorted(steps, metrics[key].steps)] = metrics[key].values
        used = np.flatnonzero((image > scale.vmin).any(1) if plot.log_y else np.ones(len(image)))
        shown = slice(used.min(), used.max() + 1) if used.size else slice(None)
        drawn = axes.imshow(
            image[shown],
            origin="lower",
            aspect="auto",
            norm=scale,
            cmap="viridis",
            interpolation="none",
        )
        names = (
            [style.number(s / time.steps_per_unit) for s in steps],
            [k.label for k in members[shown]],
        )
        for axis, labels, most in zip((axes.xaxis, axes.yaxis), names, (5, 9), strict=True):
            at = np.unique(np.linspace(0, len(labels) - 1, most).round().astype(int))
            axis.set_ticks(at, [style.short(labels[i], 16) for i in at])
        axes.grid(False)
        axes.set(
            xlabel=f"{time.unit.capitalize()} (a column for each checkpoint)",
            ylabel=plot.y_label,
            title=style.short(title),
        )
    style.plain_ticks(figure.colorbar(drawn, ax=grid, label=spelled(plot.metrics[0])).ax.yaxis)
    return figure


def cell(metrics: Metrics, key: Key, at: int = -1) -> Cell:
    series = metrics[key]
    return Cell(
        float(series.values[at]), float(series.errors[at]), series.notes.get(series.steps[at], "")
    )


def _tables(document: Document, metrics: Metrics, signal: str, plot: Plot) -> None:
    columns = {name: keys for name in plot.metrics if (keys := _keys(metrics, signal, name))}
    for panel, members in _by_panel(next(iter(columns.values())), plot).items():
        naming = _varying([members], _PLACE) or ["split"]
        rows = []
        for member in members:
            row: list[Any] = [_name(member, naming)]
            for name, keys in columns.items():
                key = next((key for key in keys if _belongs(key, member)), None)
                row.append(
                    "" if key is None else cell(metrics, key, 0 if name.endswith("@first") else -1)
                )
            rows.append(row)
        title = ", ".join(filter(None, (plot.title, panel)))
        document.table(
            title, [", ".join(naming), *map(spelled, columns)], rows, folded=bool(plot.panels)
        )


def lacks_metrics(metrics: Metrics, signal: str, plot: Plot) -> bool:
    return not any(_keys(metrics, signal, name) for name in plot.metrics)


def add_plot(
    document: Document,
    metrics: Metrics,
    signal: str,
    plot: Plot,
    time: Timeline,
    seeds: Sequence[Metrics] = (),
) -> None:
    """`seeds` are drawn faintly behind. A plot that has none of its metrics is left out."""
    keys = [key for name in plot.metrics for key in _keys(metrics, signal, name)]
    if not keys:
        return
    if plot.kind == "table":
        _tables(document, metrics, signal, plot)
        if plot.caption:
            document.paragraph(plot.caption, "aside")
        return
    if plot.kind == "heatmap":
        draw, cut = functools.partial(_heatmap, metrics, plot, keys, time), ""
    else:
        draw = functools.partial(_lines, metrics, signal, plot, keys, time, seeds)
        cut = _lines_left_out(plot, keys)
    notes = sorted(
        {note for key in keys for text in metrics[key].notes.values() for note in text.split("; ")}
    )
    marked = f"Marked values: {'; '.join(notes)}." if notes else ""
    document.figure(plot.title, draw, " ".join(filter(None, (plot.caption, cut, marked))))
