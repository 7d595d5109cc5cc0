"""The devices that JAX computes on: their kind, their memory, and spreading work over them.

This is the one place that knows how work is best arranged on a CPU and on an accelerator.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trace_jax import host, trees
from trace_jax.errors import require, unknown
from trace_jax.trees import Tree

HARDWARE_VARIABLE, MEMORY_VARIABLE = "TRACE_JAX_HARDWARE", "TRACE_JAX_MEMORY_GIB"
HOST_BUDGET_BYTES = 2**29
_CPU_OPERATIONS_A_SECOND = 1e11
_PARAMETERS_IN_LANES = 2**28  # of all that train side by side
_COPIES_IN_A_CHECK = 12  # of the parameters, for a Hessian-vector product in float64


@dataclasses.dataclass(frozen=True)
class Hardware:
    """No field changes what is computed, beyond rounding, but for `speed`."""

    # Whether the devices are the host's own cores, so that the two cannot work at once.
    is_host: bool
    # In one call of the training program: enough to hide its cost, and soon over for Ctrl-C.
    dispatch_tokens: int
    lanes: int  # seeds or forks that train side by side by default
    # Measured side by side on one device. More fall out of a CPU's cache.
    checkpoints: int
    # Whether the vocabulary head goes a tile at a time, to stay in that cache.
    tiles_head: bool
    # Roughly, beside a CPU. The default samples of large models grow with it.
    speed: int
    # Compiler options with which a program gives the same bits whenever it is compiled or run.
    repeatable: Mapping[str, Any]


CPU = Hardware(
    is_host=True,
    dispatch_tokens=2**16,
    lanes=1,
    checkpoints=2,
    tiles_head=True,
    speed=1,
    repeatable={},
)
ACCELERATOR = Hardware(
    is_host=False,
    dispatch_tokens=2**20,
    lanes=64,
    checkpoints=64,
    tiles_head=False,
    speed=1000,
    # Scatters add in any order, and kernels are chosen by timing them.
    repeatable={"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0},
)
_NAMED = {"cpu": CPU, "accelerator": ACCELERATOR}


def current_hardware() -> Hardware:
    """That of JAX's devices. The environment can name the other, to try its paths."""
    name = os.environ.get(HARDWARE_VARIABLE) or ("cpu" if platform() == "cpu" else "accelerator")
    if name not in _NAMED:
        raise unknown(HARDWARE_VARIABLE, name, _NAMED)
    return _NAMED[name]


def rough_seconds(operations: float) -> float:
    """For a price that is told before anything has been timed."""
    return operations / (_CPU_OPERATIONS_A_SECOND * current_hardware().speed)


def platform() -> str:
    return jax.default_backend()


def quick_to_compile() -> dict[str, Any]:
    """With XLA's older code generator for CPUs, while it lasts, signals compile in half the time.

    They run no slower at its first level of optimisation. The user's own flags stand.
    """
    has_it = platform() == "cpu" and jax.__version__.startswith("0.10.")
    older = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    chosen = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in older.items() if has_it and name not in chosen}


def described() -> str:
    """Such as `4 × NVIDIA H100`."""
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


# Memory


def memory_budget() -> int:
    """Bytes of working memory for one computation: half an accelerator's, or a fixed sum."""
    stats = jax.local_devices()[0].memory_stats() or {}
    own = stats["bytes_limit"] // 2 if "bytes_limit" in stats else HOST_BUDGET_BYTES
    return int(min(own, _allowed() / 2))


def free_memory() -> int:
    """Bytes that a computation could take now, on one accelerator or on the host."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return int(min(stats["bytes_limit"] - stats["bytes_in_use"], _allowed()))
    return int(min(host.available_memory(), _allowed()))


def needed_bytes(compiled: Any) -> int:
    """By the compiler's own plan, for each device."""
    plan = compiled.memory_analysis()
    fresh = plan.output_size_in_bytes - plan.alias_size_in_bytes  # the rest overwrite arguments
    return plan.temp_size_in_bytes + plan.argument_size_in_bytes + fresh


def in_words(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _allowed() -> float:
    """The user's limit on each device, in bytes."""
    text = os.environ.get(MEMORY_VARIABLE, "")
    require(
        re.fullmatch(r"(\d*\.?\d+(e-?\d+)?)?", text),
        f"{MEMORY_VARIABLE} is {text!r}. Give a number of GiB, such as 16.",
    )
    return float(text or "inf") * 2**30


# Spreading work


def split_evenly(items: int, most: int) -> tuple[int, int]:
    """The fewest equal chunks of at most `most` items that hold `items`, and their size."""
    chunks = -(-items // most)
    return chunks, -(-items // chunks)


def lanes_for(params: Tree) -> int:
    """By default. It must not go by a machine's memory, since all workers must agree on it."""
    fitting = _PARAMETERS_IN_LANES // max(1, trees.count(params))
    return max(1, min(current_hardware().lanes, fitting))


def sharing(devices: Sequence[jax.Device], size: int) -> tuple[Sequence[jax.Device], int]:
    """The fewest of `devices` that finish `size` items soonest, and the items with any spares.

    Five items on four devices take two turns, so three devices take two each.
    """
    turns, used = split_evenly(size, len(devices))
    return devices[:used], used * turns


def dividing(devices: Sequence[jax.Device], size: int) -> Sequence[jax.Device]:
    """As many of `devices` as can take equal shares of `size` items."""
    return devices[: max(n for n in range(1, len(devices) + 1) if size % n == 0)]


def sharding(devices: Sequence[jax.Device], *, split: bool) -> NamedSharding:
    """The leading axis dealt out over `devices`, or a whole copy on each."""
    mesh = Mesh(np.array(devices), ("devices",))
    return NamedSharding(mesh, PartitionSpec("devices") if split else PartitionSpec())


def spread(like: Tree, devices: Sequence[jax.Device]) -> Tree:
    """For each leaf, a sharding that deals its last axis out, or else another that divides."""
    mesh = sharding(devices, split=False).mesh

    def of_leaf(leaf: Any) -> NamedSharding:
        axes = [
            axis for axis, size in enumerate(np.shape(leaf)) if size and size % len(devices) == 0
        ]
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


def put(tree: Tree, where: Tree) -> Tree:
    """Place host arrays that every process holds alike. The devices get their own copies.

    `where` is one sharding, or one for each leaf.
    """

    def place(leaf: np.ndarray, own: NamedSharding) -> jax.Array:
        array = np.array(leaf)
        return jax.make_array_from_callback(array.shape, own, lambda index: array[index])

    return jax.tree.map(place, tree, jax.tree.broadcast(where, tree))
