"""A corpus from one file or several: which format and which split each is, and its sentences."""

import collections
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trace_data.corpus import SPACE, SPLIT_NAMES, Sentence, compact, words_of
from trace_data.errors import DataError, require
from trace_data.files import MAX_LINE, OPENING, Document, read_document, suffix_of, with_newlines
from trace_data.formats import conll, records, tables

Files = str | Path | Sequence[str | Path] | Mapping[str, str | Path | Sequence[str | Path]]
FORMATS = ("text", "jsonl", "json", "conllu", "columns", "csv", "tsv", "table", "parquet")
TOKENS = ("words", "characters")
_NEARLY_ALWAYS = 0.8
# How much of a file is looked at to tell its format, to check it early, and to tell its script.
_FIRST_LINES, _FIRST_CHARACTERS, _CHECKED_SENTENCES, _SCRIPT_SENTENCES = 200, 65536, 100, 1000
_HAN_OR_HIRAGANA = "\u3040-\u309f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_THAI_TO_KHMER = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
# More letters than a word of those scripts has.
_UNSPACED = re.compile(f"(?:[{_HAN_OR_HIRAGANA}].*?){{5}}|[{_THAI_TO_KHMER}]{{14}}")


def read_corpus(
    path: Files, *, format: str = "", text_column: str = "", tokens: str = ""
) -> list[Sentence]:
    """Read the sentences of one file or several.

    The format is told from a file's extension and from how its text opens. A file that could be
    read in two ways is refused until `format` says which.

    - `text` has a sentence on each line, split at white space, and no labels.
    - `jsonl` has an object on each line, with a `tokens` list or a `text` string, and perhaps
      `split`, `logprobs` and `end_logprob`. Any other list with an entry for each word holds
      their labels.
    - `json` is a list of such objects, or a corpus in a format that ABSynth's authors publish.
      `parquet` is a table of them, and needs the `parquet` extra.
    - `csv`, `tsv` or `table` has a header, a `text` or `sentence` column, and perhaps `split`.
    - `conllu` gives the labels `upos` and `deprel`, and `heads`. Multiword ranges and empty nodes
      are not words.
    - `columns` has a word and its labels on each line, and a blank line after each sentence.

    Args:
        path: A file, in UTF-8, -16 or -32, compressed by gzip, bzip2, xz or Zstandard or not, of
            up to 512 MiB once decompressed. Or a list of files, whose names may say `train`, `dev`
            or `test`. Or a dict from those splits to their files.
        format: One of the above, for every file.
        text_column: The column or key that holds the text. With no header, its place from 1.
        tokens: `characters` makes each character a token, and each space one too. `words` is the
            default, except that it must be asked for where the text puts no space between words.

    Returns:
        A `Sentence` for each of the files', in order, with its words in Unicode's composed form
        (NFC) and its `text` as written. `split` is empty unless the files give it. A label of -100
        is unknown, so None.

    Raises:
        DataError: If a file cannot be read, is malformed or holds no sentence, or if only some of
            the sentences have a `split`.

    Examples:
        >>> from pathlib import Path
        >>> from trace_data import read_corpus
        >>> _ = Path("pets.jsonl").write_text('{"text": "dogs bark", "pos": ["NOUN", null]}')
        >>> (sentence,) = read_corpus("pets.jsonl")
        >>> sentence.tokens, sentence.labels
        (['dogs', 'bark'], {'pos': ['NOUN', None]})
    """
    require(tokens in ("", *TOKENS), f"tokens is {tokens!r}. Choose from: {', '.join(TOKENS)}.")
    found = stream_corpus(path, format, str(text_column))
    return gathered(((file, compact(sentence)) for file, sentence in found), tokens)


def stream_corpus(
    files: Files, form: str, text_column: str, longest: int = 0
) -> Iterator[tuple[Path, Sentence]]:
    """Each sentence with its file, as it is read. Its labels may still hold other lists.

    With `longest`, a file may have any size, and a longer line of plain text comes in pieces.
    """
    require(form in ("", *FORMATS), f"format is {form!r}. Choose from: {', '.join(FORMATS)}.")
    named = files_with_splits(files)
    paths = [file.expanduser().resolve() for file, _ in named]
    require(paths and len(set(paths)) == len(paths), "Give each file of the corpus, once.")
    marked, unmarked = 0, collections.Counter[Path]()
    for file, split in named:
        found = _checked(_sentences(file, form, text_column, longest), file, text_column)
        count = with_split = 0
        for sentence in _in_split(found, split, file) if split else found:
            count, with_split = count + 1, with_split + bool(sentence.split)
            yield file, sentence
        require(count, f"{file}, line 1: there are no sentences in the file.")
        marked, unmarked[file] = marked + with_split, count - with_split
    if marked and unmarked.total():
        hint = " Name a file's split as in --corpus=train=FILE." if len(named) > 1 else ""
        raise DataError(
            f"{next(unmarked.elements())}: {marked} of {marked + unmarked.total()} sentences have "
            f"a `split`. Give all or none.{hint}"
        )


