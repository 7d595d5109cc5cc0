"""What this process may use of its machine's cores and memory. This module must not import JAX."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


def cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> float:
    """In bytes."""
    rooms = [_room_in(*group) for group in _control_groups()]
    return min([psutil.virtual_memory().available, *rooms])


def return_freed_memory() -> None:
    """glibc keeps what the compiler has freed, which can be half a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _GroupFiles(NamedTuple):
    """Where Linux tells the memory of a control group, such as a Slurm job or a container.

    Such a group's limit does not show in the machine's free memory.
    """

    folder: str  # under the mount
    limit: str
    usage: str
    prefix: str  # of the lines in `memory.stat` that count the groups below too


_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_VERSION_1 = _GroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = _GroupFiles("", "memory.max", "memory.current", "")


def _control_groups() -> Iterator[tuple[Path, _GroupFiles]]:
    """This process's and all above it, since a limit on any of them holds."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files, own = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
            yield from ((_MOUNT / files.folder / group, files) for group in (own, *own.parents))


def _room_in(group: Path, files: _GroupFiles) -> float:
    """The bytes that its processes may still take before one is killed."""
    if not (group / files.limit).exists():
        return math.inf
    if (limit := (group / files.limit).read_text().strip()) == "max":
        return math.inf
    lines = (line for stat in group.glob("memory.stat") for line in stat.read_text().splitlines())
    counts = dict(map(str.split, lines))
    # Files that were read, such as checkpoints, count as usage until their room is wanted.
    cached = sum(int(counts.get(files.prefix + x, 0)) for x in ("active_file", "inactive_file"))
    return max(0, int(limit) - int((group / files.usage).read_text()) + cached)
