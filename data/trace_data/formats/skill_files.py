"""The files of a skill, and each one's records as dicts, whatever its format."""

import ast
import contextlib
import itertools
import json
import re
import string
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from trace_data.errors import DataError, require
from trace_data.files import Document, read_bytes, read_document, suffix_of
from trace_data.formats import is_parquet, records, tables

T = TypeVar("T")
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".txt")
# What a download of a data set holds beside its data.
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict)|state)\..*", re.IGNORECASE)
_OPENING = 20  # lines
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", re.DOTALL)
_ARRAY = re.compile(r"array(?=\()|,\s*dtype=\w+")
_GAP = re.compile(r"^\s+$|(?<=[\d.}\]])\s+(?=[-\d{\[])")


def skill_files(path: Path) -> dict[str, Path]:
    """The file, or the data files in a folder and below it, each by its name."""
    if not path.is_dir():
        return {_stem(path): path}
    files: dict[str, Path] = {}
    for file in sorted(filter(Path.is_file, path.rglob("*"))):
        inside = file.relative_to(path)
        is_hidden = any(part.startswith((".", "~$")) for part in inside.parts)
        if suffix_of(file) in _SUFFIXES and not is_hidden and not _ABOUT.fullmatch(file.name):
            name = (inside.parent / _stem(file)).as_posix()
            require(
                files.setdefault(name, file) == file,
                f"{files[name]} and {file} would both be the skill {name!r}. Move one of them.",
            )
    require(files, f"{path} holds no file that ends in {', '.join(_SUFFIXES)}. Give one that does.")
    return files


def _stem(path: Path) -> str:
    is_compressed = suffix_of(path) != path.suffix.lower()
    return Path(path.stem).stem if is_compressed else path.stem


def read_records(path: Path, names: Collection[str], parse: Callable[[Any], T]) -> Iterator[T]:
    """Each record, parsed. A table's header is the line that has one of `names`."""
    if is_parquet(path, ""):
        return records.read_parquet(path, read_bytes(path), parse)
    document, suffix = read_document(path), suffix_of(path)
    filled = (line.strip() for _, line in document.lines() if line.strip())
    opening = list(itertools.islice(filled, _OPENING))
    if suffix in _JSON or re.match(r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"', "".join(opening[:3])):
        is_by_line = len(opening) > 1 and re.fullmatch(r'\{.*\}|".*"', opening[0])
        if is_by_line or (suffix != ".json" and opening[0][0] != "[" and opening[0] != "{"):
            return records.read_json_lines(document, parse)
        return _json_records(document, parse)
    header = tables.find_header(document, names)
    if suffix in _TABLES or (header and _fits(header, opening)):
        return _table_records(document, header or _header_by_shape(opening, names), parse)
    return (parse(line) for _, line in document.lines() if line.strip())


def _json_records(document: Document, parse: Callable[[Any], T]) -> Iterator[T]:
    """The list may be under a key of its own, as in {"version": 1, "data": [...]}."""

    def parse_all(record: Any) -> list[T]:
        keys = ("data", "examples", "records", "questions") if isinstance(record, dict) else ()
        lists = [record[key] for key in keys if isinstance(record.get(key), list)]
        inner = lists[0] if lists and all(isinstance(x, dict) for x in lists[0]) else [record]
        return list(map(parse, inner))

    return itertools.chain.from_iterable(records.read_json(document, parse_all))


def _fits(header: tables.Header, opening: list[str]) -> bool:
    """Prose may have the word "question" between commas, but its other lines will not fit."""
    widths = [len(tables.cells_of(line, header.separator)) for line in opening]
    return len(header.names) > 1 and 2 * widths.count(len(header.names)) > len(widths)


def _header_by_shape(opening: list[str], names: Collection[str]) -> tables.Header:
    """Of a table in which no name is known: its columns by place, MMLU's, or its first line."""
    separator = max(tables.SEPARATORS, key=lambda mark: len(tables.cells_of(opening[0], mark)))
    first = [cell.strip() for cell in tables.cells_of(opening[0], separator)]
    if any(map(str.isdecimal, names)):
        return tables.Header(0, separator, [str(place + 1) for place in range(len(first))])
    letters = list(string.ascii_lowercase[: len(first) - 2])
    if len(letters) > 1 and first[-1].lower() in letters and first[-1].isupper():
        return tables.Header(0, separator, ["question", *letters, "answer"])
    return tables.Header(1, separator, [cell.lower() for cell in first])


def _table_records(
    document: Document, header: tables.Header, parse: Callable[[Any], T]
) -> Iterator[T]:
    width = len(header.names)
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise document.error(header.line, f"two columns are named {twice[0]!r}. Rename one.")
    for line, row in tables.read_rows(document, header):
        if any(map(str.strip, row)):
            with document.blaming(line):
                require(
                    not any(map(str.strip, row[width:])),
                    f"the row has {len(row)} cells and the header {width}. Put text that holds a "
                    f"{header.separator!r} in quotes.",
                )
                cells = itertools.zip_longest(header.names, row[:width], fillvalue="")
                yield parse({name: cell for name, cell in cells if name})


def unprinted(value: Any, column: str) -> Any:
    """The list or dict in a table's cell, as JSON, Python or NumPy printed it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy prints no commas, and Python would join ['a' 'b'] into one string.
    parts = _STRING.split(value.strip())
    parts[::2] = [_GAP.sub(",", _ARRAY.sub("", between)) for between in parts[::2]]
    try:
        return ast.literal_eval("".join(parts))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise DataError(
            f'`{column}` holds {value[:40]!r}, which is not a list. Write it as JSON: ["a", "b"].'
        ) from None
