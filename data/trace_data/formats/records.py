"""Records of named fields, from JSON, JSON Lines or parquet, and the sentence that a record holds.

A reader takes a function that parses one record, and adds the file and the place to its refusals.
"""

import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trace_data.absynth.grammar import CATEGORIES
from trace_data.corpus import (
    BYTE_ORDER_MARK,
    SPLIT_NAMES,
    Sentence,
    encodable,
    letters_of,
    normalised,
    words_of,
)
from trace_data.errors import DataError, require
from trace_data.files import Document, check_size, open_bytes, read_bytes
from trace_data.progress import WORTH_A_BAR, progress_bar
from trace_data.split import IGNORED

T = TypeVar("T")
WRITTEN_NAMES = ("text", "sentence")  # of the fields that hold text as it is written
_TEXT_NAMES = ("tokens", "words", "sentence", "text")
_PARQUET_MARK = b"PAR1"
# The corpora that ABSynth's authors publish give labels by word names, and by `semantics`.
_POS = {stem: pos for pos, (stem, _) in CATEGORIES.items()} | {"instrument": "INSTRUMENT"}
_NAME = re.compile(r"([a-z_]+)\d+(?:s|ed|ing)?")
_ARGUMENT = re.compile(r"\b(\w{1,40})\(\s*e\s*,\s*([^\s()]+)\s*\)")


def json_line_records(document: Document) -> Iterator[tuple[int, Any]]:
    """Each with its line, as the file is read."""
    return ((n, document.parse_json(line, n)) for n, line in document.lines() if line.strip())


def read_json_lines(document: Document, parse: Callable[[Any], T]) -> Iterator[T]:
    for number, record in json_line_records(document):
        with document.blaming(number):
            yield parse(record)


def read_json(document: Document, parse: Callable[[Any], T]) -> Iterator[T]:
    content = document.parse_json(document.text)
    if isinstance(content, dict) and "episodes" in content:
        raise document.error(1, "this file holds Alchemy episodes. Give it to --episodes.")
    records = content.get("corpus", [content]) if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise document.error(1, "expected a list of sentences.")
    is_slow = len(document.text) >= WORTH_A_BAR
    with progress_bar(
        f"parse {document.path.name}", len(records), " records", shown=is_slow
    ) as bar:
        for index, record in enumerate(records, 1):
            try:
                yield parse(record)
            except DataError as error:
                values = record.values() if isinstance(record, dict) else [record]
                line = document.line_of(*[value for value in values if isinstance(value, str)][:1])
                raise document.error(line, f"record {index}: {error}") from None
            bar.update()


def read_parquet(path: Path, parse: Callable[[Any], T], any_size: bool = False) -> Iterator[T]:
    for number, record in parquet_records(path, any_size):
        try:
            yield parse(record)
        except DataError as error:
            raise DataError(f"{path}, row {number}: {error}") from None


def parquet_records(path: Path, any_size: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its row, from 1, as the file is read."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(
            f"{path}: reading parquet needs pyarrow. Run: pip install 'trace-jax[parquet]'"
        ) from error
    with open_bytes(path) as file:
        # Parquet is read from its end, which a compressed file has to be unpacked for.
        is_bare = file.seekable() and file.peek().startswith(_PARQUET_MARK)
        source = file if is_bare else io.BytesIO(read_bytes(path))
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            yield from enumerate(_rows(table, path, any_size), 1)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
            cause = str(error).partition("\n")[0][:160]
            raise DataError(
                f"{path}: this is no sound parquet file ({cause}). Copy it again."
            ) from error


