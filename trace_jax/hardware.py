"""The one place that knows how work is best arranged on a CPU and on an accelerator."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from trace_jax.errors import unknown

VARIABLE = "TRACE_JAX_HARDWARE"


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


def platform() -> str:
    return jax.default_backend()


def current() -> Hardware:
    """That of JAX's devices. The environment can name the other, to try its paths."""
    name = os.environ.get(VARIABLE) or ("cpu" if platform() == "cpu" else "accelerator")
    if name not in _NAMED:
        raise unknown(VARIABLE, name, _NAMED)
    return _NAMED[name]


def described() -> str:
    """Such as `4 × NVIDIA H100`."""
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
