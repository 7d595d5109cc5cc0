"""Locks on a run folder. Each is a hidden file in it, and dies with its holder."""

import contextlib
import hashlib
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from trace_jax.errors import TraceError


class Busy(TraceError):
    """Another process has the lock."""


@contextlib.contextmanager
def lock(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    file = filelock.FileLock(folder / f".{name}.lock")
    try:
        file.acquire(blocking=wait)
    except filelock.Timeout:
        raise Busy(
            f"Another process is writing to {folder} ({name}). Wait for it or stop it; "
            "`trace-jax replay` and `trace-jax report` work meanwhile."
        ) from None
    try:
        yield
    finally:
        file.release()


@contextlib.contextmanager
def _signed(folder: Path, name: str, waiting_for: Callable[[str], None]) -> Iterator[None]:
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


@contextlib.contextmanager
def replaying(
    folder: Path, signal: str, shard: tuple[int, int], say: Callable[[str], None]
) -> Iterator[None]:
    """Held while a replay measures a signal. A second one waits, and then finds the work done.

    Only the shards of one division have no checkpoint in common, so only they go side by side.
    """

    def waiting_for(holder: str) -> None:
        say(f"{holder} is measuring {signal} in {folder}. Waiting for it to finish.")

    stem, (worker, workers) = f"replay-{hashlib.sha256(signal.encode()).hexdigest()[:8]}", shard
    for other in list(folder.glob(f".{stem}-*.holder")):
        if not other.stem.endswith(f"-of-{workers}"):
            with _signed(folder, other.stem.removeprefix("."), waiting_for):
                pass
    with _signed(folder, f"{stem}-{worker}-of-{workers}", waiting_for):
        yield