def _rows(table: Any, path: Path, any_size: bool) -> Iterator[dict[str, Any]]:
    size, is_slow = 0, path.expanduser().stat().st_size >= WORTH_A_BAR
    with_json = {x.name: x.type for x in table.schema_arrow if "arrow.json" in str(x.type)}
    with progress_bar(f"read {path.name}", table.metadata.num_rows, " rows", shown=is_slow) as bar:
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            size += batch.nbytes
            check_size(path, 0 if any_size else size)
            for row in batch.to_pylist():
                yield row | {name: _decoded(row[name], kind) for name, kind in with_json.items()}
            bar.update(len(batch))


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores what has no fixed shape, such as turns with tool calls, as JSON."""
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    is_json = getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json and value is not None else value


def sentence_of(record: Any, text_column: str = "") -> Sentence:
    """Its words and labels are normalised, and its text is as written. It may have no words."""
    if isinstance(record, str):
        record = {"sentence": record}
    if isinstance(record, list):
        record = {"tokens": record}
    require(
        isinstance(record, dict),
        "a sentence must be an object with a `tokens` list or a `text` string.",
    )
    record = {normalised(name): value for name, value in record.items()}
    key = _text_key(record, text_column)
    record = _without_spaces(record, key)
    if not (tokens := _words(record[key], key)):
        return Sentence(())
    lists = {
        name: value for name, value in record.items() if name != key and isinstance(value, list)
    }
    logprobs, end = lists.pop("logprobs", None), record.get("end_logprob")
    text = encodable(_written_text(record, key, is_named=bool(text_column)))
    may_be_other = bool(text or text_column)
    labels = _published_labels(tokens, record) if key == "sentence" else {}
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
    if isinstance(record[key], list):
        return spelled(sentence, [encodable(str(word)).strip() for word in record[key]])
    if labels:
        return spelled(sentence, list(filter(normalised, encodable(str(record[key])).split())))
    return sentence


def spelled(sentence: Sentence, written: Sequence[str]) -> Sentence:
    """With its words as the file has them, before they were normalised."""
    if list(written) == list(sentence.tokens) or len(written) != len(sentence.tokens):
        return sentence
    return dataclasses.replace(sentence, spellings=written)


def as_labels(values: list[Any], *blanks: str) -> list[Any]:
    return [None if value in (str(IGNORED), "", *blanks) else value for value in values]


def _text_key(record: Mapping[str, Any], text_column: str) -> str:
    """A field such as `tokens` or `sentence` may hold a count or a number beside the real text."""
    wanted = [text_column.lower()] if text_column else _TEXT_NAMES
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


def _without_spaces(record: dict[str, Any], key: str) -> dict[str, Any]:
    """spaCy, for one, makes tokens of white space. They are no words, and their labels go too."""
    words = record[key] if isinstance(record[key], list) else []
    kept = [not (isinstance(x, str) and x.replace(BYTE_ORDER_MARK, " ").isspace()) for x in words]
    if all(kept):
        return record
    by_word = {
        name: list(itertools.compress(values, kept))
        for name, values in record.items()
        if isinstance(values, list) and len(values) == len(words)
    }
    return record | by_word | {"logprobs": None}  # those left would not add up to the sentence's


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


def _written_text(record: Mapping[str, Any], key: str, is_named: bool) -> str:
    """The text that the words under `key` come from, if the record has it.

    If the user named that key, another field serves only if it spells just those words. So does a
    `sentence` with no space, which may be an id.
    """
    words = record[key]
    if isinstance(words, str) and (is_named or key.lower() in WRITTEN_NAMES):
        return words
    for wanted, (name, text) in itertools.product(WRITTEN_NAMES, record.items()):
        if name.lower() == wanted and isinstance(text, str) and text.strip():
            is_text = not is_named and (wanted == "text" or " " in text.strip())
            spelling = "".join(map(str, words)) if isinstance(words, list) else str(words)
            if is_text or letters_of(normalised(text)) == letters_of(normalised(spelling)):
                return text
    return words if isinstance(words, str) else ""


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


def _texts(values: list[Any], what: str) -> list[Any]:
    """Labels or words, with None for a blank. Most lists are plain ASCII and need no more look."""
    if set(map(type, values)) == {str} and all(values):
        joined = "".join(values)
        if joined.isascii() and joined.isprintable() and " " not in joined:
            return values
    return [None if value is None else _text(value, what) or None for value in values]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int):
        raise DataError(
            f"{what} holds {ascii(value)[:40]}, which is not a word or label. Give text."
        )
    return normalised(encodable(str(value))).strip()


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


def _logprob(value: Any) -> float:
    require(
        isinstance(value, int | float) and -1e30 < value <= 1e-6,
        f"{ascii(value)[:40]} is not a log-probability. Give natural logarithms, at most 0.",
    )
    return float(value)


def _published_labels(tokens: Sequence[str], record: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Of ABSynth. A label that neither a word's name nor the semantics gives stays unknown."""
    roles: list[str | None] = [None] * len(tokens)
    places: dict[str, list[int]] = {}
    for index, token in reversed(list(enumerate(tokens))):
        places.setdefault(token, []).append(index)
    for role, word, position in _arguments(record):
        free = places.get(normalised(word), []) if isinstance(word, str) else []
        require(
            isinstance(role, str) and role.isprintable() and free and position in (None, *free),
            f"the semantics give {ascii(word)[:40]} the role {ascii(role)[:40]}, but the sentence "
            "does not have that word there. Mend one or the other.",
        )
        # A word that occurs twice takes its roles in order of appearance.
        index = free[-1] if position is None else int(position)
        roles[index] = normalised(role).upper()
        if len(free) > 1:
            free.remove(index)
    labels = {"pos": [_pos(t) for t in tokens], "roles": roles}
    return {name: values for name, values in labels.items() if any(values)}


def _arguments(record: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    """Role, word and, where the format gives it, position."""
    placed = record.get("semantic_roles")
    if isinstance(placed, dict) and all(isinstance(entry, dict) for entry in placed.values()):
        return [(e.get("role"), e.get("word"), e.get("position")) for e in placed.values()]
    semantics = record.get("semantics")
    found = _ARGUMENT.findall(normalised(semantics)) if isinstance(semantics, str) else []
    return [(role, word, None) for role, word in found]


@functools.lru_cache(maxsize=2**16)
def _pos(word: str) -> str | None:
    name = _NAME.fullmatch(word.lower())
    return _POS.get(name[1]) if name else None
