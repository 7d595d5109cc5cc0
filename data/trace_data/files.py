"""The one place where a file's bytes become text, lines and JSON, however it was saved."""

import collections
import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from trace_data.corpus import BYTE_ORDER_MARK
from trace_data.errors import DataError, require

MAX_BYTES = 2**29  # after decompression
MAX_LINE = 2**24  # characters, in the formats that are read by line
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_UNREAD = (".zip", ".7z", ".tar", ".tgz", ".xlsx", ".xls", ".arrow", ".feather")
# Each conversion of a file for Windows may have put one more carriage return before a line feed.
_CARRIAGE_RETURN = re.compile(r"\r(?:\r{0,2}\n)?")
_LINE = re.compile(r"([^\r\n]*)(?:\r{0,3}\n|\r|\Z)")


@dataclasses.dataclass(frozen=True)
class Document:
    """A file's text as it is written, which is what a tokenizer must be given."""

    path: Path
    text: str

    def lines(self, keep_ends: bool = False) -> Iterator[tuple[int, str]]:
        """Each with its number, from 1."""
        for number, line in enumerate(_LINE.finditer(self.text), 1):
            if len(line[1]) > MAX_LINE:
                raise self.error(
                    number, f"the line is over {MAX_LINE:,} characters. Split it into several."
                )
            yield number, line[0] if keep_ends else line[1]

    def parse_json(self, text: str, first_line: int = 1) -> Any:
        try:
            return _DECODER.decode(with_newlines(text))
        except json.JSONDecodeError as error:
            cause = (
                f"not valid JSON ({error.msg}, column {error.colno}). Mend it or export it again."
            )
            raise self.error(first_line + error.lineno - 1, cause) from None
        except RecursionError:
            raise self.error(first_line, "the JSON is nested too deep. Flatten it.") from None
        except ValueError as error:
            raise self.error(first_line, f"{str(error)[:200]}.") from None

    def error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {cause}")

    @contextlib.contextmanager
    def blaming(self, line: int) -> Iterator[None]:
        """A refusal inside it names this file and line."""
        try:
            yield
        except DataError as error:
            raise self.error(line, str(error)) from None

    def line_at(self, offset: int) -> int:
        return 1 + with_newlines(self.text[:offset]).count("\n")

    def line_of(self, *needles: str) -> int:
        """Where JSON strings stand, each after the one before, as far as they can be found."""
        offset = 0
        for needle in needles:
            spellings = (json.dumps(needle), json.dumps(needle, ensure_ascii=False))
            offset = max(offset, *(self.text.find(spelling, offset) for spelling in spellings))
        return self.line_at(offset)


def read_document(path: str | Path) -> Document:
    """UTF-8, -16 or -32, compressed or not."""
    path = Path(path).expanduser()
    data = read_bytes(path)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = 1 + error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise DataError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not "
            f"{error.encoding.upper()}. If this is text in a legacy encoding, save it as UTF-8."
        ) from None
    # Files that were joined end to end leave a mark at a line's start, and DOS ends one in Ctrl-Z.
    text = text.lstrip(BYTE_ORDER_MARK).rstrip("\x1a")
    if BYTE_ORDER_MARK in text:
        text = re.sub(f"([\r\n]){BYTE_ORDER_MARK}+", r"\1", text)
    document = Document(path, text)
    if (zero := text.find("\0")) >= 0:
        raise document.error(
            document.line_at(zero),
            r"control character '\x00' means that this is not text. Give a text file, in UTF-8.",
        )
    require(text.strip(), f"{path}, line 1: the file is empty. Give one with data in it.")
    return document


def read_bytes(path: Path) -> bytes:
    """Decompressed, if they are compressed."""
    require(
        suffix_of(path) not in _UNREAD,
        f"{path}: {suffix_of(path)} files are not read. Unpack it, or save it as CSV.",
    )
    try:
        with path.expanduser().open("rb") as file:
            check_size(path, path.expanduser().stat().st_size)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Give the path of a readable file.") from error
    try:
        # Given no name, xopen goes by the content. A browser may unpack a file and keep its .gz.
        data = xopen(io.BytesIO(data), "rb", threads=0).read(MAX_BYTES + 1)
    except Exception as error:  # each library that xopen may choose has errors of its own
        raise DataError(
            f"{path}: the compressed data is damaged ({error}). Copy it again."
        ) from error
    check_size(path, len(data))
    return data


def check_size(path: Path, size: int) -> None:
    require(
        size <= MAX_BYTES, f"{path} holds over {MAX_BYTES >> 20} MiB, the limit. Use a part of it."
    )


def suffix_of(path: Path) -> str:
    """In lower case, and that of the file inside if it is compressed."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def with_newlines(text: str) -> str:
    """Whatever its lines ended in."""
    return _CARRIAGE_RETURN.sub("\n", text)


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears twice in one object. Rename one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct_keys)