def gathered(found: Iterable[tuple[Path, Sentence]], tokens: str) -> list[Sentence]:
    """What `stream_corpus` gave, as a corpus of these `tokens`."""
    corpus: list[Sentence] = []
    for path, pairs in itertools.groupby(found, operator.itemgetter(0)):
        sentences = without_other_lists([sentence for _, sentence in pairs])
        require(
            tokens or not _is_unspaced(sentences),
            f"{path}: the text has no spaces between its words, so whole clauses would be tokens. "
            "Give --tokens=characters, or split it into words first. --tokens=words reads it as "
            "it is.",
        )
        corpus += map(_as_characters, sentences) if tokens == "characters" else sentences
    return corpus


def check_openings(files: Files, form: str, text_column: str) -> None:
    """Refuse at once what any reading would refuse in the first sentences of a file."""
    for path, _ in files_with_splits(files):
        list(itertools.islice(_sentences(path, form, text_column, OPENING), _CHECKED_SENTENCES))


def files_with_splits(files: Files) -> list[tuple[Path, str]]:
    """Each file with the split that it is, or with none."""
    if isinstance(files, str | Path):
        return [(Path(files), "")]
    if isinstance(files, Mapping):
        for name in files:
            require(name in SPLIT_NAMES, f"There is no split {name!r}. Use train, val or test.")
        return [(p, SPLIT_NAMES[name]) for name in files for p, _ in files_with_splits(files[name])]
    paths = list(map(Path, files))
    by_folder = len({path.parent for path in paths}) > 1
    named = [(path, _split_in_name(path if by_folder else Path(path.name))) for path in paths]
    # Parts of one split, such as train-1 and train-2, are a corpus that has yet to be split.
    return named if len({split for _, split in named}) > 1 else [(path, "") for path, _ in named]


def _split_in_name(path: Path) -> str:
    """As the whole name of its folder, or as a word of its own."""
    words = re.findall(r"([a-z]+?)(?:ing|set|data)?(?![a-z])", path.name.lower())
    found = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return SPLIT_NAMES.get(path.parent.name.lower(), found.pop() if len(found) == 1 else "")


def _in_split(sentences: Iterable[Sentence], split: str, path: Path) -> Iterator[Sentence]:
    for sentence in sentences:
        if sentence.split not in ("", split):
            raise DataError(
                f"{path} is the {split} split, but holds a sentence whose `split` is "
                f"{sentence.split}. Mend one or the other."
            )
        yield dataclasses.replace(sentence, split=split)


def is_parquet(path: str | Path, form: str) -> bool:
    if form:
        return form == "parquet"
    return bool(re.search(r"\.(parquet|parq|pq)(\.\w+)?$", str(path).lower()))


def _sentences(path: Path, form: str, text_column: str, longest: int) -> Iterator[Sentence]:
    """Those that have words."""
    parse = functools.partial(records.sentence_of, text_column=text_column)
    if is_parquet(path, form):
        return (s for s in records.read_parquet(path, parse, any_size=longest > 0) if s.tokens)
    document = read_document(path, any_size=longest > 0)
    match form or format_of(document, text_column):
        case "jsonl":
            found = records.read_json_lines(document, parse)
        case "json":
            found = records.read_json(document, parse)
        case "conllu":
            found = conll.read_conllu(document, text_column)
        case "columns":
            found = conll.read_columns(document, text_column)
        case "csv" | "tsv" | "table":
            found = tables.read_table(document, text_column)
        case _ if text_column:
            raise document.error(1, f"there is no column {text_column!r}. Check --text_column.")
        case _:
            whole = (line for _, line in document.lines())
            lines = document.lines_or_pieces(longest) if longest else whole
            found = (Sentence(words_of(line), text=line) for line in lines)
    return (sentence for sentence in found if sentence.tokens)


def _checked(sentences: Iterable[Sentence], path: Path, text_column: str) -> Iterator[Sentence]:
    """A list that nearly always has an entry for each word is labels, with a mistake in them."""
    seen, fitting = collections.Counter[str](), collections.Counter[str]()
    odd: dict[str, Sentence] = {}
    for sentence in sentences:
        for name, labels in sentence.labels.items():
            seen[name] += 1
            if len(labels) == len(sentence.tokens):
                fitting[name] += 1
            else:
                odd.setdefault(name, sentence)
        yield sentence
    for name, sentence in odd.items():
        require(
            text_column or fitting[name] < _NEARLY_ALWAYS * seen[name],
            f"{path}: `{ascii(name)[1:-1]}` has an entry for each word in most sentences, but not "
            f"in {' '.join(sentence.tokens)[:60]!r}. Mend that. If it is no label of words, name "
            "the text with --text_column, and it is left out.",
        )


def without_other_lists(sentences: list[Sentence]) -> list[Sentence]:
    """Those about something else, such as a document's tags, fit its words only by chance."""
    others = {
        n for s in sentences for n, labels in s.labels.items() if len(labels) != len(s.tokens)
    }
    if not others:
        return sentences
    return [
        dataclasses.replace(s, labels={n: v for n, v in s.labels.items() if n not in others})
        for s in sentences
    ]


