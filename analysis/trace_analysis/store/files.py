"""Files that many processes share, and that a kill must not damage.

There are three kinds. Most are written whole or not at all. A log has one JSON object to a line,
is appended to by one writer, and is never changed. A lock is a hidden file that dies with its
holder.
"""

import contextlib
import json
import os
import platform
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from trace_jax.errors import TraceError, require


@contextlib.contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Readers see the old file until the new one is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not named after the file, since TensorBoard would take such a draft for events.
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with draft.open(mode, **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        json.dump(content, file, indent=1, allow_nan=False)
        file.write("\n")


def read_json(path: Path, remedy: str = "Delete it and repeat the command.") -> dict[str, Any]:
    """An empty dict if the file is not there."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise TraceError(f"{path} is damaged ({error}). {remedy}") from error
    require(isinstance(content, dict), f"{path} is damaged: it is not a JSON object. {remedy}")
    return content


class Writer:
    """Has a `name` that no other writer has, and gives each entry its `order`.

    The order is the time, pushed past every entry that this writer has read. A host whose clock is
    behind therefore still writes after what it has seen.
    """

    def __init__(self) -> None:
        self.name, self._order = uuid.uuid4().hex[:16], 0

    def saw(self, order: int) -> None:
        self._order = max(self._order, order)

    def append(self, path: Path, entry: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Returns the offset, and the entry as a reader will find it."""
        self._order = max(self._order + 1, time.time_ns() // 1000)
        line = json.dumps(entry | {"order": self._order}, allow_nan=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            offset = file.tell()
            file.write(line.encode() + b"\n")
        return offset, json.loads(line)


def scan(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each entry of a log, with its offset."""
    with path.open("rb") as file:
        offset = 0
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                pass  # still being written, or cut short by a kill; replay then measures it again
            else:
                yield offset, entry
            offset += len(line)


def read_at(path: Path, offset: int) -> dict[str, Any]:
    with path.open("rb") as file:
        file.seek(offset)
        return json.loads(file.readline())


class Busy(TraceError):
    """Another process has the lock."""


@contextlib.contextmanager
def lock(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / f".{name}.lock").acquire(blocking=wait)
    except filelock.Timeout:
        raise Busy(
            f"Another process is writing to {folder} ({name}). Wait for it or stop it; "
            "`trace-jax replay` and `trace-jax report` work meanwhile."
        ) from None
    with held:
        yield


@contextlib.contextmanager
def signed_lock(folder: Path, name: str, waiting_for: Callable[[str], None]) -> Iterator[None]:
    """A lock whose holder leaves its name for whoever has to wait."""
    signature = folder / f".{name}.holder"
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock(folder, name, wait=False))
        except Busy:
            holder = ""
            with contextlib.suppress(FileNotFoundError):  # it is just beginning, or just done
                holder = signature.read_text()
            waiting_for(holder or "Another process")
            held.enter_context(lock(folder, name, wait=True))
        held.callback(signature.unlink, missing_ok=True)
        signature.write_text(f"Process {os.getpid()} on {platform.node()}")
        yield
