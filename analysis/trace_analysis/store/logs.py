"""Logs: files of one JSON object to a line, each appended to by one writer and never changed."""

import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def scan(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each entry with its offset."""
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
