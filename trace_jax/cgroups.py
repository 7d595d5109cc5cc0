"""The memory limit of a Slurm job or a container, which the machine's free memory does not show."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Layout(NamedTuple):
    folder: str  # under the mount
    limit: str
    usage: str
    prefix: str  # of the lines in `memory.stat` that count the groups below too


_VERSION_1 = _Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = _Layout("", "memory.max", "memory.current", "")


def _groups() -> Iterator[tuple[Path, _Layout]]:
    """This process's and all above it, since a limit on any of them holds."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout, own = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
            yield from ((MOUNT / layout.folder / group, layout) for group in (own, *own.parents))


def _room_in(group: Path, layout: _Layout) -> float:
    if not (group / layout.limit).exists():
        return math.inf
    if (limit := (group / layout.limit).read_text().strip()) == "max":
        return math.inf
    lines = (line for stat in group.glob("memory.stat") for line in stat.read_text().splitlines())
    counts = dict(map(str.split, lines))
    # Files that were read, such as checkpoints, count as usage until their room is wanted.
    cached = sum(int(counts.get(layout.prefix + x, 0)) for x in ("active_file", "inactive_file"))
    return int(limit) - int((group / layout.usage).read_text()) + cached


def free_memory() -> float:
    """The bytes that this process may still take before it is killed. Infinite with no limit."""
    return max(0, min((_room_in(*group) for group in _groups()), default=math.inf))
