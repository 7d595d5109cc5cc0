"""Numbers and lists as a sentence gives them, and as a table's cells do."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_SHORT = 36  # characters


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def some_of(items: Sequence[str], most: int) -> str:
    if len(items) <= most:
        return listed(items)
    return listed([*items[:most], f"{len(items) - most} more"])


def short_names(names: Sequence[str]) -> dict[str, str]:
    """For a legend. Long names lose the words that they all have, and then their ends."""
    if max(map(len, names), default=0) <= _SHORT:
        return {name: name for name in names}
    words = {name: re.findall(r"[^\W_]+(?:[.-]\d+)*[\W_]*|[\W_]+", name) for name in names}
    shared = set.intersection(*map(set, words.values()))
    short = {}
    for name, own in words.items():
        text = re.sub("…+", "…", "".join("…" if word in shared else word for word in own))
        text = name if len(name) <= _SHORT or text == "…" else text
        short[name] = text if len(text) <= _SHORT else text[: _SHORT - 1] + "…"
    if len(set(short.values())) < len(short):
        return {name: f"{place}: {text}" for place, (name, text) in enumerate(short.items(), 1)}
    return short


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def number(value: float) -> str:
    if not math.isfinite(value):
        return "undefined"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def in_full(value: float) -> str:
    """For times, of which every whole digit counts."""
    return f"{value:,.0f}" if 100 <= abs(value) < 2**63 else number(value)


def numbers(values: Sequence[float]) -> list[str]:
    """With enough digits to show how the finite `values` differ."""
    gaps = [abs(b - a) for a, b in itertools.pairwise(values) if a != b]
    largest = max(map(abs, values))
    if not gaps or min(gaps) >= largest / 100:
        return [number(value) for value in values]
    digits = 2 + math.ceil(math.log10(largest / min(gaps)))
    return [f"{value:,.{digits}g}" for value in values]


class Cell(NamedTuple):
    """Text for the page, and the values that it stands for, which each get a column of a CSV file.

    `fields` are by what their columns' names end in: "stderr" under "loss" is "loss stderr".
    """

    text: str
    fields: Mapping[str, Any]

    def __str__(self) -> str:
        return self.text


def measured(value: float, error: float, note: str = "") -> Cell:
    """As "1.28 ± 0.02 †", where the dagger says that the value has a note."""
    text = f"{number(value)} ± {error:.2g}" if error > 0 else number(value)
    if note and not math.isnan(value):
        text += " †"
    return Cell(text, {"": value, "stderr": error if math.isfinite(error) else "", "note": note})


def change(value: float, error: float) -> str:
    """As "+1.28 ± 0.02", on one line."""
    text = ("+" if value > 0 else "") + measured(value, error).text
    return text.replace("-", "−", value < 0).replace(" ", "\N{NO-BREAK SPACE}")


def _fields(cell: Any) -> Mapping[str, Any]:
    if isinstance(cell, Cell):
        return cell.fields
    return {} if cell == "" else {"": cell}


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
