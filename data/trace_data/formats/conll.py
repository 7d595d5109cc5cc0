"""Files with a word to a line and a blank line between sentences: CoNLL-U, and other columns.

The `conllu` package reads only the ids here. Its parser names no line in an error, and silently
takes a short row, or two sentences with no blank line between them.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import conllu

from trace_data.corpus import Sentence, normalised
from trace_data.errors import require
from trace_data.files import Document, with_newlines
from trace_data.formats.records import as_labels, spelled

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LABELLED = ("upos", "deprel")
_HEADER = {"id", "word", "token", "form", "text", "tag", "label", "pos", "chunk", "ner"}
_COMMENT = re.compile(r"\s*#(\s*[\w.]+\s*=|begin |end |\s*id\s)")
COLUMNS_HEADER = re.compile(r"(?<![^\r\n])[ \t]*#\s*global\.columns\s*=([^\r\n]*)", re.IGNORECASE)
SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")
DOCUMENT_MARK = "-DOCSTART-"
_OPENING = 5000  # sentences, from which the column of words is told
Line = tuple[int, str]


def blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    groups = itertools.groupby(lines, lambda line: not line[1].strip())
    return (list(block) for blank, block in groups if not blank)


def cells_of(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t" if "\t" in line.strip() else None)]


def _labels(cells: Iterable[str]) -> list[str | None]:
    return as_labels(list(map(normalised, cells)), "_")


def read_conllu(document: Document, text_column: str) -> Iterator[Sentence]:
    """CoNLL-U Plus names its columns in a comment, and any of its own are labels too."""
    header = COLUMNS_HEADER.search(document.opening())
    names = normalised(header[1]).lower().split() if header else _CONLLU
    form = text_column.lower() or "form"
    if form not in names or len(set(names)) < len(names):
        raise document.error(
            len(with_newlines(header.string[: header.start()]).split("\n")) if header else 1,
            f"the columns are {' '.join(names)[:200]}. Give each once, with the words in FORM or "
            "in the --text_column.",
        )
    return (_conllu_sentence(document, block, names, form) for block in blocks(document.lines()))


def _conllu_sentence(
    document: Document, block: Sequence[Line], names: Sequence[str], form: str
) -> Sentence:
    """Its text is its `# text` comment, or else what its rows spell.

    A range, such as `1-2 du`, is how its words are written, unless they only split it up.
    """
    words: list[dict[str, str]] = []
    ranges, range_end, text, surface = [], 0, "", ""
    for number, line in block:
        # Where the words come first, one may start with # too.
        is_row = names[0] != "id" and line.count("\t") == len(names) - 1 > 0
        if line.lstrip()[0] == "#" and not is_row:
            text += line.partition("# text = ")[2]
            continue
        with document.blaming(number):
            row, place = _conllu_row(line, names, len(words) + 1)
        match place:
            case (first, "-", last):
                ranges.append((slice(first - 1, last), row[form]))
                range_end = last
            case (_, ".", _):  # an empty node
                continue
            case _:
                words.append(row)
                if place <= range_end:
                    continue
        surface += row[form] if "SpaceAfter=No" in row.get("misc", "") else f"{row[form]} "
    spellings = [word[form] for word in words]
    tokens = [normalised(word) or "_" for word in spellings]
    for span, whole in ranges:
        if (parts := spellings[span]) and "".join(parts) != whole:
            spellings[span] = [whole, *[""] * (len(parts) - 1)]
    labelled = [name for name in names if name in _LABELLED or name not in (*_CONLLU, form)]
    labels = {name: _labels(word[name] for word in words) for name in labelled}
    indices = {str(index + 1): index for index in range(len(words))}
    heads = [indices.get(word["head"]) for word in words if "head" in word]
    return spelled(Sentence(tokens, labels, text=text or surface.strip(), heads=heads), spellings)


def _conllu_row(line: str, names: Sequence[str], due: int) -> tuple[dict[str, str], Any]:
    """Its cells by name, and its id: the number `due`, or a tuple for a range or an empty node."""
    cells = cells_of(line)
    require(
        len(cells) == len(names) and all(cells),
        f"a CoNLL-U row has {len(names)} columns between tabs, with _ for a blank one; this has "
        f"{sum(map(bool, cells))} filled. For other columns, give --corpus_format=columns.",
    )
    row = dict(zip(names, cells, strict=True))
    try:
        place = conllu.parser.parse_id_value(row["id"]) if "id" in row else due
    except (conllu.exceptions.ParseException, ValueError):
        place = None
    require(
        place == due or isinstance(place, tuple),
        f"the id is {row.get('id', '')[:20]!r} where {due} is due. Number words from 1, and "
        "leave a blank line between sentences.",
    )
    return row, place


def read_columns(document: Document, text_column: str) -> Iterator[Sentence]:
    """As in CoNLL-2003. Each other column is a label, named by its place."""
    sentences = _rows_by_sentence(document)
    opening = list(itertools.islice(sentences, _OPENING))
    place = _word_column(document, opening, text_column) if opening else 0
    for rows in itertools.chain(opening, sentences):
        columns = dict(enumerate(zip(*rows, strict=True)))
        words = [word if normalised(word) else "_" for word in columns.pop(place)]
        labels = {f"column_{i + 1}": _labels(cells) for i, cells in columns.items()}
        yield spelled(Sentence(list(map(normalised, words)), labels), words)


def _rows_by_sentence(document: Document) -> Iterator[list[list[str]]]:
    width = 0
    for block in blocks(document.lines()):
        rows = []
        for number, line in itertools.dropwhile(lambda line: _COMMENT.match(line[1]), block):
            cells = cells_of(line)
            is_header = not width and _HEADER.issuperset(map(str.lower, cells)) and len(cells) > 1
            if cells[0] == DOCUMENT_MARK or is_header:
                continue
            if len(cells) != (width := width or len(cells)):
                raise document.error(
                    number,
                    f"this row has {len(cells)} columns, and the first has {width}. Write _ for a "
                    "blank one, and remove any line that is not a word.",
                )
            rows.append(cells)
        if rows:
            yield rows


def _word_column(document: Document, sentences: list[list[list[str]]], text_column: str) -> int:
    width = len(sentences[0][0])
    if text_column:
        if not (text_column.isdecimal() and 1 <= int(text_column) <= width):
            raise document.error(
                1, f"these columns have no names. Give --text_column from 1 to {width}."
            )
        return int(text_column) - 1
    columns = [set(column) for column in zip(*itertools.chain(*sentences), strict=True)]
    richest = max(range(width), key=lambda place: len(columns[place]))
    is_code = all(word.isdecimal() or SPAN_TAG.fullmatch(word) for word in columns[0])
    if is_code or 2 * len(columns[0]) < len(columns[richest]):
        raise document.error(
            1,
            "the first column holds numbers, tags or few values, so it may not be the words. "
            f"Say which is, as in --text_column={max(2, richest + 1)}.",
        )
    return 0
