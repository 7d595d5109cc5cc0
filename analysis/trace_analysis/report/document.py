"""A report as data: its time axis, its charts, and its blocks of text, figures and tables.

The page and matplotlib each draw from these records, so the two show the same.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from trace_analysis.findings.explanations import Patterns
from trace_analysis.findings.records import Occasion, Passage
from trace_analysis.findings.stages import stage_in_words
from trace_analysis.findings.timing import Timing
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.report.thinning import thinned
from trace_analysis.report.words import Cell, in_full
from trace_analysis.store.results import Key, Series
from trace_jax.errors import unknown

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#777777"
SIGNED = ("#E68C28", "#F7F7F7", "#3B9AD1")  # from below 0 to above it
# By the kind of a `Shading`, its colour and the hatching that tells it apart in print.
SHADINGS = {
    "phase": (COLOURS[4], ""),
    "half-way": (COLOURS[5], ""),
    "transition up": (COLOURS[4], ""),
    "transition down": (COLOURS[5], "///"),
    "peak": (COLOURS[1], "|||"),
    "trough": (COLOURS[0], "---"),
    "onset": (COLOURS[2], "..."),
    "spike": (COLOURS[3], "xxx"),
    "setback": (COLOURS[1], "++"),
}
# By the cause of an `Occasion`, the colour of its line and its name in a legend.
OCCASIONS = {
    "epoch": ("#BBBBBB", "an epoch starts"),
    "schedule": (COLOURS[2], "the learning rate turns"),
    "resume": (COLOURS[3], "training is resumed"),
}
_BUCKETS_IN_A_CHART, _BUCKETS_IN_A_LINE = 40_000, (200, 2_000)
_THINNED = (
    "A long series is drawn by the least and the greatest value of each short stretch, so no "
    "spike is lost. metrics.csv has every value."
)


class Timeline(NamedTuple):
    """A run's time axis, and what is drawn across every panel. All are in steps."""

    unit: str  # in which a reader sees them: "step" or "epoch"
    steps_per_unit: int
    steps: np.ndarray
    stages: Mapping[str, int | None] = {}
    gaps: tuple[int, ...] = ()  # the damaged checkpoints
    is_linear: bool = False  # however many decades it spans
    occasions: Sequence[Occasion] = ()

    def when(self, step: float) -> str:
        return in_full(step / self.steps_per_unit)

    def at(self, step: float) -> str:
        return f"{self.unit} {self.when(step)}"

    def span(self, before: float, after: float) -> str:
        return f"{self.unit}s {self.when(before)} and {self.when(after)}"

    def in_units(self, before: float, after: float) -> tuple[float, float]:
        return before / self.steps_per_unit, after / self.steps_per_unit

    def cell(self, step: float | None) -> float | str:
        """For a table: in units, as a whole number if it is one, and empty if there is none."""
        if step is None:
            return ""
        units = step / self.steps_per_unit
        return int(units) if units % 1 == 0 else units

    def range_cell(self, first: int | None, last: int | None) -> Cell:
        if first is None or last is None:
            return Cell("", {})
        text = " to ".join(map(self.when, sorted({first, last})))
        return Cell(text, {"from": self.cell(first), "to": self.cell(last)})

    @property
    def reached(self) -> dict[float, list[str]]:
        """The stages that were complete, by their time in units."""
        reached: dict[float, list[str]] = {}
        for name, step in self.stages.items():
            if step is not None:
                reached.setdefault(step / self.steps_per_unit, []).append(stage_in_words(name))
        return reached

    @property
    def _positive(self) -> np.ndarray:
        return self.steps[self.steps > 0] / self.steps_per_unit

    @property
    def spans_decades(self) -> bool:
        if self.is_linear or not len(self._positive):
            return False
        return bool(self._positive.max() >= 40 * self._positive[:3].max())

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
    of: str = ""  # the only line that a reference applies to, or the mean that a seed is in
    on_right: bool = False  # it has the second axis
    steps_per_unit: int = 0  # where they are not its panel's


class Shading(NamedTuple):
    before: float
    after: float
    kind: str  # one of `SHADINGS`
    label: str = ""


class Panel(NamedTuple):
    title: str
    y_label: str
    lines: Sequence[Line]
    time: Timeline
    log_y: bool = False  # where the values span enough
    shadings: Sequence[Shading] = ()
    crossing: float | None = None  # a step
    top: float | None = None  # of the axis, where a run that diverged would flatten the rest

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

    @property
    def lines(self) -> list[Line]:
        return [line for panel in self.panels for line in panel.lines]


