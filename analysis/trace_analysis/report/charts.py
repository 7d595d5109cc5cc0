"""Figures as data. The page and matplotlib each draw from these, so the two show the same."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from trace_analysis.report.words import in_full
from trace_analysis.store.metrics import Key, Series

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MOST_COLOURED = 2 * len(COLOURS)  # the second time round they are dotted


class Timeline(NamedTuple):
    """A run's time axis, and what is drawn across every panel. All are in steps."""

    unit: str
    steps_per_unit: int
    steps: np.ndarray
    stages: Mapping[str, int | None] = {}
    gaps: tuple[int, ...] = ()

    def when(self, step: float) -> str:
        return in_full(step / self.steps_per_unit)

    def cell(self, step: float | None) -> float | str:
        """For a table: in units, as a whole number if it is one, and empty if there is none."""
        if step is None:
            return ""
        units = step / self.steps_per_unit
        return int(units) if units % 1 == 0 else units

    def span(self, before: float, after: float) -> str:
        return f"{self.unit}s {self.when(before)} and {self.when(after)}"

    def in_units(self, before: float, after: float) -> tuple[float, float]:
        return before / self.steps_per_unit, after / self.steps_per_unit

    @property
    def _positive(self) -> np.ndarray:
        return self.steps[self.steps > 0] / self.steps_per_unit

    @property
    def spans_decades(self) -> bool:
        return bool(len(self._positive) and self._positive.max() >= 40 * self._positive[:3].max())

    @property
    def knee(self) -> float:
        """In units. A logarithmic axis is linear up to here, which gives step 0 a place."""
        return 10.0 ** round(math.log10(self._positive[:3].max())) if len(self._positive) else 1.0


class Look(NamedTuple):
    """One of the palette, or a shade from first to last among many. With neither it is grey."""

    colour: int | None = None
    shade: float | None = None


class Line(NamedTuple):
    name: str  # in the legend
    series: Series
    look: Look = Look(0)
    # A reference is dashed, and a seed lies faintly behind the mean of several.
    role: Literal["value", "reference", "seed"] = "value"
    key: Key | None = None  # by which a finding links to it
    of: str = ""  # for a reference, the only line that it applies to
    on_right: bool = False  # it has the second axis
    steps_per_unit: int = 0  # where they are not its panel's


class Shading(NamedTuple):
    before: float
    after: float
    kind: str  # "phase", or a kind of landmark such as "transition up"
    label: str = ""


class Panel(NamedTuple):
    title: str
    y_label: str
    lines: Sequence[Line]
    time: Timeline
    log_y: bool = False  # where the values span enough
    shadings: Sequence[Shading] = ()
    crossing: float | None = None  # a step

    @property
    def values(self) -> list[Line]:
        return [line for line in self.lines if line.role == "value"]

    def per_unit(self, line: Line) -> int:
        return line.steps_per_unit or self.time.steps_per_unit


class Chart(NamedTuple):
    """Series over time.

    `strips` are low panels above each other, a `heatmap` has a row for each line, and `crossing`
    gives each of two lines an axis that it fills.
    """

    panels: Sequence[Panel]
    kind: Literal["lines", "strips", "heatmap", "crossing"] = "lines"
    columns: int = 0
    value_label: str = ""  # of a heatmap's colours
    # The page opens it as a grid over time, with a row for each line or for each panel.
    grid_rows: Literal["", "lines", "panels"] = ""


class Estimate(NamedTuple):
    """A delay, in units of time. An end of its 95% interval is None where nothing bounds it."""

    at: float  # the time of freezing, or the index of a row
    delay: float
    low: float | None
    high: float | None
    censored: bool
    verdict: str = ""


class DelayLine(NamedTuple):
    name: str
    look: Look
    estimates: Sequence[Estimate]


class DelayPanel(NamedTuple):
    title: str
    lines: Sequence[DelayLine]
    tolerance: float


class Delays(NamedTuple):
    """What freezing did: against the time of freezing, or with a row for each part."""

    panels: Sequence[DelayPanel]
    unit: str
    at_label: str = ""
    rows: Sequence[str] = ()
    columns: int = 1
