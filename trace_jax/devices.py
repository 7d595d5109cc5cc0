"""Spreading work over devices, and how much memory it may take."""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trace_jax import cgroups, trees
from trace_jax.errors import require
from trace_jax.trees import Tree

HOST_BUDGET_BYTES = 2**29
MEMORY_VARIABLE = "TRACE_JAX_MEMORY_GIB"
_COPIES_IN_A_CHECK = 12  # of the parameters, for a Hessian-vector product in float64


def _allowed() -> float:
    """The user's limit on each device, in bytes."""
    text = os.environ.get(MEMORY_VARIABLE, "")
    require(
        re.fullmatch(r"(\d*\.?\d+(e-?\d+)?)?", text),
        f"{MEMORY_VARIABLE} is {text!r}. Give a number of GiB, such as 16.",
    )
    return float(text or "inf") * 2**30


def memory_budget() -> int:
    """Bytes of working memory for one computation: half an accelerator's, or a fixed sum."""
    stats = jax.local_devices()[0].memory_stats()
    own = stats["bytes_limit"] // 2 if stats and "bytes_limit" in stats else HOST_BUDGET_BYTES
    return int(min(own, _allowed() / 2))


def free_memory() -> int:
    """Bytes that a computation could take now, on one accelerator or on the host."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(min(stats["bytes_limit"] - stats["bytes_in_use"], _allowed()))
    return int(min(psutil.virtual_memory().available, cgroups.free_memory(), _allowed()))


def needed_bytes(compiled: Any) -> int:
    """By the compiler's own plan, for each device."""
    plan = compiled.memory_analysis()
    return plan.temp_size_in_bytes + plan.argument_size_in_bytes + plan.output_size_in_bytes


def in_words(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def sharding(devices: Sequence[jax.Device], *, split: bool) -> NamedSharding:
    """The leading axis dealt out over `devices`, or a whole copy on each."""
    mesh = Mesh(np.array(devices), ("devices",))
    return NamedSharding(mesh, PartitionSpec("devices") if split else PartitionSpec())


def spread(like: Tree, devices: Sequence[jax.Device]) -> Tree:
    """For each leaf, a sharding that deals its last axis out, or else another that divides."""
    mesh = sharding(devices, split=False).mesh

    def of_leaf(leaf: Any) -> NamedSharding:
        axes = [axis for axis, size in enumerate(leaf.shape) if size % len(devices) == 0]
        return NamedSharding(
            mesh, PartitionSpec(*([None] * axes[-1] + ["devices"] if axes else []))
        )

    return jax.tree.map(of_leaf, like)


def home_of(like: Tree) -> Tree:
    """Where to check a model: on one device, unless that has no room for its derivatives."""
    fits = _COPIES_IN_A_CHECK * trees.size_in_bytes(like) <= free_memory()
    return spread(like, jax.local_devices()[: 1 if fits else None])


def placed_shapes(like: Tree, shardings: Tree) -> Tree:
    return jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), like, shardings
    )


def dividing(devices: Sequence[jax.Device], size: int) -> Sequence[jax.Device]:
    """As many of `devices` as can take equal shares of `size` items."""
    return devices[: max(n for n in range(1, len(devices) + 1) if size % n == 0)]


def sharing(devices: Sequence[jax.Device], size: int) -> tuple[Sequence[jax.Device], int]:
    """The fewest of `devices` that finish `size` items soonest, and the items with any spares.

    Five items on four devices take two turns, so three devices take two each.
    """
    turns = -(-size // len(devices))
    used = -(-size // turns)
    return devices[:used], used * turns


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
