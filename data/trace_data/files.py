"""The one place where a file's bytes become text, lines and JSON, however it was saved."""

import codecs
import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from trace_data.corpus import BYTE_ORDER_MARK
from trace_data.errors import DataError, require
from trace_data.progress import WORTH_A_BAR, progress_bar

MAX_BYTES = 2**29  # after decompression, of a file that is held whole
MAX_LINE = 2**24  # characters, in the formats that are read by line
OPENING = 2**20  # characters, from which a file's format and header are told
_BLOCK = 2**17  # bytes that are read at a time
_PIECE = 2**15  # characters, of a line that is cut up
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_UNREAD = (".zip", ".7z", ".tar", ".tgz", ".xlsx", ".xls", ".arrow", ".feather")
# Each conversion of a file for Windows may have put one more carriage return before a line feed.
_CARRIAGE_RETURN = re.compile(r"\r(?:\r{0,2}\n)?")
_LINE_END = re.compile(f"(\n|{_CARRIAGE_RETURN.pattern})")
# Files that were joined end to end leave a mark at a line's start, and DOS ends one in Ctrl-Z.
_JOINING_MARK, _END_OF_FILE = re.compile(f"([\r\n]){BYTE_ORDER_MARK}+"), "\x1a"


@dataclasses.dataclass(frozen=True)
class Document:
    """A file's text as it is written, which is what a tokenizer must be given.

    Only `text` holds all of it. The other methods read the file anew, as far as they need.
    """

    path: Path
    any_size: bool = False  # for a reader that keeps only a sample
    piped: bytes | None = None  # what a pipe gave, since it gives that only once

    @functools.cached_property
    def text(self) -> str:
        return "".join(dataclasses.replace(self, any_size=False)._chunks())

    def opening(self, size: int = OPENING) -> str:
        text = ""
        for chunk in self._chunks():
            if len(text := text + chunk) >= size:
                break
        return text[:size]

    @functools.cached_property
    def opening_lines(self) -> list[str]:
        """The last may be cut short."""
        return with_newlines(self.opening()).split("\n")

    def lines(self, keep_ends: bool = False) -> Iterator[tuple[int, str]]:
        """Each with its number, from 1."""
        number, line = 1, ""
        for part, end in self._parts():
            if len(line := line + part) > MAX_LINE:
                raise self.error(
                    number, f"the line is over {MAX_LINE:,} characters. Split it into several."
                )
            if end is not None:
                yield number, line + end if keep_ends else line
                number, line = number + 1, ""

    def lines_or_pieces(self, longest: int) -> Iterator[str]:
        """A line of over `longest` characters comes in short pieces, each cut before a space."""
        line, is_cut = "", False
        for part, end in self._parts():
            line, start = line + part, 0
            is_cut = is_cut or len(line) > longest
            while is_cut and len(line) - start > _PIECE:
                space = line.rfind(" ", start + 1, start + _PIECE)
                stop = space if space >= 0 else start + _PIECE
                yield line[start:stop]
                start = stop
            line = line[start:]
            if end is not None:
                yield line
                line, is_cut = "", False

    def _parts(self) -> Iterator[tuple[str, str | None]]:
        """Of lines, each with the line's ending, or with None if the line goes on."""
        for chunk in self._chunks():
            parts = _LINE_END.split(chunk)
            yield from itertools.zip_longest(parts[::2], parts[1::2])
        yield "", ""

    def _chunks(self) -> Iterator[str]:
        """The text, cut anywhere but inside a line's ending."""
        blocks = _blocks(self.path, self.any_size, self.piped)
        first = next(blocks, b"")
        decoder = codecs.getincrementaldecoder(json.detect_encoding(first))()
        line, rest, is_first = 1, "", True
        for block in itertools.chain([first], blocks, [b""]):
            try:
                text = rest + decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                before = rest + error.object[: error.start].decode(error.encoding, "replace")
                raise self.error(
                    line + _line_breaks(before),
                    f"byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}. "
                    "If this is text in a legacy encoding, save it as UTF-8.",
                ) from None
            text = text.lstrip(BYTE_ORDER_MARK) if is_first else text
            # What these characters mean depends on what follows them, so they wait for it.
            chunk = text.rstrip(f"\r\n{BYTE_ORDER_MARK}{_END_OF_FILE}")
            if not block or len(text) - len(chunk) > OPENING:
                chunk = text = text.rstrip(_END_OF_FILE)
            rest, is_first = text[len(chunk) :], is_first and not chunk
            if BYTE_ORDER_MARK in chunk:
                chunk = _JOINING_MARK.sub(r"\1", chunk)
            if (zero := chunk.find("\0")) >= 0:
                raise self.error(
                    line + _line_breaks(chunk[:zero]),
                    r"control character '\x00' means that this is not text. Give a text file, "
                    "in UTF-8.",
                )
            line += _line_breaks(chunk)
            yield chunk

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
        return 1 + _line_breaks(self.text[:offset])

    def line_of(self, *needles: str) -> int:
        """Where JSON strings stand, each after the one before, as far as they can be found."""
        offset = 0
        for needle in needles:
            spellings = (json.dumps(needle), json.dumps(needle, ensure_ascii=False))
            offset = max(offset, *(self.text.find(spelling, offset) for spelling in spellings))
        return self.line_at(offset)


