"""Several hosts in one training. Each takes every step, and the first alone records them."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_alone() -> bool:
    return jax.process_count() == 1


def is_writer() -> bool:
    return jax.process_index() == 0


def from_writer(arrays: Any) -> Any:
    """The other hosts give arrays of the same shapes and types."""
    return arrays if is_alone() else jax.device_get(multihost_utils.broadcast_one_to_all(arrays))


def largest(number: int) -> int:
    """Of those that the hosts give."""
    return number if is_alone() else int(multihost_utils.process_allgather(np.int32(number)).max())


def agree_on(digest: bytes) -> bool:
    if is_alone():
        return True
    every = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
    return bool(np.all(every == every[0]))
