"""A report as data: its story, figures and tables in order, for a renderer to write."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from trace_analysis.findings.mechanisms.patterns import Patterns
from trace_analysis.findings.mechanisms.records import Passage
from trace_analysis.findings.wording import Wording
from trace_analysis.report.charts import Chart, Delays, Timeline
from trace_analysis.store.metrics import Key
from trace_jax.errors import unknown


class Link(NamedTuple):
    """To the figure that draws the series `key`, or to the block whose title is `to`.

    With both, it is to that series in that figure, and `line` names it where several have the key.
    """

    text: str
    key: Key | None = None
    span: tuple[float, float] | None = None  # to mark, in units of time
    to: str = ""
    line: str = ""


class Claim(NamedTuple):
    text: str
    links: Sequence[Link] = ()
    note: str = ""  # a baseline or a definition, in small print


class Heading(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    text: str
    kind: Literal["", "aside", "warning"]


class Bullets(NamedTuple):
    items: list[Claim]


class Picture(NamedTuple):
    title: str
    name: str  # of its files
    caption: str
    chart: Chart | Delays


class Table(NamedTuple):
    title: str
    name: str  # of its file, if it has one
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    folded: bool


class Passages(NamedTuple):
    """Tokens coloured by the fall in their loss, or by the loss itself if the two steps are one."""

    title: str
    caption: str
    passages: Sequence[Passage]
    shows_gain: bool


class Card(NamedTuple):
    """A phase: by heading, such as "Inside", what is claimed of it."""

    number: int
    when: str
    title: str
    span: tuple[float, float]
    parts: dict[str, list[Claim]]
    folded: dict[str, list[Claim]]


class Fold(NamedTuple):
    title: str
    blocks: list[Any]
    is_open: bool


Block = Heading | Paragraph | Bullets | Picture | Table | Passages | Card | Fold


def _flattened(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from _flattened(block.blocks) if isinstance(block, Fold) else (block,)


class Document:
    """Nothing is drawn or written while one is put together.

    The first screen has the `cautions`, the `opening` by heading, and the `lead` figure.
    """

    def __init__(self, title: str, time: Timeline, wording: Wording | None = None) -> None:
        self.title, self.time, self.wording = title, time, wording or Wording()
        self.cautions: list[str] = []
        self.opening: dict[str, list[Claim]] = {}
        self.lead: Picture | None = None
        self.blocks: list[Block] = []
        self.patterns: Patterns | None = None
        self._names: set[str] = set()

    def _file_name(self, title: str) -> str:
        stem = (
            re.sub(r"[^a-z0-9]+", "-", title.lower().replace("'", "")).strip("-")[:80] or "figure"
        )
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        name = next(x for x in itertools.chain([stem], numbered) if x not in self._names)
        self._names.add(name)
        return name

    def section(self, title: str) -> None:
        self.blocks.append(Heading(title))

    def paragraph(self, text: str, kind: Literal["", "aside", "warning"] = "") -> None:
        self.blocks.append(Paragraph(text, kind))

    def bullets(self, items: Iterable[str | Claim]) -> None:
        if claims := [Claim(item) if isinstance(item, str) else item for item in items]:
            self.blocks.append(Bullets(claims))

    @contextlib.contextmanager
    def fold(self, title: str, *, is_open: bool = False) -> Iterator[None]:
        """What is added meanwhile is folded away under the title. An empty fold is left out."""
        start = len(self.blocks)
        yield
        if inner := self.blocks[start:]:
            self.blocks[start:] = [Fold(title, inner, is_open)]

    def figure(self, title: str, chart: Chart | Delays, caption: str = "", name: str = "") -> None:
        self.blocks.append(Picture(title, self._file_name(name or title), caption, chart))

    def lead_figure(self, title: str, chart: Chart, caption: str, name: str) -> None:
        self.lead = Picture(title, self._file_name(name), caption, chart)

    def table(
        self,
        title: str,
        header: Sequence[str],
        rows: Sequence[Sequence[Any]],
        *,
        folded: bool = False,
        save: bool = True,
    ) -> None:
        self.blocks.append(
            Table(title, self._file_name(title) if save else "", header, rows, folded)
        )

    def walk(self) -> list[Block]:
        """Every block, with what folds hold in their place."""
        return [*filter(None, [self.lead]), *_flattened(self.blocks)]

    def pictures(self) -> dict[str, Picture]:
        return {block.name: block for block in self.walk() if isinstance(block, Picture)}

    def picture(self, name: str) -> Picture:
        if name not in (pictures := self.pictures()):
            raise unknown("figure", name, pictures)
        return pictures[name]

    def links(self) -> list[Link]:
        lists = list(self.opening.values())
        for block in self.walk():
            if isinstance(block, Card):
                lists += [*block.parts.values(), *block.folded.values()]
            elif isinstance(block, Bullets):
                lists.append(block.items)
        return [link for claims in lists for claim in claims for link in claim.links]
