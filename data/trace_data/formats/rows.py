"""Files with a word to a line and a blank line between sentences: CoNLL-U, and other columns."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from trace_data.corpus import Sentence, spelled
from trace_data.errors import DataError, require
from trace_data.files import Document, normalised
from trace_data.formats.records import as_labels

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LABELLED = ("upos", "deprel")
_HEADER = {"id", "word", "token", "form", "text", "tag", "label", "pos", "chunk", "ner"}
COLUMNS_HEADER = re.compile(r"^[ \t]*#\s*global\.columns\s*=(.*)$", re.MULTILINE | re.IGNORECASE)
SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")
DOCUMENT_MARK = "-DOCSTART-"
Line = tuple[int, str]


def blocks(document: Document) -> Iterator[list[Line]]:
    groups = itertools.groupby(document.lines(), lambda line: not line[1].strip())
    return (list(block) for blank, block in groups if not blank)


def cells_of(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t" if "\t" in line.strip() else None)]


def _written_cell(line: str, place: int) -> str:
    """A cell that is only a byte-order mark is no cell of the normalised line."""
    cells = [cell for cell in cells_of(line) if normalised(cell) or not cell]
    return "".join(cells[place : place + 1]) or "_"


def _conllu_word(line: str, names: Sequence[str], expected: int) -> dict[str, str] | None:
    """None for a multiword range or an empty node, which are not words."""
    import conllu  # only this format needs it

    cells = cells_of(line)
    require(
        len(cells) == len(names) and all(cells),
        f"a CoNLL-U row has {len(names)} columns between tabs, with _ for a blank one; this has "
        f"{sum(map(bool, cells))} filled. For other columns, give --corpus_format=columns.",
    )
    word = dict(zip(names, cells, strict=True))
    try:
        number = conllu.parser.parse_id_value(word["id"]) if "id" in word else expected
    except (conllu.exceptions.ParseException, ValueError):
        number = None
    if isinstance(number, tuple):
        return None
    require(
        number == expected,
        f"the id is {word.get('id', '')[:20]!r} where {expected} is due. Number words from 1, and "
        "leave a blank line between sentences.",
    )
    return word


def _surface(rows: Sequence[Mapping[str, str]], forms: Sequence[str]) -> tuple[str, list[str]]:
    """The text that a sentence's rows make, given their written `forms`, and each word's spelling.

    A range, such as `1-2 du`, is how its words are written, unless they only split it up.
    """
    ids = [row.get("id", "1") for row in rows]
    spellings = [form for form, id_ in zip(forms, ids, strict=True) if id_.isdecimal()]
    text, range_end = "", 0
    for row, form, id_ in zip(rows, forms, ids, strict=True):
        if "-" in id_:
            first, range_end = map(int, id_.split("-"))
            if (parts := spellings[first - 1 : range_end]) and "".join(parts) != form:
                spellings[first - 1 : range_end] = [form, *[""] * (len(parts) - 1)]
        elif not id_.isdecimal() or int(id_) <= range_end:
            continue
        text += form if "SpaceAfter=No" in row.get("misc", "") else f"{form} "
    return text.strip(), spellings


def read_conllu(document: Document, text_column: str) -> Iterator[Sentence]:
    """CoNLL-U Plus names its columns in a comment, and any of its own are labels too."""
    header = COLUMNS_HEADER.search(document.text)
    names, form = header[1].lower().split() if header else _CONLLU, text_column.lower() or "form"
    if form not in names or len(set(names)) < len(names):
        raise document.error(
            document.line_at(header.start()) if header else 1,
            f"the columns are {' '.join(names)[:200]}. Give each once, with the words in FORM or "
            "in the --text_column.",
        )
    labelled = [name for name in names if name in _LABELLED or name not in (*_CONLLU, form)]
    written = list(document.written_lines())
    for block in blocks(document):
        words: list[dict[str, str]] = []
        rows, forms, text = [], [], ""
        for number, line in block:
            # Where the words come first, one may start with # too.
            is_row = names[0] != "id" and line.count("\t") == len(names) - 1 > 0
            if line.lstrip()[0] == "#" and not is_row:
                text += written[number - 1].rstrip("\r\n").partition("# text = ")[2]
                continue
            try:
                words += filter(None, [_conllu_word(line, names, len(words) + 1)])
            except DataError as error:
                raise document.error(number, str(error)) from None
            rows.append(dict(zip(names, cells_of(line), strict=True)))
            forms.append(_written_cell(written[number - 1], names.index(form)))
        if words:
            labels = {name: as_labels([word[name] for word in words], "_") for name in labelled}
            indices = {str(index + 1): index for index in range(len(words))}
            heads = [indices.get(word["head"]) for word in words if "head" in word]
            surface, spellings = _surface(rows, forms)
            tokens = [word[form] for word in words]
            yield spelled(Sentence(tokens, labels, text=text or surface, heads=heads), spellings)


def _is_comment(line: str) -> bool:
    return bool(re.match(r"\s*#(\s*[\w.]+\s*=|begin |end |\s*id\s)", line))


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


def read_columns(document: Document, text_column: str) -> Iterator[Sentence]:
    """As in CoNLL-2003. Each other column is a label, named by its place."""
    sentences: list[list[list[str]]] = []
    width, lines, written = 0, list(document.written_lines()), []
    for block in blocks(document):
        rows = []
        for number, line in itertools.dropwhile(lambda line: _is_comment(line[1]), block):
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
            written.append(lines[number - 1])
        sentences += [rows] * bool(rows)
    words = _word_column(document, sentences, text_column) if sentences else 0
    written_words = (_written_cell(line, words) for line in written)
    for rows in sentences:
        columns = [list(column) for column in zip(*rows, strict=True)]
        labels = {f"column_{i + 1}": as_labels(c, "_") for i, c in enumerate(columns) if i != words}
        spellings = list(itertools.islice(written_words, len(rows)))
        yield spelled(Sentence([word or "_" for word in columns[words]], labels), spellings)