class Estimate(NamedTuple):
    """A delay, in units of time. An end of its 95% interval is None where nothing bounds it."""

    at: float  # the time of the fork, or the index of a row
    delay: float
    low: float | None
    high: float | None
    censored: bool
    text: str  # all that in words, with the verdict


class DelayLine(NamedTuple):
    name: str
    look: Look
    estimates: Sequence[Estimate]


class DelayPanel(NamedTuple):
    title: str
    lines: Sequence[DelayLine]
    tolerance: float


class Delays(NamedTuple):
    """What forks did: against the time of forking, or with a row for each.

    With a `value_label` they are other estimates, and `guide` names the line at the `tolerance`.
    """

    panels: Sequence[DelayPanel]
    unit: str
    at_label: str = ""
    rows: Sequence[str] = ()
    columns: int = 1
    value_label: str = ""
    guide: str = "tolerance"


class GridPanel(NamedTuple):
    title: str
    values: Sequence[Sequence[float | None]]  # by row, then column
    texts: Sequence[Sequence[str]]  # what the page says of each cell
    reach: float  # the size of value that gets the full colour


class Grid(NamedTuple):
    """Cells that are blue above 0 and orange below, with the same axes in each panel."""

    panels: Sequence[GridPanel]
    rows: Sequence[str]
    columns: Sequence[str]


class Stretch(NamedTuple):
    """When one thing changed, on its row of `Stretches`."""

    row: str
    timing: Timing
    is_gain: bool
    text: str  # that in words


class Stretches(NamedTuple):
    """Changes on one time axis: each one's half-way point, the interval of that, and its span."""

    stretches: Sequence[Stretch]
    time: Timeline

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(one.row for one in self.stretches))

    @property
    def panels(self) -> Sequence["Stretches"]:
        return [self]


Drawable = Chart | Delays | Grid | Stretches


class Link(NamedTuple):
    """To the figure that draws the series `key`, or to the block whose title is `to`.

    With both, it is to that series in that figure, where its name is `line`.
    """

    text: str
    key: Key | None = None
    span: tuple[float, float] | None = None  # to mark, in units of time
    to: str = ""
    line: str = ""
    file: str = ""  # in place of all those: a path from the report's folder


class Claim(NamedTuple):
    text: str
    links: Sequence[Link] = ()
    note: str = ""  # a baseline or a definition, in small print
    command: str = ""  # that the text leads up to


class Heading(NamedTuple):
    text: str
    in_notebook: bool = False  # whether a notebook shows the text under it


class Paragraph(NamedTuple):
    text: str
    kind: Literal["", "aside", "warning"] = ""


class Bullets(NamedTuple):
    claims: Sequence[Claim]


class Picture(NamedTuple):
    title: str
    chart: Drawable
    caption: str = ""
    name: str = ""  # of its files; by default the document makes one of the title

    @property
    def anchor(self) -> str:
        return f"figure-{self.name}"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    folded: bool = False
    saved: bool = True  # as a CSV file too
    name: str = ""  # of that file, as for a `Picture`
    file: str = ""  # in place of that: one in the run folder that has all of which this has some


class Passages(NamedTuple):
    """Tokens coloured by the fall in their loss, or by the loss itself if the two steps are one."""

    title: str
    caption: str
    source: str  # what each is a stretch of, such as "Validation example"
    passages: Sequence[Passage]
    shows_gain: bool
    anchor: str
    quantity: str = ""  # what the fall stands for, where it is not one of a loss


class Card(NamedTuple):
    """A phase: by heading, such as "Changed inside", what is claimed of it, if anything."""

    number: int
    when: str
    title: str
    parts: Mapping[str, Sequence[Claim]]
    folded: Mapping[str, Sequence[Claim]]


class Bar(NamedTuple):
    name: str
    share: float  # of the full length, to either side
    text: str


class Tile(NamedTuple):
    """The answer to one question, with a small picture of it or some bars."""

    question: str
    claims: Sequence[Claim]
    sureness: str = ""  # in a few words
    is_firm: bool = False  # whether those say that it has passed a test
    picture: Picture | None = None
    bars: Sequence[Bar] = ()


class Board(NamedTuple):
    """The answers about one skill, side by side."""

    title: str
    verdict: str
    tiles: Sequence[Tile]


class Fold(NamedTuple):
    title: str
    blocks: Sequence[Any]
    is_open: bool = False


Block = Heading | Paragraph | Bullets | Picture | Table | Passages | Card | Board | Fold
_Saved = TypeVar("_Saved", Picture, Table)


