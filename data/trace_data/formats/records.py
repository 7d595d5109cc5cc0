"""Sentences as records of named fields: JSON, JSON Lines, and the rows of a table."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from trace_data.absynth import published
from trace_data.corpus import SPLIT_NAMES, Sentence, letters_of, spelled, words_of
from trace_data.errors import DataError, require
from trace_data.files import Document, normalised
from trace_data.split import IGNORED

TEXT_NAMES = ("tokens", "words", "sentence", "text")
_WRITTEN_NAMES = ("text", "sentence")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _encodable(text: str) -> str:
    """Text that was cut inside an emoji ends in half a character, which no tokenizer takes."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int):
        raise DataError(
            f"{what} holds {ascii(value)[:40]}, which is not a word or label. Give text."
        )
    return unicodedata.normalize("NFC", _encodable(str(value))).strip()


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
            len(texts) == 1 or len({"".join(record[key].split()) for key in texts}) == 1,
            f"the text could be {' or '.join(texts)}. Name one with --text_column.",
        )
    return worded[0]


def _words(value: Any, key: str) -> list[str]:
    if not isinstance(value, list):
        return [] if value is None else words_of(_text(value, key))
    words = _texts(value, f"`{key}`")
    require(all(words), f"`{key}` holds an empty word. Remove it.")
    require(
        2 * sum(word.count(" ") > 1 for word in words) <= len(words),
        f"`{key}` is a list of sentences, not of words. Give each sentence a record of its own.",
    )
    return words


def _labels(lists: Mapping[str, list[Any]], words: int, may_be_other: bool) -> dict[str, list[Any]]:
    """A list that cannot be the labels of these words is left empty, if it `may_be_other`."""
    labels = {}
    for name, values in lists.items():
        require(
            len(values) == words or may_be_other,
            f"`{ascii(name)[1:-1]}` has {len(values)} entries for {words} words. "
            "Give one for each word, with null where it is unknown. If it is no label of words, "
            "name the text with --text_column, and it is left out.",
        )
        is_other = may_be_other and (
            len(values) != words or not all(isinstance(x, str | int | None) for x in values)
        )
        labels[_text(name, "a key")] = [] if is_other else as_labels(_texts(values, f"`{name}`"))
    return labels


def _without_spaces(record: dict[str, Any], key: str) -> dict[str, Any]:
    """spaCy, for one, makes tokens of white space. They are no words, and their labels go too."""
    words = record[key] if isinstance(record[key], list) else []
    if all(kept := [not (isinstance(word, str) and word.isspace()) for word in words]):
        return record
    by_word = {
        name: list(itertools.compress(values, kept))
        for name, values in record.items()
        if isinstance(values, list) and len(values) == len(words)
    }
    return record | by_word | {"logprobs": None}  # those left would not add up to the sentence's


def _logprobs(values: list[Any] | None, words: int, may_be_other: bool) -> list[float] | None:
    """If they `may_be_other`, such as those of subwords, any that do not fit are left out."""
    if values is None:
        return None
    if may_be_other and (
        len(values) != words or not all(isinstance(x, int | float) for x in values)
    ):
        return None
    require(
        len(values) == words,
        f"`logprobs` has {len(values)} entries for {words} words. Give one for each.",
    )
    return list(map(_logprob, values))


def _written_text(record: Mapping[str, Any], key: str, is_named: bool) -> str:
    """The text that the words under `key` come from, if the record has it.

    If the user named that key, another field serves only if it spells just those words. So does a
    `sentence` with no space, which may be an id.
    """
    words = record[key]
    if isinstance(words, str) and (is_named or key.lower() in _WRITTEN_NAMES):
        return words
    for wanted, (name, text) in itertools.product(_WRITTEN_NAMES, record.items()):
        if name.lower() == wanted and isinstance(text, str) and text.strip():
            is_text = not is_named and (wanted == "text" or " " in text.strip())
            spelling = "".join(map(str, words)) if isinstance(words, list) else str(words)
            if is_text or letters_of(normalised(text)) == letters_of(normalised(spelling)):
                return text
    return words if isinstance(words, str) else ""


def _as_written(sentence: Sentence, words: Any) -> Sentence:
    """`words` is the field that gave the sentence's words."""
    if isinstance(words, list):
        return spelled(sentence, [_encodable(str(word)).strip() for word in words])
    if isinstance(words, str) and sentence.labels:
        return spelled(sentence, list(filter(normalised, _encodable(words).split())))
    return sentence


def _normalised(value: Any) -> Any:
    if isinstance(value, dict):
        return {normalised(name): _normalised(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_normalised, value))
    return normalised(value) if isinstance(value, str) else value


def from_record(written: Any, text_column: str, normalise: bool = False) -> Sentence:
    """With `normalise`, all but the text for a tokenizer is read as `Document.text` has it."""
    if isinstance(written, str):
        written = {"sentence": written}
    if isinstance(written, list):
        written = {"tokens": written}
    require(
        isinstance(written, dict),
        "a sentence must be an object with a `tokens` list or a `text` string.",
    )
    record = written
    if normalise:
        record, written = _normalised(written), {normalised(k): v for k, v in written.items()}
    key = _text_key(record, text_column)
    record, written = _without_spaces(record, key), _without_spaces(written, key)
    if not (tokens := _words(record[key], key)):
        return Sentence(())
    lists = {
        name: value for name, value in record.items() if name != key and isinstance(value, list)
    }
    logprobs, end = lists.pop("logprobs", None), record.get("end_logprob")
    text = _encodable(_written_text(written, key, is_named=bool(text_column)))
    may_be_other = bool(text or text_column)
    labels = published.labels_of(tokens, record) if key == "sentence" else {}
    labels |= _labels(lists, len(tokens), may_be_other)
    split = _text(record.get("split") or "", "`split`").lower()
    require(
        not split or split in SPLIT_NAMES, f"`split` is {split[:40]!r}. Use train, val or test."
    )
    sentence = Sentence(
        tokens,
        labels,
        SPLIT_NAMES.get(split, ""),
        logprobs=_logprobs(logprobs, len(tokens), may_be_other and end is None),
        end_logprob=None if end is None else _logprob(end),
        text=text,
    )
    return _as_written(sentence, written[key])


def read_json_lines(document: Document, text_column: str) -> Iterator[Sentence]:
    for (number, line), written in zip(document.lines(), document.written_lines(), strict=False):
        if line.strip():
            written = written.rstrip("\r\n")
            record = document.parse_json(written, number)
            try:
                yield from_record(record, text_column, normalise=written != line)
            except DataError as error:
                raise document.error(number, str(error)) from None


def read_json(document: Document, text_column: str) -> Iterator[Sentence]:
    written = "\n".join(line.rstrip("\r\n") for line in document.written_lines())
    content, normalise = document.parse_json(written), normalised(written) != written
    if isinstance(content, dict) and "episodes" in content:
        raise document.error(1, "this file holds Alchemy episodes. Give it to --episodes.")
    records = content.get("corpus", [content]) if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise document.error(1, "expected a list of sentences.")
    for index, record in enumerate(records, 1):
        try:
            yield from_record(record, text_column, normalise)
        except DataError as error:
            values = record.values() if isinstance(record, dict) else [record]
            line = document.line_of(*[value for value in values if isinstance(value, str)][:1])
            raise document.error(line, f"sentence {index}: {error}") from None
