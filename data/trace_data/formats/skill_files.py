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
from trace_data.files import MAX_LINE, Document, read_document, suffix_of
from trace_data.formats import is_parquet, records, tables

T = TypeVar("T")
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".txt")
# What a download of a data set holds beside its data.
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict)|state)\..*", re.IGNORECASE)
_TEXTS = (".txt", ".text", ".md", "")
_LIST_KEYS = ("data", "examples", "records", "questions", "corpus")
_OPENING = 20  # lines
_STRETCH = 2**16  # characters
_PUNCTUATION = re.compile(r"\s*([\[,])\s*")
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", re.DOTALL)
_ARRAY = re.compile(r"array(?=\()|,\s*dtype=\w+")
_GAP = re.compile(r"^\s+$|(?<=[\d.}\]])\s+(?=[-\d{\[])")


def skill_files(path: Path) -> dict[str, Path]:
    """The file, or the data files in a folder and below it, each by its name."""
    if not path.is_dir():
        return {stem_of(path): path}
    files: dict[str, Path] = {}
    for file in sorted(filter(Path.is_file, path.rglob("*"))):
        inside = file.relative_to(path)
        is_hidden = any(part.startswith((".", "~$")) for part in inside.parts)
        if suffix_of(file) in _SUFFIXES and not is_hidden and not _ABOUT.fullmatch(file.name):
            name = (inside.parent / stem_of(file)).as_posix()
            require(
                files.setdefault(name, file) == file,
                f"{files[name]} and {file} would both be the skill {name!r}. Move one of them.",
            )
    require(files, f"{path} holds no file that ends in {', '.join(_SUFFIXES)}. Give one that does.")
    return files


def stem_of(path: Path) -> str:
    is_compressed = suffix_of(path) != path.suffix.lower()
    return Path(path.stem).stem if is_compressed else path.stem


def read_records(
    path: Path, names: Collection[str], parse: Callable[[Any], T], blanks: bool = False
) -> Iterator[T]:
    """Each record, parsed as the file is read. A table's header is the line with one of `names`.

    With `blanks`, a row of empty cells and an empty line of plain text are records too.
    """
    if is_parquet(path, ""):
        return records.read_parquet(path, parse, any_size=True)
    document, suffix = read_document(path, any_size=True), suffix_of(path)
    opening = list(itertools.islice(filter(None, map(str.strip, document.opening_lines)), _OPENING))
    require(opening, f"{path}, line 1: the file opens with nothing but blank lines. Remove them.")
    if suffix in _JSON or re.match(r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"', "".join(opening[:3])):
        is_by_line = len(opening) > 1 and re.fullmatch(r'\{.*\}|".*"', opening[0])
        if is_by_line or (suffix != ".json" and opening[0][0] != "[" and opening[0] != "{"):
            return records.read_json_lines(document, parse)
        return _json_records(document, parse, is_list=opening[0][0] == "[")
    header = _mmlu_header(opening, names) or tables.find_header(
        document, [name for name in names if not name.isdecimal()]
    )
    has_tabs = len(opening) > 1 and all("\t" in line for line in opening)
    if suffix in _TABLES or has_tabs or (header and _fits(header, opening)):
        return _table_records(document, header or _header_by_shape(opening, names), parse, blanks)
    require(
        suffix in _TEXTS,
        f"{path}: a skill is a file of {', '.join(_SUFFIXES)}. Name plain text .txt.",
    )
    return (parse(line) for line in text_lines(document) if blanks or line.strip())


def text_lines(document: Document) -> Iterator[str]:
    """Nothing follows the last line's ending."""
    return (line.rstrip("\r\n") for _, line in document.lines(keep_ends=True) if line)


def _json_records(document: Document, parse: Callable[[Any], T], is_list: bool) -> Iterator[T]:
    found = _list_items(document) if is_list else _inner_list(document.parse_json(document.text))
    for number, record in enumerate(found, 1):
        try:
            yield parse(record)
        except DataError as error:
            raise DataError(f"{document.path}, record {number}: {error}") from None


def _inner_list(content: Any) -> list[Any]:
    """The records may be under a key of their own, as in {"version": 1, "data": [...]}."""
    values = [content.get(key) for key in _LIST_KEYS] if isinstance(content, dict) else []
    return next((value for value in values if isinstance(value, list)), [content])


def _list_items(document: Document) -> Iterator[Any]:
    """Of a JSON list, of which only a stretch is held at a time."""
    pieces, text, end, before = document.lines_or_pieces(_STRETCH), "", 0, "["
    while len(text) - end < MAX_LINE:
        mark = _PUNCTUATION.match(text, end)
        if mark and mark[1] == before and (stop := _end_of_value(text, mark.end())):
            yield document.parse_json(text[mark.end() : stop])
            end, before = stop, ","
        elif more := _next_stretch(pieces, max(_STRETCH, len(text) - end)):
            text, end = text[end:] + more, 0
        else:
            break
    if "".join(text[end:].split()) != ("]" if before == "," else "[]"):
        document.parse_json(document.text)  # this names the line that is broken
        raise document.error(1, f"a record is over {MAX_LINE:,} characters. Split it into several.")


def _end_of_value(text: str, first: int) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, first)[1]
    except (ValueError, RecursionError):  # it is cut short, or it is broken
        return None


def _next_stretch(pieces: Iterator[str], size: int) -> str:
    taken = []
    while size > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size -= len(piece)
    return "".join(taken)


def _fits(header: tables.Header, opening: list[str]) -> bool:
    """Prose may have the word "question" between commas, but its other lines will not fit."""
    widths = [len(tables.cells_of(line, header.separator)) for line in opening]
    return len(header.names) > 1 and 2 * widths.count(len(header.names)) > len(widths)


def _separator(line: str) -> str:
    return max(tables.SEPARATORS, key=lambda mark: len(tables.cells_of(line, mark)))


def _mmlu_header(opening: list[str], names: Collection[str]) -> tables.Header | None:
    """MMLU's files have none, and each row ends in a letter. An option may look like a name."""
    separator = _separator(opening[0])
    rows = [tables.cells_of(line, separator) for line in opening]
    letters = list(string.ascii_uppercase[: max(0, len(rows[0]) - 2)])
    answers = {row[-1].strip() for row in rows if len(row) == len(rows[0])}
    if len(letters) < 2 or not answers <= {*letters} or any(map(str.isdecimal, names)):
        return None
    return tables.Header(0, separator, ["question", *map(str.lower, letters), "answer"])


def _header_by_shape(opening: list[str], names: Collection[str]) -> tables.Header:
    """Of a table in which no name is known: its columns by place, or its first line."""
    separator = _separator(opening[0])
    first = [cell.strip() for cell in tables.cells_of(opening[0], separator)]
    if any(map(str.isdecimal, names)):
        return tables.Header(0, separator, [str(place + 1) for place in range(len(first))])
    return tables.Header(1, separator, [cell.lower() for cell in first])


def _table_records(
    document: Document, header: tables.Header, parse: Callable[[Any], T], blanks: bool
) -> Iterator[T]:
    width = len(header.names)
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise document.error(header.line, f"two columns are named {twice[0]!r}. Rename one.")
    for line, row in tables.read_rows(document, header):
        if any(map(str.strip, row)) or (blanks and row):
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
