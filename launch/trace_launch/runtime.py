"""Process-wide settings that the command makes and the library never does."""

import contextlib
import ctypes
import logging
import os
import platform
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trace_jax.errors import require

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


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
    # A cache that cannot be read or written only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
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
