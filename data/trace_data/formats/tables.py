"""CSV and TSV tables with a sentence to a row, as people and spreadsheets save them.

The standard library's `csv` parses them. What is added here, and pyarrow.csv would lose, is finding
the header and the separator, a refusal that names the line, and text with its own spaces.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trace_data.corpus import Sentence, letters_of, normalised
from trace_data.errors import require
from trace_data.files import MAX_BYTES, Document, suffix_of
from trace_data.formats.records import WRITTEN_NAMES, sentence_of

SEPARATORS = "\t,;|"
HEADER_WITHIN = 10  # lines, which leaves room for a title
_OPENING = 100  # rows
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)


class Header(NamedTuple):
    line: int  # from 1
    separator: str
    names: list[str]  # in lower case
    is_padded: bool = False  # with spaces around its cells


def read_table(document: Document, text_column: str) -> Iterator[Sentence]:
    """A row with no text is passed over, as a blank line is."""
    if (header := text_header(document, text_column)) is None:
        first = next(line for _, line in document.lines() if line.strip())
        raise document.error(
            1,
            f"no column is named {text_column or ' or '.join(WRITTEN_NAMES)}; the table starts "
            f"with {first[:80]!r}. Give --text_column the name of the text's column, "
            "or with no header its place from 1.",
        )
    wanted = _names([text_column]) if text_column else (*WRITTEN_NAMES, "word", "token")
    text, *others = [name for name in header.names if name in wanted]
    if others:
        names = " or ".join([text, *others])
        raise document.error(
            header.line, f"the text could be {names}. Name one with --text_column."
        )
    width, rows = len(header.names), read_rows(document, header)
    opening, place = list(itertools.islice(rows, _OPENING)), header.names.index(text)
    _refuse_printed_lists(document, {line: "".join(row[place:][:1]) for line, row in opening})
    for line, row in itertools.chain(opening, rows):
        record = dict(zip(header.names, row, strict=False))
        if letters_of(record.get(text, "")):
            with document.blaming(line):
                require(
                    not any(map(str.strip, row[width:])),
                    f"the row has {len(row)} cells and the header {width}. Put text that holds a "
                    f"{header.separator!r} in quotes.",
                )
                yield sentence_of({"text": record[text], "split": record.get("split")})


def _refuse_printed_lists(document: Document, cells: Mapping[int, str]) -> None:
    """Most of these cells, which are by line, must be so, since real text may be about a list."""
    lines = [line for line, text in cells.items() if _PRINTED_LIST.fullmatch(text.strip())]
    if 2 * len(lines) > sum(map(bool, cells.values())):
        cause = "the text is a printed list. Join its words with spaces, or save it as JSON Lines."
        raise document.error(lines[0], cause)


def text_header(document: Document, text_column: str) -> Header | None:
    """A table without one gives its column by place, and has a header of such places at line 0."""
    if not text_column.isdecimal():
        return find_header(document, _names([text_column]) if text_column else WRITTEN_NAMES)
    lines = document.opening_lines[:HEADER_WITHIN]
    for separator in SEPARATORS:
        width = max(len(cells_of(line, separator)) for line in lines)
        if width > 1 and 1 <= int(text_column) <= width:
            return Header(0, separator, [str(place + 1) for place in range(width)])
    return None


def find_header(document: Document, wanted: Collection[str]) -> Header | None:
    """The line that has one of these names as a cell, under any usual separator."""
    lines = document.opening_lines[:HEADER_WITHIN]
    for (above, line), separator in itertools.product(enumerate(lines), SEPARATORS):
        cells = cells_of(line, separator)
        names = _names(cells)
        if set(wanted) & set(names) and _is_title(lines[:above], separator, len(names)):
            is_alone = len(names) == 1 and suffix_of(document.path) != ".tsv"
            is_padded = any(cell != cell.strip() for cell in cells)
            return Header(above + 1, "," if is_alone else separator, names, is_padded)
    return None


def cells_of(line: str, separator: str) -> list[str]:
    with _cells_of_any_length():
        return next(csv.reader([line], delimiter=separator), [])


def _names(cells: Sequence[str]) -> list[str]:
    return [normalised(cell).strip().lower() for cell in cells]


def _is_title(above: Sequence[str], separator: str, width: int) -> bool:
    """Lines that fill fewer cells than the header, or one or two that a blank line sets apart."""
    filled = [sum(bool(cell.strip()) for cell in cells_of(line, separator)) for line in above]
    is_apart = bool(filled) and not filled[-1] and sum(map(bool, filled)) <= 2
    return is_apart or max(filled, default=0) < width


def read_rows(
    document: Document, header: Header, before: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Those between the header and line `before`: each one's first line, and its cells as written.

    Each row is parsed twice. Without the spaces around its quotes it is read strictly, so that a
    broken quote is refused. As it stands, it gives the cells' own spaces and line endings.
    """
    width = len(header.names)
    own: list[str] = []  # the lines of the row that is being read

    def trimmed() -> Iterator[str]:
        for written in _lines_below(document, header, before):
            own.append(written)
            yield _trimmed(written)

    # Many tab-separated files quote nothing, and there a sentence may start with a quotation mark.
    is_quoted = header.separator != "\t" or _is_well_quoted(document, header, before)
    dialect: dict[str, Any] = {
        "delimiter": header.separator,
        "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    }
    reader = csv.reader(trimmed(), strict=True, skipinitialspace=is_quoted and width > 1, **dialect)
    while True:
        line = header.line + reader.line_num + 1
        own.clear()
        try:
            with _cells_of_any_length():
                if (cells := next(reader, None)) is None:
                    return
                exact = next(csv.reader(own, skipinitialspace=header.is_padded, **dialect), [])
        except csv.Error as error:
            cause = f"the row cannot be read ({error}). Mend its quotes."
            raise document.error(line, cause) from None
        if width == 1 and cells:  # nothing needs quotes there
            cells, exact = [header.separator.join(cells)], [header.separator.join(exact)]
        # Files that were joined end to end have their header again.
        if not header.line or _names(cells) != header.names:
            pairs = zip(cells, itertools.chain(exact, itertools.repeat("")), strict=False)
            yield line, [_written_cell(*pair, header.is_padded) for pair in pairs]


def _lines_below(document: Document, header: Header, before: int | None = None) -> Iterator[str]:
    lines = (line for _, line in document.lines(keep_ends=True))
    return itertools.islice(lines, header.line, before and before - 1)


def _trimmed(line: str) -> str:
    return line.rstrip(" \r\n") + "\n"


def _written_cell(trimmed: str, exact: str, is_padded: bool) -> str:
    """Spaces around a cell are its own, unless the header's cells have them too.

    A space before a cell's opening quote shows that they are not, as its words then differ.
    """
    if exact != trimmed and exact.split() != trimmed.split():
        return trimmed.strip()
    return exact.strip() if is_padded else exact


def _is_well_quoted(document: Document, header: Header, before: int | None) -> bool:
    """A cell with a tab and a line break may be rows that stray quotation marks have joined."""
    width, may_be_joined, all_fit = len(header.names), False, True
    lines = map(_trimmed, _lines_below(document, header, before))
    try:
        with _cells_of_any_length():
            for row in filter(None, csv.reader(lines, delimiter="\t", strict=True)):
                may_be_joined |= any("\t" in cell and "\n" in cell for cell in row)
                all_fit &= len(row) == width
    except csv.Error:
        return False
    tabs = (line.count("\t") for line in _lines_below(document, header, before) if line.strip())
    return not may_be_joined or (all_fit and any(count + 1 != width for count in tabs))


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The limit is one for the whole process, so it is put back."""
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
