"""A document's figures in matplotlib, for papers: one function for each kind of chart.

Colours and sizes come from `rcParams`, so a user's hold.
"""

import contextlib
import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import colors, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trace_analysis.report.document import (
    COLOURS,
    GREY,
    OCCASIONS,
    SHADINGS,
    SIGNED,
    Chart,
    DelayLine,
    Delays,
    Drawable,
    Estimate,
    Grid,
    Line,
    Look,
    Panel,
    Picture,
    Stretches,
    Timeline,
)
from trace_analysis.report.thinning import envelope
from trace_analysis.report.words import number, plural
from trace_analysis.signals.display import evenly_spread
from trace_analysis.store.export import Outputs

Entries = dict[str, Any]  # of a legend
_WIDTH = 9.0  # inches
_DPI, _MOST_PANELS, _SHADES_NAMED = 170, 100, 8
_BAND_POINTS = 100  # in an inch
_MOST_ROWS = 8  # of panels, before more columns are taken
_PATTERNS = ("-", (0, (1, 1)), (0, (5, 1, 1, 1)))
_GAP: dict[str, Any] = {"color": COLOURS[1], "linewidth": 4, "alpha": 0.25}
_RC = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.prop_cycle": rcsetup.cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#EBEBEB",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,
}


def files_of(chart: Drawable) -> dict[str, bytes]:
    """By suffix, in the report's own style."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with _styled():
        figure = draw(chart)
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is settled, and working it out again is slow
        figure.savefig(pdf, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def save(picture: Picture, outputs: Outputs) -> None:
    outputs.figure(picture.name, files_of(picture.chart))


def draw(chart: Drawable) -> Figure:
    """Under the caller's `rcParams`. Of more panels than a sheet can hold, some are drawn."""
    with _literal_text():
        if isinstance(chart, Delays):
            return _delays(chart)
        if isinstance(chart, Grid):
            return _grid(chart)
        if isinstance(chart, Stretches):
            return _stretches(chart)
        count = len(chart.panels)
        picks = evenly_spread(range(count), min(count, _MOST_PANELS))
        kinds = {"lines": _lines, "strips": _strips, "heatmap": _heatmap, "crossing": _crossing}
        figure = kinds[chart.kind](chart._replace(panels=[chart.panels[i] for i in picks]))
        if len(picks) < count:
            figure.suptitle(f"{len(picks)} of {count} panels, evenly spread; report.html has all")
        return figure


def _lines(chart: Chart) -> Figure:
    figure, grid = _panel_grid(len(chart.panels))
    entries = _named_lines(chart)
    for axes, panel in zip(grid, chart.panels, strict=True):
        entries |= _draw_panel(axes, panel)
        entries |= _time_axis(axes, panel.time)
        axes.set(ylabel=_wrapped(panel.y_label, 28), title=_title(panel.title))
    return _with_legend(figure, entries)


def _named_lines(chart: Chart) -> Entries:
    """Of shades, which run in order, a few are named. Grey lines share one entry."""
    looks = {line.name: line.look for panel in chart.panels for line in panel.values}
    looks |= {x.name: x.look for x in chart.lines if x.role == "seed" and x.look != looks[x.of]}
    named = [name for name, look in looks.items() if look != Look()]
    grey = len(looks) - len(named)
    if any(look.shade is not None for look in looks.values()):
        named = [named[i] for i in evenly_spread(range(len(named)), _SHADES_NAMED)]
    entries = {name: Line2D([], [], **_line_style(looks[name])) for name in named}
    if grey:
        entries[f"{grey} {plural('other', grey)}"] = Line2D([], [], color=GREY, alpha=0.3)
    return entries if len(looks) > 1 else {}


def _strips(chart: Chart) -> Figure:
    count, top = len(chart.panels), chart.panels[0]
    figure = _new_figure(_WIDTH, 0.9 + 0.5 * count, count)
    figure.get_layout_engine().set(h_pad=0.02, hspace=0)  # type: ignore[union-attr,call-arg]
    strips = figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0]
    entries: Entries = {}
    for axes, panel in zip(strips, chart.panels, strict=True):
        entries |= _strip(axes, panel)
    above: dict[str, Any] = {"transform": strips[0].get_xaxis_transform(), "ha": "center"}
    for at, names in top.time.reached.items():
        text = "\n".join(_short(name, 40) for name in names)
        strips[0].text(at, 1.1, text, fontsize="small", **above)
        entries["stage complete"] = Line2D([], [], **_guide(":"))
    for shading in (shading for shading in top.shadings if shading.label):
        middle = sum(top.time.in_units(shading.before, shading.after)) / 2
        strips[0].text(middle, 0.6, shading.label, fontweight="bold", **above)
    return _with_legend(figure, entries)


