"""Logs that are text: CSV and TSV, JSON Lines, and the Trainer's `trainer_state.json`."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_analysis.logs.steps import REMEDY, is_counter
from trace_analysis.logs.table import Table, listed, plain, table_of
from trace_data.errors import DataError, require
from trace_data.files import Document, read_document, suffix_of
from trace_data.formats import tables

_NUMBER = r'"?\d'
_OPENING = 2**16  # characters, from which a file in a folder is told to be a log


def is_json(document: Document) -> bool:
    is_named_so = suffix_of(document.path) in (".json", ".jsonl", ".ndjson")
    return is_named_so or bool(re.match(r"\s*(\{|\[\s*[]{])", document.opening(_OPENING)))


def is_json_lines(document: Document) -> bool:
    """Whatever its suffix: several trainers write such lines to a `.json` or a `log.txt`."""
    first, second, *_ = *filter(None, map(str.strip, document.opening_lines)), "", ""
    is_named_so = suffix_of(document.path) in (".jsonl", ".ndjson")
    return first[:1] == "{" and (is_named_so or (first[-1] == "}" and second[:1] == "{"))


def looks_like_log(path: Path, step: str | None) -> bool:
    """By its opening alone. What is empty or no text does not."""
    try:
        document = read_document(path, any_size=True)
        opening = document.opening(_OPENING)
        if not is_json(document):
            return suffix_of(path) in (".csv", ".tsv") and header_of(document, step) is not None
        is_of_records = is_json_lines(document) or opening.lstrip()[0] == "["
    except DataError:
        return False
    if not is_of_records and re.search(
        r'"log_history"|"results"\s*:\s*\{\s*"[^"]*"\s*:\s*\{', opening
    ):
        return True
    start = _NUMBER if is_of_records else rf"\[\s*{_NUMBER}"
    keys = set(re.findall(rf'"([^"]{{1,80}})"\s*:\s*{start}', opening))
    return any(plain(key) == plain(step) if step else is_counter(key) for key in keys)


def header_of(document: Document, step: str | None) -> tables.Header | None:
    """The line that names a column of steps."""
    cells = {
        cell.strip()
        for line in document.opening_lines[: tables.HEADER_WITHIN]
        for separator in tables.SEPARATORS
        for cell in tables.cells_of(line, separator)
        if not set(cell) & set(tables.SEPARATORS)
    }
    wanted = [step] if step else filter(is_counter, cells)
    return tables.find_header(document, [name.lower() for name in wanted])


def read_separated(document: Document, step: str | None) -> Table:
    if (header := header_of(document, step)) is None:
        first = next(line for line in document.opening_lines if line.strip())
        lack = f"is named {step!r}" if step else "is known to count steps"
        raise document.error(1, f"no column {lack}. The file starts with {first[:120]!r}. {REMEDY}")
    line = document.opening_lines[header.line - 1]
    names = [cell.strip() for cell in tables.cells_of(line, header.separator)]
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise document.error(header.line, f"two columns are named {listed(twice)}. Rename one.")
    cut = _cut_line(document, header)

    def records() -> Iterator[tuple[int, dict[str, str]]]:
        for number, cells in tables.read_rows(document, header, before=cut):
            if any(map(str.strip, cells[len(names) :])):
                raise document.error(
                    number,
                    f"the row has {len(cells)} cells and the header {len(names)}. Give each column "
                    "a name, and write numbers with decimal points and no commas.",
                )
            yield number, {x: cell for x, cell in zip(names, cells, strict=False) if x and cell}

    return _noting(table_of(document.path, records(), "line"), cut)


def _cut_line(document: Document, header: tables.Header) -> int | None:
    """The last line, if it has no ending and stops before its last cell or inside quotes."""
    ((number, line),) = collections.deque(document.lines(), 1)
    is_short = len(tables.cells_of(line, header.separator)) < len(header.names)
    return number if line.strip() and (is_short or line.count('"') % 2) else None


def read_json_lines(document: Document) -> Table:
    cut = None

    def records() -> Iterator[tuple[int, Any]]:
        nonlocal cut
        lines = ((number, line) for number, line in document.lines() if line.strip())
        for number, line in lines:
            try:
                record = document.parse_json(line, number)
            except DataError:
                if number == 1 or not line.lstrip().startswith("{") or next(lines, None):
                    raise
                cut = number
                return
            if not isinstance(record, dict):
                raise document.error(number, 'expected a record, like {"step": 1, "loss": 2.5}.')
            yield number, record

    table = table_of(document.path, records(), "line")
    return _noting(table, cut)


def _noting(table: Table, cut: int | None) -> Table:
    note = f"The last line of {table.source.name}, line {cut}, is cut short and left out."
    return dataclasses.replace(table, notes=(*table.notes, note)) if cut else table


def read_records(document: Document, records: Any) -> Table:
    """Those of one JSON document: a list of them, or a list of values under each name."""
    if isinstance(records, dict):
        lists = {name: own for name, own in records.items() if isinstance(own, list)}
        require(
            len(set(map(len, lists.values()))) == 1,
            f"{document.path} is no log. Give a list of records, each with its step.",
        )
        records = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    require(
        isinstance(records, list) and all(isinstance(record, dict) for record in records),
        f"{document.path} is no log. Give a list of records, each with its step.",
    )
    return table_of(document.path, enumerate(records, 1), "record")
