"""Corpora from plain text, JSON Lines, CoNLL-U and the JSON that ABSynth's authors publish."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import conllu

from trace_data.absynth import published
from trace_data.corpus import SPLITS, Sentence
from trace_data.errors import DataError, require
from trace_data.files import Document, read_document

_TOKEN_KEYS = ("tokens", "words", "sentence", "text")
_SPLIT_NAMES = {"dev": "val", "valid": "val", "validation": "val"} | {name: name for name in SPLITS}
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONLLU_COLUMNS = 10


def _text(value: Any, what: str) -> str:
    require(
        isinstance(value, str | int) and not _SURROGATE.search(str(value)),
        f"{what} holds {ascii(value)[:40]}, which is not a word or label. Give text.",
    )
    return unicodedata.normalize("NFC", str(value)).strip()


def _texts(values: list[Any], what: str) -> list[Any]:
    """Labels or words, with None for a blank. Most lists are plain ASCII and need no more look."""
    if set(map(type, values)) == {str} and all(values):
        joined = "".join(values)
        if joined.isascii() and joined.isprintable() and " " not in joined:
            return values
    return [None if value is None else _text(value, what) or None for value in values]


def _logprob(value: Any) -> float:
    require(
        isinstance(value, int | float) and -1e30 < value <= 1e-6 and math.isfinite(value),
        f"{ascii(value)[:40]} is not a log-probability. Give natural logarithms, at most 0.",
    )
    return float(value)


def _from_record(record: Any) -> Sentence:
    if isinstance(record, str):
        record = {"sentence": record}
    key = next((k for k in _TOKEN_KEYS if isinstance(record, dict) and k in record), "")
    require(key, "a sentence must be an object with a `tokens` list or a `text` string.")
    words = record[key]
    tokens = _texts(words, f"`{key}`") if isinstance(words, list) else _text(words, key).split()
    require(tokens and all(tokens), f"`{key}` is empty or holds an empty word. Remove it.")
    labels = published.labels_of(tokens, record) if key == "sentence" else {}
    lists = {
        name: value for name, value in record.items() if name != key and isinstance(value, list)
    }
    for name, values in lists.items():
        require(
            len(values) == len(tokens),
            f"`{ascii(name)[1:-1]}` has {len(values)} entries for {len(tokens)} words. "
            "Give one for each word, with null where it is unknown.",
        )
    logprobs, end = lists.pop("logprobs", None), record.get("end_logprob")
    labels |= {_text(name, "a key"): _texts(v, f"`{name}`") for name, v in lists.items()}
    split = _text(record.get("split") or "", "`split`").lower()
    require(
        not split or split in _SPLIT_NAMES, f"`split` is {split[:40]!r}. Use train, val or test."
    )
    return Sentence(
        tokens,
        labels,
        _SPLIT_NAMES.get(split, ""),
        logprobs=None if logprobs is None else [_logprob(value) for value in logprobs],
        end_logprob=None if end is None else _logprob(end),
    )


def _read_json_lines(document: Document) -> Iterator[Sentence]:
    for number, line in document.lines():
        if line.strip():
            record = document.parse_json(line, number)
            try:
                yield _from_record(record)
            except DataError as error:
                raise document.error(number, str(error)) from None


def _read_json(document: Document) -> Iterator[Sentence]:
    content = document.parse_json(document.text)
    if isinstance(content, dict) and "episodes" in content:
        raise document.error(1, "this file holds Alchemy episodes. Give it to --episodes.")
    records = content.get("corpus", [content]) if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise document.error(1, "expected a list of sentences.")
    for index, record in enumerate(records, 1):
        try:
            yield _from_record(record)
        except DataError as error:
            values = record.values() if isinstance(record, dict) else [record]
            line = document.line_of(*[value for value in values if isinstance(value, str)][:1])
            raise document.error(line, f"sentence {index}: {error}") from None


def _conllu_word(line: str, expected: int) -> dict[str, Any] | None:
    """None for a multiword range or an empty node, which are not words."""
    columns = line.strip().split("\t") if "\t" in line else line.split()
    require(
        len(columns) == _CONLLU_COLUMNS and all(column.strip() for column in columns),
        f"a CoNLL-U row has {_CONLLU_COLUMNS} columns between tabs, with _ for a blank one; this "
        f"has {sum(bool(column.strip()) for column in columns)} filled.",
    )
    word_id, form, _lemma, upos, _xpos, _features, _head, deprel, _deps, _misc = columns
    try:
        number = conllu.parser.parse_id_value(word_id.strip())
    except (conllu.exceptions.ParseException, ValueError):
        number = None
    if isinstance(number, tuple):
        return None
    require(
        number == expected,
        f"the id is {word_id[:20]!r} where {expected} is due. Number words from 1, and leave a "
        "blank line between sentences.",
    )
    return {
        "form": form.strip(),
        "upos": conllu.parser.parse_nullable_value(upos.strip()),
        "deprel": conllu.parser.parse_nullable_value(deprel.strip()),
    }


def _read_conllu(document: Document) -> Iterator[Sentence]:
    for blank, block in itertools.groupby(document.lines(), lambda line: not line[1].strip()):
        words: list[dict[str, Any]] = []
        for number, line in () if blank else block:
            try:
                word = None if line.lstrip()[0] == "#" else _conllu_word(line, len(words) + 1)
            except DataError as error:
                raise document.error(number, str(error)) from None
            words += [word] if word else []
        if words:
            labels = {name: [word[name] for word in words] for name in ("upos", "deprel")}
            yield Sentence([word["form"] for word in words], labels)


def _read_plain(document: Document) -> Iterator[Sentence]:
    return (Sentence(tokens) for _, line in document.lines() if (tokens := line.split()))


def _reader(document: Document) -> Any:
    """By extension. Where that does not settle it, by how the text opens."""
    suffix, opening = document.suffix, document.text[:65536].lstrip()
    if suffix in (".csv", ".tsv"):
        raise document.error(1, "tables are not read. Save a sentence a line, or JSON Lines.")
    one_record_a_line = re.match(r'\{[^\n]*\}\s*\n\s*\{\s*"', opening)
    if (suffix in (".jsonl", ".ndjson") and not opening.startswith("[")) or one_record_a_line:
        return _read_json_lines
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(
        r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"', opening
    ):
        return _read_json
    if suffix in (".conllu", ".conll") or re.search(r"^1(\t[^\t\n]+){9}$", opening, re.MULTILINE):
        return _read_conllu
    return _read_plain


def corpus_of(document: Document) -> list[Sentence]:
    sentences = list(_reader(document)(document))
    if not sentences:
        raise document.error(1, "there are no sentences in the file.")
    marked = sum(bool(sentence.split) for sentence in sentences)
    require(
        marked in (0, len(sentences)),
        f"{document.path}: {marked} of {len(sentences)} sentences have a `split`. Give "
        "all or none.",
    )
    return sentences


def read_corpus(path: str | Path) -> list[Sentence]:
    """Read the sentences of a plain text, JSON Lines, JSON or CoNLL-U file.

    The format is told from the file's extension and from how its text opens:

    - Plain text has a sentence on each line, split at white space, and no labels.
    - JSON Lines has an object on each line, with a `tokens` list or a `text` string, and perhaps
      `split`, `logprobs` and `end_logprob`. Every other list holds a label for each word.
    - JSON is a list of such objects, or a corpus in a format that ABSynth's authors publish.
    - CoNLL-U gives the labels `upos` and `deprel`. Multiword ranges and empty nodes are not words.

    Args:
        path: The file, in UTF-8, -16 or -32, gzipped or not, of up to 512 MiB once decompressed.

    Returns:
        A `Sentence` for each of the file's, in order, with its text in Unicode's composed form
        (NFC). `split` is empty unless the file gives it.

    Raises:
        DataError: If the file cannot be read, is malformed or holds no sentence, or if only some of
            its sentences have a `split`.

    Example:
        >>> from pathlib import Path
        >>> from trace_data import read_corpus
        >>> _ = Path("pets.jsonl").write_text('{"text": "dogs bark", "pos": ["NOUN", null]}')
        >>> (sentence,) = read_corpus("pets.jsonl")
        >>> sentence.tokens, sentence.labels
        (['dogs', 'bark'], {'pos': ['NOUN', None]})
    """
    return corpus_of(read_document(path))
