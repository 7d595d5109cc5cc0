"""A report as data: headings, text, figures and tables in order, for a renderer to write."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from matplotlib.figure import Figure

from trace_analysis.report import style
from trace_jax.errors import unknown


class Cell(NamedTuple):
    """A measured value in a table."""

    value: float
    error: float = float("nan")
    note: str = ""

    def __str__(self) -> str:
        flagged = " †" if self.note and self.value == self.value else ""
        return (
            style.number(self.value) + (f" ± {self.error:.2g}" if self.error > 0 else "") + flagged
        )


class Heading(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    text: str
    kind: Literal["", "aside", "warning"]


class Bullets(NamedTuple):
    items: list[str]


class Picture(NamedTuple):
    title: str
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


class Table(NamedTuple):
    title: str
    name: str  # of its file, if it has one
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    folded: bool


Block = Heading | Paragraph | Bullets | Picture | Table


class Document:
    """Nothing is drawn or written while one is put together."""

    def __init__(self, title: str, subtitle: str) -> None:
        self.title, self.subtitle = title, subtitle
        self.blocks: list[Block] = []
        self._names: set[str] = set()

    def _file_name(self, title: str) -> str:
        name = stem = (
            re.sub(r"[^a-z0-9]+", "-", title.lower().replace("'", "")).strip("-")[:80] or "figure"
        )
        while name in self._names:
            name = f"{stem}-{len(self._names)}" if name == stem else f"{name}x"
        self._names.add(name)
        return name

    def section(self, title: str) -> None:
        self.blocks.append(Heading(title))

    def paragraph(self, text: str, kind: Literal["", "aside", "warning"] = "") -> None:
        self.blocks.append(Paragraph(text, kind))

    def bullets(self, items: Iterable[str]) -> None:
        self.blocks.append(Bullets(list(items)))

    def figure(
        self, title: str, draw: Callable[[], Figure], caption: str = "", name: str = ""
    ) -> None:
        self.blocks.append(Picture(title, self._file_name(name or title), caption, draw))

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

    def draw(self, name: str) -> Figure:
        pictures = {block.name: block for block in self.blocks if isinstance(block, Picture)}
        if name not in pictures:
            raise unknown("figure", name, pictures)
        with style.literal_text():
            return pictures[name].draw()
