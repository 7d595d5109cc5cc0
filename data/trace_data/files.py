"""The one place where bytes become text and JSON, however they were saved."""

import bz2
import codecs
import dataclasses
import gzip
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trace_data.errors import DataError, require

MAX_BYTES = 2**29  # after decompression
MAX_LINE = 2**24  # characters, in the formats that are read by line
MAX_NESTING = 64

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMPRESSIONS: dict[str, tuple[bytes, Any]] = {  # by suffix: how the file opens, and its reader
    ".gz": (b"\x1f\x8b", gzip.open),
    ".bz2": (b"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    ".xz": (b"\xfd7zXZ", lzma.open),
}
_UNREAD = (".zip", ".zst", ".zstd", ".7z", ".tar", ".tgz", ".xlsx", ".xls", ".arrow", ".feather")
_MARK = "\ufeff"
# Each conversion of a file for Windows may have put one more carriage return before a line feed.
_CARRIAGE_RETURN = re.compile(r"\r(?:\r{0,2}\n)?")
_LINE = re.compile(r"[^\r\n]*(?:\r{0,3}\n|\r|\Z)")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def suffix_of(path: Path) -> str:
    """In lower case, and that of the file inside if it is compressed."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSIONS else suffix


def normalised(text: str) -> str:
    """With accents composed (NFC) and no byte-order marks, so that a word has one spelling."""
    return unicodedata.normalize("NFC", text.replace(_MARK, ""))


@dataclasses.dataclass(frozen=True)
class Document:
    """A file's text twice, with the same lines in both."""

    path: Path
    text: str  # normalised, with plain newlines: for its structure, its words and their labels
    written: str  # for a tokenizer

    @property
    def suffix(self) -> str:
        return suffix_of(self.path)

    def error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {cause}")

    def line_at(self, offset: int) -> int:
        return 1 + self.text.count("\n", 0, offset)

    def line_of(self, *needles: str) -> int:
        """Where JSON strings stand, each after the one before, as far as they can be found."""
        offset = 0
        for needle in needles:
            spellings = (json.dumps(needle), json.dumps(needle, ensure_ascii=False))
            offset = max(offset, *(self.text.find(spelling, offset) for spelling in spellings))
        return self.line_at(offset)

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(self.text.split("\n"), 1):
            if len(line) > MAX_LINE:
                raise self.error(
                    number, f"the line is over {MAX_LINE:,} characters. Split it into several."
                )
            yield number, line

    def written_lines(self) -> Iterator[str]:
        """With their endings. Files that were joined end to end leave a mark at a line's start."""
        return (line[0].lstrip(_MARK) for line in _LINE.finditer(self.written))

    def parse_json(self, text: str, first_line: int = 1) -> Any:
        if text.count("[") + text.count("{") > MAX_NESTING and _nesting(text) > MAX_NESTING:
            raise self.error(first_line, f"the JSON is nested over {MAX_NESTING} deep. Flatten it.")
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError as error:
            cause = (
                f"not valid JSON ({error.msg}, column {error.colno}). Mend it or export it again."
            )
            raise self.error(first_line + error.lineno - 1, cause) from None
        except ValueError as error:
            raise self.error(first_line, f"{str(error)[:200]}.") from None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            require(key not in seen, f"the key {key!r} appears twice in one object. Rename one")
            seen.add(key)
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct_keys)


def _nesting(text: str) -> int:
    brackets = np.frombuffer(re.sub(r"[^\[\]{}]+", "", _STRING.sub("", text)).encode(), np.uint8)
    opens = np.isin(brackets, list(b"[{")).astype(np.int8)
    return int(np.cumsum(2 * opens - 1, dtype=np.int32).max(initial=0))


def check_size(path: Path, size: int) -> None:
    require(
        size <= MAX_BYTES, f"{path} holds over {MAX_BYTES >> 20} MiB, the limit. Use a part of it."
    )


def read_bytes(path: Path) -> bytes:
    require(
        suffix_of(path) not in _UNREAD,
        f"{path}: {suffix_of(path)} files are not read. Unpack it, or save it as CSV.",
    )
    try:
        with path.expanduser().open("rb") as file:
            check_size(path, path.expanduser().stat().st_size)
            readers = (
                read for mark, read in _COMPRESSIONS.values() if re.match(mark, file.peek(10))
            )
            data = next(readers, lambda file: file)(file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise DataError(f"{path}: {cause}. Give the path of a readable file.") from error
        raise DataError(
            f"{path}: the compressed data is damaged ({error}). Copy it again."
        ) from error
    check_size(path, len(data))
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # In UTF-32, a character's highest byte is zero, and the next is its plane of Unicode.
    for encoding, highest, plane in (("utf-32-le", 3, 2), ("utf-32-be", 0, 1)):
        if set(data[highest:4096:4]) == {0} and max(data[plane:4096:4], default=0) <= 3:
            return encoding
    # Without a mark, UTF-16 shows as zeros in every other byte.
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > len(data[:4096]) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_document(path: str | Path) -> Document:
    """UTF-8, -16 or -32, compressed or not."""
    path = Path(path).expanduser()
    data = read_bytes(path)
    encoding = _encoding(data)
    try:
        written = data.decode(encoding).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = 1 + data[: error.start].decode(encoding, "replace").count("\n")
        raise DataError(
            f"{path}, line {line}: byte 0x{data[error.start]:02x} is not {encoding.upper()}. "
            "If this is text in a legacy encoding, save it as UTF-8."
        ) from None
    document = Document(path, normalised(_CARRIAGE_RETURN.sub("\n", written)), written)
    if (zero := document.text.find("\0")) >= 0:
        raise document.error(
            document.line_at(zero),
            r"control character '\x00' means that this is not text. Give a text file, in UTF-8.",
        )
    require(document.text.strip(), f"{path}, line 1: the file is empty. Give one with data in it.")
    return document
