"""How every figure looks, and the pieces that figures share."""

import contextlib
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.store.metrics import Series

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#666666"
WIDTH = 9.0  # inches
_PATTERNS = ("-", (0, (1, 1)), (0, (5, 1, 1, 1)))
_RC = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#EBEBEB",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,
}


class Timeline(NamedTuple):
    """A run's time axis, and what is drawn across every panel. All are in steps."""

    unit: str
    steps_per_unit: int
    steps: np.ndarray
    stages: Mapping[str, int | None] = {}
    gaps: tuple[int, ...] = ()

    def when(self, step: float) -> str:
        return number(step / self.steps_per_unit)


def literal_text() -> contextlib.AbstractContextManager[None]:
    """A user's word may hold a dollar sign, which matplotlib would read as mathematics."""
    return mpl.rc_context({"text.parse_math": False})


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_RC), literal_text(), warnings.catch_warnings():  # type: ignore[arg-type]
        # A word in a script that the font lacks shows as boxes; the tables have it as text.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not support"
        )
        yield


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def number(value: float) -> str:
    if not math.isfinite(value):
        return "undefined"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def numbers(values: Sequence[float]) -> list[str]:
    """With enough digits to show how the finite `values` differ."""
    gaps = [abs(b - a) for a, b in itertools.pairwise(values) if a != b]
    largest = max(map(abs, values))
    if not gaps or min(gaps) >= largest / 100:
        return [number(value) for value in values]
    digits = 2 + math.ceil(math.log10(largest / min(gaps)))
    return [f"{value:,.{digits}g}" for value in values]


def short(text: str, width: int = 36) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(short(text, 3 * width), width)


def line_style(index: int) -> dict[str, Any]:
    pattern = _PATTERNS[index // len(COLOURS) % len(_PATTERNS)]
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": pattern}


def panel_grid(count: int, columns: int = 0, **shared: Any) -> tuple[Figure, list[Axes]]:
    columns = columns or (2 if count == 4 else min(count, 3))
    rows = -(-count // columns)
    size = (6.4, 3.4) if count == 1 else (WIDTH, 0.5 + 2.5 * rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def plain_ticks(axis: Any) -> None:
    axis.set_major_formatter(
        ticker.FuncFormatter(lambda x, _: f"{x:,g}" if abs(x) < 1e6 else f"{x:.0e}")
    )
    axis.set_minor_formatter(ticker.NullFormatter())


def time_axis(axes: Axes, time: Timeline, *, name_stages: bool = True) -> None:
    """Logarithmic, with a place for step 0, where the steps span decades."""
    positive = time.steps[time.steps > 0] / time.steps_per_unit
    logarithmic = len(positive) and positive.max() >= 40 * positive[:3].max()
    if logarithmic:
        # The first few steps share a short linear stretch: little has happened by then.
        first = 10.0 ** round(math.log10(positive[:3].max()))
        axes.set_xscale("symlog", linthresh=first, linscale=0.5)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        inches, decades = axes.bbox.width / axes.figure.dpi, math.log10(positive.max() / first) + 1
        multiples = (
            (1, 2, 5) if inches > 2 * decades else (1, 3) if inches > 1.2 * decades else (1,)
        )
        ticks = [first * m * 10**power for power in range(int(decades)) for m in multiples]
        axes.set_xticks([0, *(tick for tick in ticks if tick <= positive.max())])
    elif len(time.steps) == 1:
        axes.set_xticks(time.steps / time.steps_per_unit)
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    if len(positive):
        axes.set_xlim(min(0, time.steps.min()), positive.max() * 1.03)
    plain_ticks(axes.xaxis)
    axes.set_xlabel(time.unit.capitalize() + (" (log scale)" if logarithmic else ""))
    reached: dict[int, list[str]] = {}
    for name, step in time.stages.items():
        if step is not None:
            reached.setdefault(step, []).append(name)
    for step, names in reached.items():
        axes.axvline(step / time.steps_per_unit, color=GREY, linewidth=0.8, linestyle=":")
        if name_stages:
            axes.text(
                step / time.steps_per_unit,
                0.03,
                short(", ".join(names), 24),
                rotation=90,
                ha="right",
                va="bottom",
                fontsize=7,
                color=GREY,
                transform=axes.get_xaxis_transform(),
                in_layout=False,
            )
    for step in time.gaps:
        axes.axvline(step / time.steps_per_unit, color=COLOURS[1], linewidth=4, alpha=0.25)


_FLAGGED: dict[str, Any] = {
    "marker": "x",
    "color": "black",
    "markersize": 4.5,
    "linestyle": "none",
    "markeredgewidth": 0.8,
}
_UNDEFINED: dict[str, Any] = {"marker": "|", "color": GREY, "markersize": 7, "linestyle": "none"}


def draw_series(axes: Axes, series: Series, time: Timeline, **style: Any) -> dict[str, Any]:
    """A line with a band of one standard error. Returns legend entries for the marks it made."""
    missing = np.setdiff1d(np.array(time.gaps, int), series.steps)
    at = np.searchsorted(series.steps, missing)
    x = np.insert(series.steps, at, missing) / time.steps_per_unit
    y, error = (np.insert(part, at, np.nan) for part in (series.values, series.errors))
    alone = np.isfinite(y) & ~np.convolve(np.isfinite(y), [1, 0, 1])[1:-1].astype(bool)
    axes.plot(x, y, **style, marker="." if alone.any() else None, markevery=alone.tolist())
    if np.nanmax(error, initial=0) > 0:
        axes.fill_between(x, y - error, y + error, color=style["color"], alpha=0.16, linewidth=0)
        if alone.any():  # a band has no width there
            axes.vlines(x[alone], (y - error)[alone], (y + error)[alone], style["color"], alpha=0.3)
    marks: dict[str, Any] = {}
    flagged = np.isin(series.steps, list(series.notes)) & np.isfinite(series.values)
    if flagged.any():
        axes.plot(series.steps[flagged] / time.steps_per_unit, series.values[flagged], **_FLAGGED)
        marks["flagged"] = Line2D([], [], **_FLAGGED)
    if (undefined := series.steps[np.isnan(series.values)] / time.steps_per_unit).size:
        axes.plot(
            undefined, 0 * undefined + 0.02, transform=axes.get_xaxis_transform(), **_UNDEFINED
        )
        marks["undefined"] = Line2D([], [], **_UNDEFINED)
    if time.gaps:
        marks["damaged checkpoint"] = Line2D([], [], color=COLOURS[1], linewidth=4, alpha=0.25)
    return marks


def draw_seed(axes: Axes, series: Series, time: Timeline, **style: Any) -> None:
    """One seed, faintly, behind the mean of several."""
    axes.plot(series.steps / time.steps_per_unit, series.values, **style, alpha=0.25, linewidth=0.7)


def legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Below the panels, in as many columns as fit."""
    if not entries:
        return
    # The space keeps a label that starts with an underscore from being left out.
    labels = [f" {short(label, 48)}" for label in entries]
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.075 * max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // columns))
    figure.legend(
        list(entries.values()), labels, loc="outside lower center", ncols=min(columns, len(labels))
    )
