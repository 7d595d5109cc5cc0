"""A table's cells. The page shows each as text, and a CSV file gives each number a column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trace_analysis.report.words import number


class Cell(NamedTuple):
    """A measured value."""

    value: float
    error: float = float("nan")
    note: str = ""

    def __str__(self) -> str:
        flagged = " †" if self.note and self.value == self.value else ""
        return number(self.value) + (f" ± {self.error:.2g}" if self.error > 0 else "") + flagged

    @property
    def fields(self) -> Mapping[str, Any]:
        error = self.error if math.isfinite(self.error) else ""
        return {"": self.value, "stderr": error, "note": self.note}


class Shown(NamedTuple):
    """Text for the page, and the values that it stands for, by what their columns' names end in."""

    text: str
    fields: Mapping[str, Any]

    def __str__(self) -> str:
        return self.text


def _fields(cell: Any) -> Mapping[str, Any]:
    if isinstance(cell, Cell | Shown):
        return cell.fields
    return {} if isinstance(cell, str) and not cell else {"": cell}


def in_columns(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[list[Any]]:
    """The header and then the rows of a CSV file."""
    fields = [list(map(_fields, row)) for row in rows]
    columns = [
        (index, ending)
        for index in range(len(header))
        for ending in dict.fromkeys(name for row in fields for name in row[index]) or [""]
    ]
    yield [f"{header[index]} {ending}".strip() for index, ending in columns]
    for row in fields:
        yield [row[index].get(ending, "") for index, ending in columns]
