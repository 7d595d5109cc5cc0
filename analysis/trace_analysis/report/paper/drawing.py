"""What all of matplotlib's figures are made of: the sheet, the time axis, and lines with bands.

Colours and sizes come from `rcParams`, so a user's hold.
"""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.report.document import COLOURS, GREY, Line, Look, Panel, Timeline

Entries = dict[str, Any]  # of a legend
WIDTH = 9.0  # inches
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


class _NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def literal_text() -> contextlib.AbstractContextManager[None]:
    """A user's word may hold a dollar sign, which matplotlib would read as mathematics."""
    return mpl.rc_context({"text.parse_math": False})


@contextlib.contextmanager
def styled() -> Iterator[None]:
    size = {"figure.figsize": mpl.rcParamsDefault["figure.figsize"]}
    with mpl.rc_context(_RC | size), literal_text(), warnings.catch_warnings():  # type: ignore[arg-type]
        # A word in a script that the font lacks shows as boxes; the page has it as text.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not support"
        )
        yield


def short(text: str, width: int = 36) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(short(text, 3 * width), width)


def ink() -> Any:
    return mpl.rcParams["text.color"]


def thin(share: float = 0.6) -> float:
    return share * mpl.rcParams["lines.linewidth"]


def guide(linestyle: str, colour: Any = GREY) -> dict[str, Any]:
    """The style of a line that is no measurement, such as a stage's or a baseline's."""
    return {"color": colour, "linewidth": thin(), "linestyle": linestyle}


def line_style(look: Look) -> dict[str, Any]:
    if look.shade is not None:
        return {"color": mpl.colormaps[mpl.rcParams["image.cmap"]](0.92 * look.shade)}
    if look.colour is None:
        return {"color": GREY}
    cycle = list(mpl.rcParams["axes.prop_cycle"])
    turn, index = divmod(look.colour, len(cycle))
    return {"color": ink(), "linestyle": _PATTERNS[turn % len(_PATTERNS)]} | cycle[index]


def new_figure(width: float, height: float, rows: int = 1) -> Figure:
    """A `figure.figsize` that the user has set gives the width, and the height of one row."""
    chosen = list(mpl.rcParams["figure.figsize"])
    if chosen != list(mpl.rcParamsDefault["figure.figsize"]):
        width, height = chosen[0], chosen[1] if rows == 1 else height
    return _NotebookFigure(figsize=(width, height), layout="constrained")


def panel_grid(count: int, columns: int = 0, stretch: float = 1) -> tuple[Figure, list[Axes]]:
    if not columns:
        columns = (
            math.isqrt(count) if count > 3 * _MOST_ROWS else 2 if count == 4 else min(count, 3)
        )
    rows = -(-count // columns)
    size = (6.4, 3.4) if count == 1 else (stretch * WIDTH * max(1, columns / 3), 0.5 + 2.5 * rows)
    figure = new_figure(*size, rows)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def with_legend(figure: Figure, entries: Entries) -> Figure:
    """Below the panels, in as many columns as fit."""
    if not entries:
        return figure
    # The space keeps a label that starts with an underscore from being left out.
    labels = [f" {short(label, 48)}" for label in entries]
    letter = mpl.rcParams["font.size"] / 120  # inches
    columns = max(1, int(figure.get_figwidth() / (letter * (8 + max(map(len, labels))))))
    figure.set_figheight(figure.get_figheight() + 2.7 * letter * -(-len(labels) // columns))
    figure.legend(
        list(entries.values()), labels, loc="outside lower center", ncols=min(columns, len(labels))
    )
    return figure


def time_axis(axes: Axes, time: Timeline, *, name_stages: bool = True) -> None:
    """With the stages and the damaged checkpoints."""
    _time_scale(axes, time)
    upright: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "bottom", "in_layout": False}
    upright |= {"transform": axes.get_xaxis_transform(), "fontsize": "small", "color": GREY}
    for at, names in time.reached.items():
        axes.axvline(at, **guide(":"))
        if name_stages:
            axes.text(at, 0.03, short(", ".join(names), 24), **upright)
    for step in time.gaps:
        axes.axvline(step / time.steps_per_unit, **_GAP)


def plain_ticks(axis: Any) -> None:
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
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    if last > 0:
        axes.set_xlim(min(0, time.steps.min()), last * 1.03)
    plain_ticks(axes.xaxis)
    axes.set_xlabel(time.unit.capitalize() + (" (log scale)" if time.spans_decades else ""))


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
        dashes = {"color": line_style(line.look)["color"], "linewidth": thin()}
        axes.plot(steps / panel.per_unit(line), values, "--" if len(steps) > 1 else "_", **dashes)
        entries[line.name] = Line2D([], [], **guide("--"))
    if panel.log_y:
        _log_scale(axes, np.concatenate([line.series.values for line in panel.lines]))
    return entries


def draw_value(axes: Axes, line: Line, panel: Panel, **look: Any) -> Entries:
    """A line with a band of one standard error. Returns legend entries for the marks it made."""
    (x, y, error), look = _with_gaps(line, panel), line_style(line.look) | look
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
    colours = [line_style(line.look)["color"] for line in lines]
    faint = {"alpha": 0.25, "linewidths": thin(0.5), "rasterized": len(lines) > 100}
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
        cross |= {"color": ink(), "linestyle": "none"}
        axes.plot(x[flagged], series.values[flagged], **cross)
        entries["flagged"] = Line2D([], [], **cross)
    if (undefined := x[np.isnan(series.values)]).size:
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
    plain_ticks(axes.yaxis)
