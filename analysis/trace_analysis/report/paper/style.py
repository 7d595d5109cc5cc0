"""How matplotlib's figures look. Colours and sizes come from `rcParams`, so a user's hold."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib as mpl
from matplotlib import rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_analysis.report.charts import COLOURS, Look, Timeline

GREY = "#777777"
WIDTH = 9.0  # inches
_MOST_ROWS = 8  # of panels, before more columns are taken
_PATTERNS = ("-", (0, (1, 1)), (0, (5, 1, 1, 1)))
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
    columns = columns or max(
        2 if count == 4 else min(count, 3), math.isqrt(count) * (count > 3 * _MOST_ROWS)
    )
    rows = -(-count // columns)
    size = (6.4, 3.4) if count == 1 else (stretch * WIDTH * max(1, columns / 3), 0.5 + 2.5 * rows)
    figure = new_figure(*size, rows)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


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
    axes.set_xlabel(time.unit.capitalize() + " (log scale)" * time.spans_decades)


def stages_by_step(time: Timeline) -> dict[float, list[str]]:
    """In units of time."""
    reached: dict[float, list[str]] = {}
    for name, step in time.stages.items():
        if step is not None:
            reached.setdefault(step / time.steps_per_unit, []).append(name)
    return reached


def stage_style() -> dict[str, Any]:
    return {"color": GREY, "linewidth": thin(), "linestyle": ":"}


GAP_STYLE: dict[str, Any] = {"color": COLOURS[1], "linewidth": 4, "alpha": 0.25}


def time_axis(axes: Axes, time: Timeline, *, name_stages: bool = True) -> None:
    _time_scale(axes, time)
    for at, names in stages_by_step(time).items():
        axes.axvline(at, **stage_style())
        if name_stages:
            axes.text(
                at,
                0.03,
                short(", ".join(names), 24),
                rotation=90,
                ha="right",
                va="bottom",
                fontsize="small",
                color=GREY,
                transform=axes.get_xaxis_transform(),
                in_layout=False,
            )
    for step in time.gaps:
        axes.axvline(step / time.steps_per_unit, **GAP_STYLE)


def legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Below the panels, in as many columns as fit."""
    if not entries:
        return
    # The space keeps a label that starts with an underscore from being left out.
    labels = [f" {short(label, 48)}" for label in entries]
    letter = mpl.rcParams["font.size"] / 120  # inches
    columns = max(1, int(figure.get_figwidth() / (letter * (8 + max(map(len, labels))))))
    figure.set_figheight(figure.get_figheight() + 2.7 * letter * -(-len(labels) // columns))
    figure.legend(
        list(entries.values()), labels, loc="outside lower center", ncols=min(columns, len(labels))
    )
