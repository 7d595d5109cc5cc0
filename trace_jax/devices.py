"""Spreading work over devices, and how much memory it may take."""

import os
from collections.abc import Sequence

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trace_jax.trees import Tree

HOST_BUDGET_BYTES = 2**29


def memory_budget() -> int:
    """Bytes of working memory for one computation: half an accelerator's, or a fixed sum."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] // 2 if stats and "bytes_limit" in stats else HOST_BUDGET_BYTES


def free_memory() -> int:
    """Bytes that a computation could take now, on one accelerator or on the host."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def sharding(devices: Sequence[jax.Device], *, split: bool) -> NamedSharding:
    """The leading axis dealt out over `devices`, or a whole copy on each."""
    mesh = Mesh(np.array(devices), ("devices",))
    return NamedSharding(mesh, PartitionSpec("devices") if split else PartitionSpec())


def dividing(devices: Sequence[jax.Device], size: int) -> Sequence[jax.Device]:
    """As many of `devices` as can take equal shares of `size` items."""
    return devices[: max(n for n in range(1, len(devices) + 1) if size % n == 0)]


def put(tree: Tree, where: NamedSharding) -> Tree:
    """Place host arrays that every process holds alike. The devices get their own copies."""

    def place(leaf: np.ndarray) -> jax.Array:
        array = np.array(leaf)
        return jax.make_array_from_callback(array.shape, where, lambda index: array[index])

    return jax.tree.map(place, tree)


def cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