@dataclasses.dataclass
class Document:
    """The first screen has the `cautions`, the `opening` by heading, and the `lead` figure. The
    `answers` follow, and then what the report is `about`. The `blocks` are the evidence.

    Empty lists, tables and folds are left out, and each figure and table gets a name of its own.
    """

    title: str
    time: Timeline
    blocks: Sequence[Block]
    cautions: Sequence[str] = ()
    opening: Mapping[str, Sequence[Claim]] = dataclasses.field(default_factory=dict)
    lead: Picture | None = None
    answers: Sequence[Block] = ()
    about: Mapping[str, Sequence[Claim]] = dataclasses.field(default_factory=dict)
    patterns: Patterns | None = None

    def __post_init__(self) -> None:
        taken: set[str] = set()
        self.lead = self.lead and _named(_light(self.lead), taken)
        self.blocks = list(_settled(self.blocks, taken))
        self.answers = list(_settled(self.answers, taken))

    def _tiles(self) -> list[Tile]:
        return [tile for block in self.answers if isinstance(block, Board) for tile in block.tiles]

    def opening_lines(self) -> Iterator[str]:
        """The first screen as plain text."""
        yield from (f"Caution. {text}" for text in self.cautions)
        answers = [(tile.question, tile.claims) for tile in self._tiles()]
        for heading, claims in (*self.opening.items(), *answers, *self.about.items()):
            if claims:
                yield heading
                yield from (f"  {claim.text}" for claim in claims)

    def small_pictures(self) -> list[Picture]:
        """Those of the tiles. They repeat a part of some figure, and so have no files."""
        return [tile.picture for tile in self._tiles() if tile.picture]

    def linked_series(self) -> set[Key]:
        lists = [*self.opening.values(), *(x.claims for x in self._tiles()), *self.about.values()]
        return linked_series([*map(Bullets, lists), *self.blocks])

    def walk(self) -> list[Block]:
        """Every block, with what folds hold in their place."""
        return [*filter(None, [self.lead]), *_flattened([*self.answers, *self.blocks])]

    def pictures(self) -> dict[str, Picture]:
        return {block.name: block for block in self.walk() if isinstance(block, Picture)}

    def picture(self, name: str) -> Picture:
        if name not in (pictures := self.pictures()):
            raise unknown("figure", name, pictures)
        return pictures[name]


def linked_series(blocks: Iterable[Block]) -> set[Key]:
    """Those that some claim links to."""
    lists: list[Sequence[Claim]] = []
    for block in _flattened(blocks):
        if isinstance(block, Card):
            lists += [*block.parts.values(), *block.folded.values()]
        elif isinstance(block, Bullets):
            lists.append(block.claims)
    return {link.key for claims in lists for claim in claims for link in claim.links if link.key}


def _flattened(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from _flattened(block.blocks) if isinstance(block, Fold) else (block,)


def _settled(blocks: Iterable[Block], taken: set[str]) -> Iterator[Block]:
    for block in blocks:
        match block:
            case Bullets(claims=[]) | Table(rows=[]):
                pass
            case Fold():
                if inner := list(_settled(block.blocks, taken)):
                    yield block._replace(blocks=inner)
            case Board():
                tiles = [
                    tile._replace(picture=tile.picture and _named(_light(tile.picture), taken))
                    for tile in block.tiles
                ]
                yield block._replace(tiles=tiles)
            case Picture():
                yield _named(_light(block), taken)
            case Table(saved=True):
                yield _named(block, taken)
            case _:
                yield block


def _named(block: _Saved, taken: set[str]) -> _Saved:
    taken.add(name := _free_name(block.name or block.title, taken))
    return block._replace(name=name)


def _light(picture: Picture) -> Picture:
    """With its long logged series thinned, for the page and for the figure's files alike."""
    chart = picture.chart
    if not isinstance(chart, Chart) or not chart.lines:
        return picture
    buckets = int(np.clip(_BUCKETS_IN_A_CHART // len(chart.lines), *_BUCKETS_IN_A_LINE))

    def is_long(line: Line) -> bool:
        return bool(line.key and line.key.signal == LOG and len(line.series.steps) > 2 * buckets)

    def light(line: Line) -> Line:
        return line._replace(series=thinned(line.series, buckets)) if is_long(line) else line

    if not any(map(is_long, chart.lines)):
        return picture
    panels = [panel._replace(lines=list(map(light, panel.lines))) for panel in chart.panels]
    caption = f"{picture.caption} {_THINNED}".strip()
    return picture._replace(chart=chart._replace(panels=panels), caption=caption)


def _free_name(title: str, taken: set[str]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower().replace("'", "")).strip("-")[:80] or "figure"
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)