def _strip(axes: Axes, panel: Panel) -> Entries:
    (line,) = panel.values
    entries = _draw_value(axes, line, panel, color=_ink(), linewidth=_thin(0.8))
    entries |= _draw_references(axes, panel) | _draw_shadings(axes, panel)
    entries |= _time_axis(axes, panel.time, name_stages=False)
    axes.set_ylabel(_wrapped(panel.y_label, 26), rotation=0, ha="right", va="center")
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
    figure, grid = _panel_grid(count, chart.columns, 1.25 if count > 2 else 1)
    entries: Entries = {}
    for axes, panel in zip(grid, chart.panels, strict=True):
        twin: Any = axes.twinx()
        twin.grid(False)
        twin.spines["right"].set_visible(True)
        for line in panel.lines:
            side, look = twin if line.on_right else axes, _line_style(line.look)
            entries[line.name] = Line2D([], [], **look)
            entries |= _draw_value(side, line, panel)
            side.set_ylabel(line.name, color=look["color"])
            finite = line.series.values[np.isfinite(line.series.values)]
            if finite.size and (margin := 0.12 * np.ptp(finite)):
                side.set_ylim(finite.min() - margin, finite.max() + margin)
        _time_axis(axes, panel.time)
        if panel.crossing is not None:
            at = panel.crossing / panel.time.steps_per_unit
            entries["crossing"] = axes.axvline(at, **_guide("--", _ink()))
        axes.set_title(_wrapped(panel.title, 40))
    return _with_legend(figure, entries)


def _heatmap(chart: Chart) -> Figure:
    figure, grid = _panel_grid(len(chart.panels))
    values = np.concatenate([line.series.values for line in chart.lines])
    scale = colors.Normalize(np.nanmin(values, initial=1), np.nanmax(values, initial=0))
    if chart.panels[0].log_y and (positive := values[values > 0]).size:
        scale = colors.LogNorm(max(positive.min(), 1e-8 * positive.max()), positive.max())
    for axes, panel in zip(grid, chart.panels, strict=True):
        drawn = _heatmap_panel(axes, panel, scale)
    _plain_ticks(figure.colorbar(drawn, ax=grid, label=chart.value_label).ax.yaxis)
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
        at = evenly_spread(range(len(labels)), most)
        axis.set_ticks(at, [_short(labels[i], 16) for i in at])
    axes.grid(False)
    xlabel = f"{time.unit.capitalize()} (a column for each checkpoint)"
    axes.set(xlabel=xlabel, ylabel=panel.y_label, title=_short(panel.title))
    return drawn


def _grid(chart: Grid) -> Figure:
    figure, grid = _panel_grid(len(chart.panels))
    shades = colors.LinearSegmentedColormap.from_list("signed", SIGNED)
    for axes, (title, values, _, reach) in zip(grid, chart.panels, strict=True):
        image = np.array(values, float)
        drawn = axes.imshow(image, shades, vmin=-reach, vmax=reach, aspect="auto")
        for axis, names in ((axes.xaxis, chart.columns), (axes.yaxis, chart.rows)):
            at = evenly_spread(range(len(names)), 14)
            axis.set_ticks(at, [_short(names[i], 16) for i in at])
        axes.tick_params("x", rotation=90)
        axes.grid(False)
        axes.set_title(_short(title))
        figure.colorbar(drawn, ax=axes)
    return figure