def read_document(path: str | Path, *, any_size: bool = False) -> Document:
    """UTF-8, -16 or -32, compressed or not."""
    path = Path(path).expanduser()
    document = Document(path, any_size, None if path.is_file() else read_bytes(path))
    require(
        any(map(str.strip, document._chunks())),
        f"{path}, line 1: the file is empty. Give one with data in it.",
    )
    return document


def read_bytes(path: Path) -> bytes:
    """Decompressed, if they are compressed."""
    return b"".join(_blocks(path))


def _blocks(path: Path, any_size: bool = False, piped: bytes | None = None) -> Iterator[bytes]:
    """Decompressed. A reading that gets far into a file shows its progress."""
    if piped is not None:
        yield piped
        return
    with open_bytes(path) as file, contextlib.ExitStack() as stack:
        stored, size, bar = path.expanduser().stat().st_size, 0, None
        check_size(path, 0 if any_size else stored)
        for block in _decompressed(file, path):
            size += len(block)
            check_size(path, 0 if any_size else size)
            if size >= WORTH_A_BAR and file.seekable():
                if bar is None:
                    made = progress_bar(f"read {path.name}", 1 + stored // 1000, " kB")
                    bar = stack.enter_context(made)
                bar.update(1 + file.tell() // 1000 - bar.n)
            yield block


def open_bytes(path: Path) -> io.BufferedReader:
    require(
        suffix_of(path) not in _UNREAD,
        f"{path}: {suffix_of(path)} files are not read. Unpack it, or save it as CSV.",
    )
    try:
        return path.expanduser().open("rb")
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Give the path of a readable file.") from error


def _decompressed(file: Any, path: Path) -> Iterator[bytes]:
    # Given no name, xopen goes by the content. A browser may unpack a file and keep its .gz.
    file.raw.name = ""
    try:
        with xopen(file, "rb", threads=0) as inner:
            yield from iter(functools.partial(inner.read, _BLOCK), b"")
    except Exception as error:  # each library that xopen may choose has errors of its own
        raise DataError(
            f"{path}: the compressed data is damaged ({error}). Copy it again."
        ) from error


def check_size(path: Path, size: int) -> None:
    require(
        size <= MAX_BYTES,
        f"{path} holds over {MAX_BYTES >> 20} MiB, the limit for a file that is read whole. Use a "
        "part of it, or sample it: with a tokenizer and --max_examples, in any format but one JSON "
        "document, a corpus may have any size.",
    )


def suffix_of(path: Path) -> str:
    """In lower case, and that of the file inside if it is compressed."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def with_newlines(text: str) -> str:
    """Whatever its lines ended in."""
    return _CARRIAGE_RETURN.sub("\n", text)


def _line_breaks(text: str) -> int:
    return with_newlines(text).count("\n")


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears twice in one object. Rename one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct_keys)
