"""Which format a file is in, where the user does not say. Two possible readings are refused."""

import collections
import itertools
import re

from trace_data.files import Document
from trace_data.formats import rows, tables

_SAMPLE = 200  # lines


def _opening_blocks(document: Document) -> list[list[list[str]]]:
    found = itertools.islice(rows.blocks(document), _SAMPLE)
    cells = [[rows.cells_of(line) for _, line in block[:_SAMPLE]] for block in found]
    return [kept for block in cells if (kept := [row for row in block if row[0][:1] != "#"])]


def _tagged(blocks: list[list[list[str]]]) -> bool:
    """Whether the last column holds tags such as `B-ORG`, which no sentence ends in."""
    every = [row for block in blocks for row in block]
    tags = {row[-1] for row in every}
    is_bio = all(map(rows.SPAN_TAG.fullmatch, tags)) and len(tags) > 1 and min(map(len, every)) > 1
    return is_bio or any(row[0] == rows.DOCUMENT_MARK for row in every)


def _might_be_columns(blocks: list[list[list[str]]]) -> bool:
    widths = collections.Counter(len(row) for block in blocks for row in block)
    is_regular = max(widths.values(), default=0) >= 0.95 * widths.total()
    return is_regular and sum(len(block) > 1 for block in blocks) > 1


def _heads_a_table(header: tables.Header, document: Document) -> bool:
    """A sentence may hold the word "text" between commas, but the lines below will not fit it."""
    _, *below = lines = [
        line for _, line in itertools.islice(document.lines(), header.line - 1, _SAMPLE)
    ]
    widths = [len(tables.cells_of(line, header.separator)) for line in below if line.strip()]
    fits = 2 * widths.count(len(header.names)) > len(widths)
    return fits and len(header.names) > 1 and header.separator + " " not in lines[0]


def _table_separator(lines: list[str]) -> str:
    """One that parts every line into as many cells, some of them sentences, with names or ids."""
    for separator in tables.SEPARATORS if len(lines) > 2 else "":
        first, *rest = (tables.cells_of(line.strip(), separator) for line in lines)
        is_header = separator == "\t" or all(re.fullmatch(r"[\w.-]*", name) for name in first)
        has_text = any(" " in cell.strip() for row in rest for cell in row)
        has_ids = any(all(map(str.isdecimal, column)) for column in zip(*rest, strict=False))
        if (
            (is_header or has_ids)
            and has_text
            and {len(row) for row in rest} == {len(first)} != {1}
        ):
            return separator
    return ""


def format_of(document: Document, text_column: str) -> str:
    """By extension. Where that does not settle it, by how the text opens."""
    suffix, opening = document.suffix, document.text[:65536].lstrip()
    is_one_list = opening.startswith("[") and not re.match(r"\[[^\n]*\]\s*\n\s*\[", opening)
    one_record_a_line = re.match(r'\s*\{[^\n]*\}\s*\n\s*\{\s*"', document.text)
    if (suffix in (".jsonl", ".ndjson") and not is_one_list) or one_record_a_line:
        return "jsonl"
    is_json = re.match(r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"', opening)
    if suffix in (".json", ".jsonl", ".ndjson") or is_json:
        return "json"
    has_ten = re.search(r"^1(\t[^\t\n]+){9}\s*$", opening, re.MULTILINE)
    if suffix in (".conllu", ".conllup", ".cupt") or has_ten or rows.COLUMNS_HEADER.search(opening):
        return "conllu"
    header, blocks = tables.find_header(document, text_column), _opening_blocks(document)
    by_place = text_column.isdecimal()
    if (_tagged(blocks) and (not header or len(blocks) > 1)) or (
        by_place and _might_be_columns(blocks)
    ):
        return "columns"
    if suffix in (".csv", ".tsv"):
        return "columns" if _might_be_columns(blocks) and not header else "table"
    if suffix == ".conll":
        return "conllu" if blocks and len(blocks[0][0]) == 10 else "columns"
    lines = [line for line in opening.split("\n")[:_SAMPLE] if line.strip()]
    if header and (text_column or _heads_a_table(header, document)):
        return "table"
    if _might_be_columns(blocks):
        raise document.error(
            1,
            "every line has the same number of words, in blocks, so each may be a word and its "
            "tags. Give --corpus_format=columns, or --corpus_format=text if each is a sentence.",
        )
    if separator := _table_separator(lines[:-1] if len(document.text) > 65536 else lines):
        raise document.error(
            1,
            f"this looks like a table, with {separator!r} between its cells. Name its column of "
            "text with --text_column, or give --corpus_format=text if each line is a sentence.",
        )
    return "text"
