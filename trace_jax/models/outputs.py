"""Finding the one array that is meant, in whatever a network or one of its blocks returns."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trace_jax import trees
from trace_jax.errors import TraceError, require, unknown

_STATE_NAMES = ("hidden", "hidden_state", "hidden_states", "last_hidden_state")


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def described(outputs: Any) -> str:
    leaves = trees.named_leaves(outputs).items()
    return ", ".join(f"{name} {list(jnp.shape(leaf))}".strip() for name, leaf in leaves)


def part_of(outputs: Any, name: str | int | None) -> Any:
    """By a key, an attribute or an index; all of it for None."""
    if name is None:
        return outputs
    parts = trees.named_leaves(outputs)
    parts |= (
        {str(key): part for key, part in outputs.items()} if isinstance(outputs, Mapping) else {}
    )
    if str(name) not in parts:
        raise unknown("output", str(name), parts)
    return parts[str(name)]


def logits_in(outputs: Any, shape: tuple[int, ...]) -> Any | None:
    """The array named `logits`, or else the only one with an axis of classes after `shape`."""
    fitting = {
        name: leaf
        for name, leaf in trees.named_leaves(outputs).items()
        if is_array(leaf)
        and leaf.ndim == len(shape) + 1
        and leaf.shape[:-1] == shape
        and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    return fitting.get("logits", next(iter(fitting.values())) if len(fitting) == 1 else None)


def required_logits(outputs: Any, shape: tuple[int, ...]) -> Any:
    if is_array(outputs):
        return outputs
    if (logits := logits_in(outputs, shape)) is None:
        raise TraceError(
            f"The model returns {described(outputs)}, and it is not clear which are the logits for "
            f"targets of shape {list(shape)}. Name them in its adapter, as in output=0 or "
            "output='scores'."
        )
    return logits


def state_in(returned: Any, name: str) -> jax.Array:
    """A block that returns a tuple gives its state first. The keys of a dict have no order."""
    if isinstance(returned, Mapping) and len(jax.tree.leaves(returned)) > 1:
        named = [key for key in _STATE_NAMES if key in returned]
        require(
            len(named) == 1,
            f"The hidden state {name!r} is a dict of {', '.join(map(str, returned))}. Name one "
            f"entry, as in '{name}:{next(iter(returned))}'.",
        )
        returned = returned[named[0]]
    leaves = jax.tree.leaves(returned)
    require(leaves, f"The hidden state {name!r} holds no array. Choose another.")
    return leaves[0]
