"""The command's process: its settings, its messages, Ctrl-C and SIGTERM, and its exit status.

The library does none of this. Messages go to standard error, so that standard output holds only
results.
"""

import contextlib
import ctypes
import gc
import logging
import os
import platform
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trace_data.progress import say_beside_progress as say
from trace_jax.errors import require

OK, FAILED, REFUSED, DAMAGED = range(4)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_PARTING_SECONDS = 5  # for hosts that fail alike to end together


def warn(text: str) -> None:
    say(f"warning: {text}")


def _print_unraisable(report: Any) -> None:
    """When one write of a checkpoint fails, each of the others prints this. We report the first."""
    if (report.exc_type, str(report.exc_value)) != (RuntimeError, "Event loop is closed"):
        sys.__unraisablehook__(report)


def _mend_cache(folder: Path) -> None:
    """JAX's size cap reads each entry's time of use, and writes nothing more if one lacks it.

    A kill, or a use without a cap, leaves such entries. An empty file marks them as the oldest.
    """
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        for entry in folder.glob("*-cache"):
            if not (used := entry.with_name(entry.name.removesuffix("cache") + "atime")).exists():
                used.touch()


def configure_process() -> None:
    """Call before JAX is imported. Whatever the user has set in the environment stands."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trace-jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    _mend_cache(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]))
    # JAX would take three quarters of a GPU, and leave no room for a replay beside a training.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # It would also never take more than that. It refuses the option under both of its names.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    # A cache that cannot be read or written only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    # Tracing and reading results make many short-lived objects, which Python would sweep at 700.
    gc.set_threshold(20_000)
    sys.unraisablehook = _print_unraisable
    for library in ("absl", "fontTools"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if platform.libc_ver()[0] == "glibc":
        # Memory that goes back to the system is paid for again in page faults at the next call.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)


def join_hosts(flags: Mapping[str, Any]) -> None:
    address = flags.get("coordinator", "")
    if not (address or {"hosts", "host_index"} & flags.keys()):
        return
    import jax

    # That service would take SIGTERM for itself, and the process would neither save nor stop.
    jax.config.update("jax_enable_preemption_service", False)
    if address == "auto":
        jax.distributed.initialize()
    else:
        require(
            ":" in address and 0 <= flags.get("host_index", -1) < flags.get("hosts", 0),
            "Several hosts need --coordinator=HOST:PORT, --hosts=N and --host_index "
            "from 0 to N - 1.",
        )
        jax.distributed.initialize(
            address,
            flags["hosts"],
            flags["host_index"],
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )


def leave_hosts(status: int) -> None:
    """JAX's exit waits minutes for the other hosts, which may be waiting for this one in a step."""
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        timer = threading.Timer(_PARTING_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()


def lost_connection(error: Exception) -> str | None:
    """What the hosts could not do together, if that is the error. JAX has no type for it."""
    found = re.search(r"Gloo [\w -]+ failed", str(error))
    return found[0] if found else None


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def stopping_at_once() -> contextlib.AbstractContextManager[None]:
    """For work in which nothing can be lost."""

    def handler(number: int, _: Any) -> None:
        raise Interrupted(number)

    return _handled_by(handler)


@contextlib.contextmanager
def stopping_after_a_save() -> Iterator[list[int]]:
    """Yields the list of signals received. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handler(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number)
        received.append(number)

    with _handled_by(handler):
        yield received
    if received:
        raise Interrupted(received[0])