def _stretches(chart: Stretches) -> Figure:
    rows, time = chart.rows, chart.time
    figure = _new_figure(6.4, 0.9 + 0.25 * len(rows))
    axes = figure.subplots()
    for row, timing, is_gain, _ in chart.stretches:
        steps = timing.tenth, timing.nine_tenths, timing.low, timing.high, timing.half
        at, y = np.array(steps, float) / time.steps_per_unit, rows.index(row)
        colour = _line_style(Look(int(not is_gain)))["color"]
        axes.hlines(y, at[0], at[1], colour)
        axes.hlines(y, at[2], at[3], colour, linewidth=8, alpha=0.45)
        axes.plot(at[4], y, "o", color=colour)
    axes.set_yticks(range(len(rows)), [_short(row, 40) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return _with_legend(figure, _time_axis(axes, time))


def _delays(chart: Delays) -> Figure:
    delay = chart.value_label or f"Delay ({chart.unit}s)"
    if chart.rows:
        figure = _new_figure(6.4, 1 + 0.3 * len(chart.rows))
        axes, (panel,) = figure.subplots(), chart.panels
        for line in panel.lines:
            colour = _line_style(line.look)["color"]
            for one in line.estimates:
                axes.plot(_ends(one), [one.at, one.at], color=colour)
                axes.plot(one.delay, one.at, ">" if one.censored else "o", color=colour)
        axes.set_yticks(range(len(chart.rows)), chart.rows)
        axes.axvline(panel.tolerance, **_guide("--"))
        axes.set_xlabel(delay)
    else:
        figure, grid = _panel_grid(len(chart.panels), chart.columns)
        for axes, panel in zip(grid, chart.panels, strict=True):
            for index, line in enumerate(panel.lines):
                _delays_over_time(axes, line, index)
            axes.axhline(panel.tolerance, **_guide("--"))
            at_label = _wrapped(chart.at_label, 44)
            axes.set(xlabel=at_label, ylabel=delay, title=_short(panel.title, 56))
    lines = [line for panel in chart.panels for line in panel.lines]
    entries = {line.name: Line2D([], [], **_line_style(line.look)) for line in lines}
    entries[chart.guide] = Line2D([], [], **_guide("--"))
    if any(found.censored for line in lines for found in line.estimates):
        marker = ">" if chart.rows else "^"
        entries["censored"] = Line2D([], [], color=GREY, marker=marker, mfc="none", ls="none")
    return _with_legend(figure, entries)


def _delays_over_time(axes: Axes, line: DelayLine, index: int) -> None:
    """Triangles differ in size by `index`, since those of several lines often coincide."""
    look, found = _line_style(line.look), line.estimates
    x, y = np.array([one.at for one in found]), np.array([one.delay for one in found])
    censored, size = np.array([one.censored for one in found], bool), 7 + 1.5 * (index % 4)
    look |= {"marker": "o", "markersize": 3.5, "markevery": (~censored).tolist()}
    axes.plot(x, y, **look)
    axes.plot(x[censored], y[censored], "^", color=look["color"], mfc="none", markersize=size)
    for one in found:
        axes.plot([one.at, one.at], _ends(one), "_-", color=look["color"], alpha=0.6)


def _ends(found: Estimate) -> list[float]:
    return [found.delay if end is None else end for end in (found.low, found.high)]


# What all the kinds are made of: the sheet, the time axis, and lines with bands.


class _NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def _literal_text() -> contextlib.AbstractContextManager[None]:
    """A user's word may hold a dollar sign, which matplotlib would read as mathematics."""
    return mpl.rc_context({"text.parse_math": False})


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    size = {"figure.figsize": mpl.rcParamsDefault["figure.figsize"]}
    with mpl.rc_context(_RC | size), _literal_text(), warnings.catch_warnings():  # type: ignore[arg-type]
        # A word in a script that the font lacks shows as boxes; the page has it as text.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not support"
        )
        yield


def _short(text: str, width: int = 36) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(_short(text, 3 * width), width)


def _title(text: str) -> str:
    """Of a panel. A long name, such as `eval/piqa_acc`, is broken between its words."""
    if len(text := _short(text, 90)) <= 32:
        return text
    return "\n".join(line.strip() for line in re.findall(r".{1,30}(?:[/_ -]|$)|.{1,30}", text))


def _ink() -> Any:
    return mpl.rcParams["text.color"]


def _thin(share: float = 0.6) -> float:
    return share * mpl.rcParams["lines.linewidth"]


def _guide(linestyle: str, colour: Any = GREY) -> dict[str, Any]:
    """The style of a line that is no measurement, such as a stage's or a baseline's."""
    return {"color": colour, "linewidth": _thin(), "linestyle": linestyle}


def _line_style(look: Look) -> dict[str, Any]:
    if look.shade is not None:
        return {"color": mpl.colormaps[mpl.rcParams["image.cmap"]](0.92 * look.shade)}
    if look.colour is None:
        return {"color": GREY}
    cycle = list(mpl.rcParams["axes.prop_cycle"])
    turn, index = divmod(look.colour, len(cycle))
    return {"color": _ink(), "linestyle": _PATTERNS[turn % len(_PATTERNS)]} | cycle[index]


def _new_figure(width: float, height: float, rows: int = 1) -> Figure:
    """A `figure.figsize` that the user has set gives the width, and the height of one row."""
    chosen = list(mpl.rcParams["figure.figsize"])
    if chosen != list(mpl.rcParamsDefault["figure.figsize"]):
        width, height = chosen[0], chosen[1] if rows == 1 else height
    return _NotebookFigure(figsize=(width, height), layout="constrained")


def _panel_grid(count: int, columns: int = 0, stretch: float = 1) -> tuple[Figure, list[Axes]]:
    if not columns:
        columns = (
            math.isqrt(count) if count > 3 * _MOST_ROWS else 2 if count == 4 else min(count, 3)
        )
    rows = -(-count // columns)
    size = (6.4, 3.4) if count == 1 else (stretch * _WIDTH * max(1, columns / 3), 0.5 + 2.5 * rows)
    figure = _new_figure(*size, rows)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def _with_legend(figure: Figure, entries: Entries) -> Figure:
    """Below the panels, in as many columns as fit."""
    if not entries:
        return figure
    # The space keeps a label that starts with an underscore from being left out.
    labels = [f" {_short(label, 48)}" for label in entries]
    letter = mpl.rcParams["font.size"] / 120  # inches
    columns = max(1, int(figure.get_figwidth() / (letter * (8 + max(map(len, labels))))))
    figure.set_figheight(figure.get_figheight() + 2.7 * letter * -(-len(labels) // columns))
    figure.legend(
        list(entries.values()), labels, loc="outside lower center", ncols=min(columns, len(labels))
    )
    return figure


def _time_axis(axes: Axes, time: Timeline, *, name_stages: bool = True) -> Entries:
    """With the stages, the damaged checkpoints and the occasions, whose entries it returns."""
    _time_scale(axes, time)
    upright: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "bottom", "in_layout": False}
    upright |= {"transform": axes.get_xaxis_transform(), "fontsize": "small", "color": GREY}
    for at, names in time.reached.items():
        axes.axvline(at, **_guide(":"))
        if name_stages:
            axes.text(at, 0.03, _short(", ".join(names), 24), **upright)
    for step in time.gaps:
        axes.axvline(step / time.steps_per_unit, **_GAP)
    entries = {}
    for one in time.occasions:
        colour, name = OCCASIONS[one.cause]
        at = one.step / time.steps_per_unit
        entries[name] = axes.axvline(at, zorder=0.9, **_guide("-", colour))
    return entries


def _plain_ticks(axis: Any) -> None:
    axis.set_major_formatter(
        ticker.FuncFormatter(lambda x, _: f"{x:,g}" if abs(x) < 1e6 else f"{x:.3g}")
    )
    axis.set_minor_formatter(ticker.NullFormatter())


def _time_scale(axes: Axes, time: Timeline) -> None:
    """Logarithmic, with a place for step 0, where the steps span decades."""
    last = time.steps.max(initial=0) / time.steps_per_unit
    if time.spans_decades:
        axes.set_xscale("symlog", linthresh=time.knee, linscale=0.5)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        inches, decades = axes.bbox.width / axes.figure.dpi, math.log10(last / time.knee) + 1
        multiples = (
            (1, 2, 5) if inches > 2 * decades else (1, 3) if inches > 1.2 * decades else (1,)
        )
        ticks = [time.knee * m * 10**power for power in range(int(decades)) for m in multiples]
        axes.set_xticks([0, *(tick for tick in ticks if tick <= last)])
    elif len(time.steps) == 1:
        axes.set_xticks(time.steps / time.steps_per_unit)
    else:
        is_crowded = last >= 1e5 and axes.bbox.width < 4 * axes.figure.dpi
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3 if is_crowded else 5))
    if last > 0:
        axes.set_xlim(min(0, time.steps.min()), last * 1.03)
    _plain_ticks(axes.xaxis)
    axes.set_xlabel(time.unit.capitalize() + (" (log scale)" if time.spans_decades else ""))


def _draw_panel(axes: Axes, panel: Panel) -> Entries:
    """Returns legend entries for the references and the marks."""
    entries: Entries = {}
    grey = [line for line in panel.values if line.look == Look()]
    if faint := [*(line for line in panel.lines if line.role == "seed"), *grey]:
        _draw_faint(axes, faint, panel)
    for line in panel.values:
        entries |= (_marks if line.look == Look() else _draw_value)(axes, line, panel)
    entries |= _draw_references(axes, panel) | _draw_shadings(axes, panel)
    values = np.concatenate([line.series.values for line in panel.lines])
    if panel.top:
        values = np.minimum(values, panel.top)
        axes.set_ylim(values[np.isfinite(values)].min(), panel.top)
    if panel.log_y:
        _log_scale(axes, values)
    return entries


def _draw_shadings(axes: Axes, panel: Panel) -> Entries:
    entries: Entries = {}
    for before, after, kind, _ in panel.shadings:
        colour, hatch = SHADINGS[kind]
        look: dict[str, Any] = {"facecolor": colour, "hatch": hatch, "edgecolor": "white"}
        look |= {"alpha": 0.25 if kind == "phase" else 0.5, "linewidth": 0}
        axes.axvspan(*panel.time.in_units(before, after), **look)
        if after - before < panel.time.steps.max(initial=0) / 300:  # too thin to be seen
            axes.axvline(after / panel.time.steps_per_unit, color=colour, alpha=0.5, zorder=0.9)
        entries[kind] = Patch(**look)
    return entries


def _draw_references(axes: Axes, panel: Panel) -> Entries:
    entries: Entries = {}
    for line in (line for line in panel.lines if line.role == "reference"):
        steps, values, *_ = line.series
        dashes = {"color": _line_style(line.look)["color"], "linewidth": _thin()}
        axes.plot(steps / panel.per_unit(line), values, "--" if len(steps) > 1 else "_", **dashes)
        entries[line.name] = Line2D([], [], **_guide("--"))
    return entries


def _draw_value(axes: Axes, line: Line, panel: Panel, **look: Any) -> Entries:
    """A line with a band of one standard error. Returns legend entries for the marks it made."""
    (x, y, error), look = _with_gaps(line, panel), _line_style(line.look) | look
    alone = np.isfinite(y) & ~np.convolve(np.isfinite(y), [1, 0, 1])[1:-1].astype(bool)
    axes.plot(x, y, **({"marker": ".", "markevery": alone.tolist()} if alone.any() else {}) | look)
    if np.nanmax(error, initial=0) > 0:
        # A band with more teeth than pixels looks like its envelope, and takes far longer to draw.
        band = envelope(
            x, y - error, y + error, int(_BAND_POINTS * axes.bbox.width / axes.figure.dpi)
        )
        axes.fill_between(*band, color=look["color"], alpha=0.16, linewidth=0)
        if alone.any():  # a band has no width there
            axes.vlines(x[alone], (y - error)[alone], (y + error)[alone], look["color"], alpha=0.3)
    return _marks(axes, line, panel)


def _draw_faint(axes: Axes, lines: list[Line], panel: Panel) -> None:
    """As one collection, since there may be hundreds."""
    paths = [np.column_stack(_with_gaps(line, panel)[:2]) for line in lines]
    colours = [_line_style(line.look)["color"] for line in lines]
    faint = {"alpha": 0.25, "linewidths": _thin(0.5), "rasterized": len(lines) > 100}
    axes.add_collection(LineCollection(paths, colors=colours, **faint))  # type: ignore[arg-type]
    if dots := [(*path[0], c) for path, c in zip(paths, colours, strict=True) if len(path) == 1]:
        x, y, own = zip(*dots, strict=True)
        axes.scatter(x, y, 6, own, alpha=0.25)


def _with_gaps(line: Line, panel: Panel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its times, values and errors, broken at each damaged checkpoint."""
    series = line.series
    missing = np.setdiff1d(np.array(panel.time.gaps, int), series.steps)
    at = np.searchsorted(series.steps, missing)
    y, error = (np.insert(part, at, np.nan) for part in (series.values, series.errors))
    return np.insert(series.steps, at, missing) / panel.per_unit(line), y, error


def _marks(axes: Axes, line: Line, panel: Panel) -> Entries:
    """A cross on each flagged value, and a tick at the foot for each undefined one."""
    series, x = line.series, line.series.steps / panel.per_unit(line)
    entries = {}
    flagged = np.isin(series.steps, list(series.notes)) & np.isfinite(series.values)
    if flagged.any():
        cross: dict[str, Any] = {"marker": "x", "markersize": 4.5, "markeredgewidth": 0.8}
        cross |= {"color": _ink(), "linestyle": "none"}
        axes.plot(x[flagged], series.values[flagged], **cross)
        entries["flagged"] = Line2D([], [], **cross)
    if (undefined := x[~np.isfinite(series.values)]).size:
        tick: dict[str, Any] = {"marker": "|", "color": GREY, "linestyle": "none"}
        bottom = np.full(len(undefined), 0.02)
        axes.plot(undefined, bottom, transform=axes.get_xaxis_transform(), **tick)
        entries["undefined"] = Line2D([], [], **tick)
    if panel.time.gaps:
        entries["damaged checkpoint"] = Line2D([], [], **_GAP)
    return entries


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
    _plain_ticks(axes.yaxis)
