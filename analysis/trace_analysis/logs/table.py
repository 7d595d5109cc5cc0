"""A log's records as sparse columns, before it is known which are steps, runs and metrics."""

import array
import collections
import dataclasses
import datetime
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_data.errors import DataError

_MISSING = {"", "-", "--", "—", "n/a", "na", "#n/a", "<na>", "none", "null"}
_WITH_COMMA = re.compile(r"[-+]?[\d.,]*\d,\d[\d.]*([eE][-+]?\d+)?%?")
_PRINTED_TENSOR = re.compile(r"(?:tensor|array|np\.float\d+)\(([^,()]+)(?:,[^()]*)?\)", re.I)
_NAMED_STEP = re.compile(r"(?:global_step|step|checkpoint)[-_]?(\d+)")
_DURATION = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d):(\d\d(?:\.\d+)?)")
_CLOCKS = {
    "_runtime", "_timestamp", "timestamp", "datetime", "date", "created_at", "elapsed",
    "elapsed_time", "time_elapsed", "elapsed_s", "elapsed_sec", "elapsed_seconds", "wall_time",
    "walltime", "wall_clock", "relative_time", "total_time", "train_runtime",
}  # fmt: skip


class Column(NamedTuple):
    rows: np.ndarray  # [points], rising: the records that have a value
    values: np.ndarray  # [points]

    def where(self, kept: Any) -> "Column":
        return Column(self.rows[kept], self.values[kept])

    def at(self, rows: np.ndarray, missing: Any = np.nan) -> np.ndarray:
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[places] == rows, self.values[places], missing)


@dataclasses.dataclass(frozen=True)
class Table:
    """No column is empty."""

    source: Path
    numbers: dict[str, Column]
    texts: dict[str, Column] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    starts: tuple[int, ...] = ()  # the rows at which a new process is known to have begun


def plain(name: str) -> str:
    """`train/Global Step` and `train.globalStep` are both `global_step`."""
    last = re.split(r"[/.]", name.strip())[-1]
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", last).lower()


def is_clock(name: str) -> bool:
    return plain(name) in _CLOCKS


def table_of(source: Path, records: Iterable[tuple[int, Mapping[str, Any]]], unit: str) -> Table:
    """The records come with their places in the file, which `unit` names: lines, say."""
    numbers: dict[str, tuple[Any, Any]] = collections.defaultdict(
        lambda: (array.array("q"), array.array("d"))
    )
    texts: dict[str, tuple[Any, Any]] = collections.defaultdict(lambda: (array.array("q"), []))
    for row, record in records:
        for name, cell in _flattened(record):
            if (value := parsed(name, cell)) is not None:
                rows, values = (texts if isinstance(value, str) else numbers)[name]
                rows.append(row)
                values.append(value)
    table = Table(
        source,
        {name: Column(*map(np.asarray, column)) for name, column in numbers.items()},
        {name: Column(np.asarray(x), np.array(y, object)) for name, (x, y) in texts.items()},
    )
    return _of_one_kind(table, unit)


def _flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cell in record.items():
        if isinstance(cell, dict):
            yield from _flattened(cell, f"{prefix}{name}/")
        else:
            yield prefix + name, cell


def parsed(name: str, cell: Any) -> float | str | None:
    """None for a cell that is empty, or that holds what no curve is made of, such as a list."""
    if isinstance(cell, list) and len(cell) == 1:
        return parsed(name, cell[0])
    if isinstance(cell, float):
        return cell
    if isinstance(cell, bool) or not isinstance(cell, int | str) or cell == "":
        return None
    text = str(cell).strip()
    if "_" not in text:  # Python would read the name 2024_01 as a number
        try:
            return float(text)
        except ValueError:
            pass
    if text.lower() in _MISSING:
        return None
    if wrapped := _PRINTED_TENSOR.fullmatch(text) or _NAMED_STEP.fullmatch(text):
        return parsed(name, wrapped[1])
    if duration := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, duration.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if text.endswith("%") and isinstance(percent := parsed(name, text.rstrip("%")), float):
        return percent / 100
    if text[0] == "−":
        return parsed(name, text.replace("−", "-"))
    return _seconds(text) if is_clock(name) else sys.intern(text)


def _seconds(text: str) -> float | None:
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None


def _of_one_kind(table: Table, unit: str) -> Table:
    """Numbers among names are names. Text among numbers is a fault."""
    numbers, texts = dict(table.numbers), dict(table.texts)
    notes = []
    for name, column in table.texts.items():
        commas = column.where([bool(_WITH_COMMA.fullmatch(text)) for text in column.values])
        # One such text in every row is a setting, such as a list of layers.
        is_varied = name in numbers or len(set(commas.values)) > 1
        if 2 * len(commas.rows) > len(column.rows) and is_varied:
            raise DataError(
                f"{table.source}, {unit} {commas.rows[0]}: the comma in {commas.values[0]!r}, "
                f"under {name!r}, could mark decimals or thousands. Save the log with decimal "
                "points and no commas."
            )
        if len(set(column.values)) > len(column.rows) / 2 > 1 and column.values[0][0].isdigit():
            notes.append(f"{name} is left out: {column.values[0][:40]!r} is no plain number.")
        if name not in numbers:
            continue
        own = numbers.pop(name)
        if len(own.rows) > len(column.rows) and len(set(own.values)) > len(set(column.values)):
            raise DataError(
                f"{table.source}, {unit} {column.rows[0]}: {name!r} holds numbers, but here "
                f"{column.values[0][:40]!r}. Mend that value or remove it."
            )
        rows = np.concatenate([column.rows, own.rows])
        both = Column(rows, np.concatenate([column.values, as_text(own).values]))
        texts[name] = both.where(np.argsort(rows))
    return dataclasses.replace(table, numbers=numbers, texts=texts, notes=tuple(notes))


def as_text(column: Column) -> Column:
    return Column(column.rows, np.array([f"{value:.15g}" for value in column.values], object))


def distinct(values: np.ndarray) -> np.ndarray:
    """In order. Without the counts NumPy hashes them, which is far slower for a long log."""
    return np.unique(values, return_counts=True)[0]


def listed(names: Iterable[Any], most: int = 6) -> str:
    names = [str(name)[:60] for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
