"""Sentences as records of named fields: JSON, JSON Lines, and the rows of a table."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from trace_data.absynth import published
from trace_data.corpus import SPLIT_NAMES, Sentence
from trace_data.errors import DataError, require
from trace_data.files import Document
from trace_data.split import IGNORED

TEXT_NAMES = ("tokens", "words", "sentence", "text")
_SURROGATE = re.compile("[\ud800-\udfff]")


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


def as_labels(values: list[Any], *blanks: str) -> list[Any]:
    return [None if value in (str(IGNORED), "", *blanks) else value for value in values]


def _text_key(record: Mapping[str, Any], text_column: str) -> str:
    """A field such as `tokens` or `sentence` may hold a count or a number beside the real text."""
    wanted = [text_column.lower()] if text_column else TEXT_NAMES
    keys = [key for name in wanted for key in record if key.lower() == name]
    keys = [text_column] if text_column in keys else keys
    require(
        keys,
        f"there is no `{text_column or 'tokens` list or `text'}` among the fields "
        f"{ascii(list(record))[:120]}. Name the one that holds the text with --text_column.",
    )
    worded = [key for key in keys if isinstance(record[key], list | str)]
    blank = [key for key in keys if record[key] is None]
    worded = [key for key in worded if not str(record[key]).isdecimal()] or worded or blank or keys
    if isinstance(record[worded[0]], str):
        texts = [key for key in worded if isinstance(record[key], str)]
        require(
            len({"".join(record[key].split()) for key in texts}) == 1,
            f"the text could be {' or '.join(texts)}. Name one with --text_column.",
        )
    return worded[0]


def from_record(record: Any, text_column: str) -> Sentence:
    if isinstance(record, str):
        record = {"sentence": record}
    if isinstance(record, list):
        record = {"tokens": record}
    require(
        isinstance(record, dict),
        "a sentence must be an object with a `tokens` list or a `text` string.",
    )
    key = _text_key(record, text_column)
    words = "" if record[key] is None else record[key]
    tokens = _texts(words, f"`{key}`") if isinstance(words, list) else _text(words, key).split()
    if not tokens:
        return Sentence(())
    require(all(tokens), f"`{key}` holds an empty word. Remove it.")
    require(
        2 * sum(word.count(" ") > 1 for word in tokens) <= len(tokens),
        f"`{key}` is a list of sentences, not of words. Give each sentence a record of its own.",
    )
    labels = published.labels_of(tokens, record) if key == "sentence" else {}
    lists = {
        name: value for name, value in record.items() if name != key and isinstance(value, list)
    }
    for name, values in lists.items():
        require(
            len(values) == len(tokens) or (text_column and name != "logprobs"),
            f"`{ascii(name)[1:-1]}` has {len(values)} entries for {len(tokens)} words. "
            "Give one for each word, with null where it is unknown. If it is no label of words, "
            "name the text with --text_column, and it is left out.",
        )
    logprobs, end = lists.pop("logprobs", None), record.get("end_logprob")
    lists = {name: v if len(v) == len(tokens) else [] for name, v in lists.items()}
    labels |= {_text(name, "a key"): as_labels(_texts(v, f"`{name}`")) for name, v in lists.items()}
    split = _text(record.get("split") or "", "`split`").lower()
    require(
        not split or split in SPLIT_NAMES, f"`split` is {split[:40]!r}. Use train, val or test."
    )
    return Sentence(
        tokens,
        labels,
        SPLIT_NAMES.get(split, ""),
        logprobs=None if logprobs is None else [_logprob(value) for value in logprobs],
        end_logprob=None if end is None else _logprob(end),
        text=next((x for x in (words, record.get("text")) if isinstance(x, str)), ""),
    )


def read_json_lines(document: Document, text_column: str) -> Iterator[Sentence]:
    for number, line in document.lines():
        if line.strip():
            record = document.parse_json(line, number)
            try:
                yield from_record(record, text_column)
            except DataError as error:
                raise document.error(number, str(error)) from None


def read_json(document: Document, text_column: str) -> Iterator[Sentence]:
    content = document.parse_json(document.text)
    if isinstance(content, dict) and "episodes" in content:
        raise document.error(1, "this file holds Alchemy episodes. Give it to --episodes.")
    records = content.get("corpus", [content]) if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise document.error(1, "expected a list of sentences.")
    for index, record in enumerate(records, 1):
        try:
            yield from_record(record, text_column)
        except DataError as error:
            values = record.values() if isinstance(record, dict) else [record]
            line = document.line_of(*[value for value in values if isinstance(value, str)][:1])
            raise document.error(line, f"sentence {index}: {error}") from None