def _is_unspaced(sentences: Sequence[Sentence]) -> bool:
    """Whether most of the text is in scripts that put no space between words, and is not split."""
    words = [word for sentence in sentences[:_SCRIPT_SENTENCES] for word in sentence.tokens]
    unspaced = [word for word in words if _UNSPACED.search(word[:100])]
    return 2 * sum(map(len, unspaced)) > sum(map(len, words))


def _as_characters(sentence: Sentence) -> Sentence:
    """Each character has its word's labels. The space between words is a token with none."""
    words = sentence.tokens
    owners = [owner for index, word in enumerate(words) for owner in [None, *[index] * len(word)]]
    labels = {
        name: [None if owner is None else values[owner] for owner in owners[1:]]
        for name, values in sentence.labels.items()
    }
    return Sentence(list(SPACE.join(words)), labels, sentence.split, text=sentence.text)


def format_of(document: Document, text_column: str) -> str:
    """By extension, or else by how the text opens. Two possible readings are refused."""
    suffix = suffix_of(document.path)
    start = document.opening(_FIRST_CHARACTERS + 1)
    opening = with_newlines(start[:_FIRST_CHARACTERS]).lstrip()
    is_one_list = opening.startswith("[") and not re.match(r"\[[^\n]*\]\s*\n\s*\[", opening)
    if (suffix in (".jsonl", ".ndjson") and not is_one_list) or _has_a_record_a_line(document):
        return "jsonl"
    is_json = re.match(r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"', opening)
    if suffix in (".json", ".jsonl", ".ndjson") or is_json:
        return "json"
    has_ten = re.search(r"^1(\t[^\t\n]+){9}\s*$", opening, re.MULTILINE)
    if (
        suffix in (".conllu", ".conllup", ".cupt")
        or has_ten
        or conll.COLUMNS_HEADER.search(opening)
    ):
        return "conllu"
    header, blocks = tables.text_header(document, text_column), _opening_blocks(document)
    by_place = text_column.isdecimal()
    if (_tagged(blocks) and (not header or len(blocks) > 1)) or (
        by_place and _might_be_columns(blocks)
    ):
        return "columns"
    if suffix in (".csv", ".tsv"):
        return "columns" if _might_be_columns(blocks) and not header else "table"
    if suffix == ".conll":
        return "conllu" if blocks and len(blocks[0][0]) == 10 else "columns"
    lines = [line for line in opening.split("\n")[:_FIRST_LINES] if line.strip()]
    if header and (text_column or _heads_a_table(header, document)):
        return "table"
    if _might_be_columns(blocks):
        raise document.error(
            1,
            "every line has the same number of words, in blocks, so each may be a word and its "
            "tags. Give --corpus_format=columns, or --corpus_format=text if each is a sentence.",
        )
    if separator := _table_separator(lines[:-1] if len(start) > _FIRST_CHARACTERS else lines):
        raise document.error(
            1,
            f"this looks like a table, with {separator!r} between its cells. Name its column of "
            "text with --text_column, or give --corpus_format=text if each line is a sentence.",
        )
    return "text"


def _has_a_record_a_line(document: Document) -> bool:
    opening = document.opening().lstrip()
    if opening.startswith("{") and not re.search(r"[\r\n]\s*\S", opening):
        opening = document.opening(MAX_LINE + OPENING)  # the first record may be a book
    return bool(re.match(r'\s*\{[^\r\n]*\}\s*[\r\n]\s*\{\s*"', opening))


def _opening_blocks(document: Document) -> list[list[list[str]]]:
    found = itertools.islice(conll.blocks(enumerate(document.opening_lines)), _FIRST_LINES)
    cells = [[conll.cells_of(line) for _, line in block[:_FIRST_LINES]] for block in found]
    return [kept for block in cells if (kept := [row for row in block if row[0][:1] != "#"])]


def _tagged(blocks: list[list[list[str]]]) -> bool:
    """Whether the last column holds tags such as `B-ORG`, which no sentence ends in."""
    every = [row for block in blocks for row in block]
    tags = {row[-1] for row in every}
    is_bio = all(map(conll.SPAN_TAG.fullmatch, tags)) and len(tags) > 1 and min(map(len, every)) > 1
    return is_bio or any(row[0] == conll.DOCUMENT_MARK for row in every)


def _might_be_columns(blocks: list[list[list[str]]]) -> bool:
    widths = collections.Counter(len(row) for block in blocks for row in block)
    is_regular = max(widths.values(), default=0) >= 0.95 * widths.total()
    return is_regular and sum(len(block) > 1 for block in blocks) > 1


def _heads_a_table(header: tables.Header, document: Document) -> bool:
    """A sentence may hold the word "text" between commas, but the lines below will not fit it."""
    first, *below = document.opening_lines[header.line - 1 : _FIRST_LINES]
    widths = [len(tables.cells_of(line, header.separator)) for line in below if line.strip()]
    fits = 2 * widths.count(len(header.names)) > len(widths)
    return fits and len(header.names) > 1 and header.separator + " " not in first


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
