"""Tables with a sentence to a row: CSV, TSV and parquet."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_data import files
from trace_data.corpus import Sentence
from trace_data.errors import DataError, require
from trace_data.files import Document, normalised
from trace_data.formats.records import from_record

SEPARATORS = "\t,;|"
_TEXT_NAMES = ("text", "sentence")
_HEADER_WITHIN = 10  # lines, which leaves room for a title
_OPENING = 100  # rows
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)


class Header(NamedTuple):
    line: int  # from 1
    separator: str
    names: list[str]  # in lower case
    is_padded: bool = False  # with spaces around its cells


def cells_of(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])


def _is_title(above: Sequence[str], separator: str, width: int) -> bool:
    """Lines that fill fewer cells than the header, or one or two that a blank line sets apart."""
    filled = [sum(bool(cell.strip()) for cell in cells_of(line, separator)) for line in above]
    is_apart = bool(filled) and not filled[-1] and sum(map(bool, filled)) <= 2
    return is_apart or max(filled, default=0) < width


def find_header(document: Document, text_column: str) -> Header | None:
    """The line that has the text column's name as a cell, under any usual separator.

    A table without one gives its column by place, and has a header of such places at line 0.
    """
    lines = [line for _, line in itertools.islice(document.lines(), _HEADER_WITHIN)]
    if text_column.isdecimal():
        for separator in SEPARATORS:
            width = max(len(cells_of(line, separator)) for line in lines)
            if width >= max(2, int(text_column)) and int(text_column):
                return Header(0, separator, [str(place + 1) for place in range(width)])
        return None
    wanted = {text_column.strip().lower()} if text_column else set(_TEXT_NAMES)
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            names = [cell.strip().lower() for cell in cells_of(line, separator)]
            if wanted.intersection(names) and _is_title(lines[:number], separator, len(names)):
                is_alone = len(names) == 1 and document.suffix != ".tsv"
                is_padded = any(cell != cell.strip() for cell in cells_of(line, separator))
                return Header(number + 1, "," if is_alone else separator, names, is_padded)
    return None


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The limit is one for the whole process, so it is put back."""
    limit = csv.field_size_limit(files.MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


class _Row(NamedTuple):
    line: int  # its first
    cells: list[str]
    written: list[str]  # the cells with their own spaces, line endings and accents


def _rows(document: Document, header: Header) -> Iterator[_Row]:
    """Those after the header."""
    lines = [line.rstrip(" ") + "\n" for _, line in document.lines()][header.line :]
    written = itertools.islice(document.written_lines(), header.line, None)
    # Many tab-separated files quote nothing, and there a sentence may start with a quotation mark.
    is_quoted = header.separator != "\t" or _is_well_quoted(lines, len(header.names))
    dialect: dict[str, Any] = {
        "delimiter": header.separator,
        "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    }
    reader = csv.reader(
        lines, strict=True, skipinitialspace=is_quoted and len(header.names) > 1, **dialect
    )
    while (done := reader.line_num) < len(lines):
        start = header.line + done + 1
        try:
            with _cells_of_any_length():
                cells = next(reader)
                own = list(itertools.islice(written, reader.line_num - done))
                exact = csv.reader(own, skipinitialspace=header.is_padded, **dialect)
                row = _Row(start, cells, next(exact, []))
        except csv.Error as error:
            cause = f"the row cannot be read ({error}). Mend its quotes."
            raise document.error(start, cause) from None
        yield row


def _written_text(cells: Sequence[str], place: int, header: Header, sentence: Sentence) -> str:
    """Spaces around a cell are its own, unless the header's cells have them too.

    A space before a cell's opening quote shows that they are not, as its words then differ.
    """
    cell = "".join(cells[place : place + 1])
    if normalised(cell).split() != sentence.tokens:
        return sentence.text
    return cell.strip() if header.is_padded else cell


def _is_well_quoted(lines: Sequence[str], width: int) -> bool:
    """A cell with a tab and a line break may be rows that stray quotation marks have joined."""
    try:
        with _cells_of_any_length():
            rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return False
    if not any("\t" in cell and "\n" in cell for row in rows for cell in row):
        return True
    is_row_a_line = all(line.count("\t") + 1 == width for line in lines if line.strip())
    return not is_row_a_line and all(len(row) == width for row in rows if row)


def _refuse_printed_lists(document: Document, cells: Mapping[int, str]) -> None:
    """Most of these cells, which are by line, must be so, since real text may be about a list."""
    lines = [line for line, text in cells.items() if _PRINTED_LIST.fullmatch(text.strip())]
    if 2 * len(lines) > sum(map(bool, cells.values())):
        cause = "the text is a printed list. Join its words with spaces, or save it as JSON Lines."
        raise document.error(lines[0], cause)


def read_table(document: Document, text_column: str) -> Iterator[Sentence]:
    """A row with no text is passed over, as a blank line is."""
    if (header := find_header(document, text_column)) is None:
        first = next(line for _, line in document.lines() if line.strip())
        raise document.error(
            1,
            f"no column is named {text_column or ' or '.join(_TEXT_NAMES)}; the table starts with "
            f"{first[:80]!r}. Give --text_column the name of the text's column, "
            "or with no header its place from 1.",
        )
    wanted = [text_column.strip().lower()] if text_column else (*_TEXT_NAMES, "word", "token")
    if len(texts := [name for name in header.names if name in wanted]) > 1:
        raise document.error(
            header.line, f"the text could be {' or '.join(texts)}. Name one with --text_column."
        )
    width, place, rows = len(header.names), header.names.index(texts[0]), _rows(document, header)
    opening = list(itertools.islice(rows, _OPENING))
    own = slice(None) if width == 1 else slice(place, place + 1)
    _refuse_printed_lists(document, {row.line: "".join(row.cells[own]) for row in opening})
    for number, row, written in itertools.chain(opening, rows):
        if width == 1:
            row, written = [header.separator.join(row)], [header.separator.join(written)]
        record = dict(zip(header.names, map(str.strip, row), strict=False))
        # Files that were joined end to end have their header again.
        is_header = header.line and [cell.strip().lower() for cell in row] == header.names
        if is_header or not record.get(texts[0]):
            continue
        try:
            require(
                not any(map(str.strip, row[width:])),
                f"the row has {len(row)} cells and the header {width}. Put text that holds a "
                f"{header.separator!r} in quotes.",
            )
            sentence = from_record({"text": record[texts[0]], "split": record.get("split")}, "")
        except DataError as error:
            raise document.error(number, str(error)) from None
        text = _written_text(written, place, header, sentence)
        yield dataclasses.replace(sentence, text=text)


def _parquet_records(path: Path, data: bytes) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(
            f"{path}: reading parquet needs pyarrow. Run: pip install 'trace-jax[parquet]'"
        ) from error
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        size = 0
        for batch in file.iter_batches(batch_size=256):
            files.check_size(path, size := size + batch.nbytes)
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0][:160]
        raise DataError(
            f"{path}: this is no sound parquet file ({cause}). Copy it again."
        ) from error


def read_parquet(path: Path, data: bytes, text_column: str) -> Iterator[Sentence]:
    for number, record in enumerate(_parquet_records(path, data), 1):
        try:
            sentence = from_record(record, text_column)
        except DataError as error:
            raise DataError(f"{path}, row {number}: {error}") from None
        yield sentence
