"""What a user's signal may depend on beside its own code: files, and the installed packages.

A change in one proves nothing. It is a reason to measure a few results again, and compare.
"""

import contextlib
import contextvars
import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_analysis.replay.fingerprint import is_library_file

_PACKAGES = "installed packages"
_is_watching = contextvars.ContextVar("is_watching", default=False)
_opened: set[str] = set()


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _is_watching.get():
        path, _, flags = arguments
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            _opened.add(str(Path(os.fsdecode(path)).absolute()))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note_opening)


@contextlib.contextmanager
def watching_files() -> Iterator[None]:
    """Note the files that this thread reads, as a user's signal does a list of words."""
    _listen()
    token = _is_watching.set(True)
    try:
        yield
    finally:
        _is_watching.reset(token)


def source_digest(source: str) -> str | None:
    """None for a file that is not on this machine."""
    if source == _PACKAGES:
        names = sorted(path.name for path in Path(sysconfig.get_path("purelib")).glob("*-info"))
        return hashlib.sha256(repr(names).encode()).hexdigest()[:16]
    if not Path(source).is_file():
        return None
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def users_sources() -> dict[str, str]:
    """The digest of each, for the user's files that were imported or that a signal has read."""
    modules = list(sys.modules.items())
    files = {getattr(module, "__dict__", {}).get("__file__"): name for name, module in modules}
    files |= {path: "" for path in list(_opened) if not path.endswith(".pyc")}
    own = [x for x, name in files.items() if isinstance(x, str) and not is_library_file(x, name)]
    return {source: digest for source in (*own, _PACKAGES) if (digest := source_digest(source))}
