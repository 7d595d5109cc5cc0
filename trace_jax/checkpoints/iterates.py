"""The weights to evaluate, where they are not those at which an optimiser takes its gradients.

Such an optimiser keeps a second copy of the parameters. A schedule-free one trains at y, keeps z,
and is evaluated at the average x, where y = b1 x + (1 - b1) z. SAM steps uphill between its real
updates, and meanwhile keeps the real weights as its `cache`. States are read by their fields'
names, so they may be nested in any way, and live or restored.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.matching import roots_of, widened
from trace_jax.errors import require
from trace_jax.trees import Tree

# The field that holds the copy, and the scalars beside it. The first says how to read the copy.
_KEPT = {"z": ("b1", "weight_sum", "max_lr"), "cache": ("steps_since_sync",)}


class Copy(NamedTuple):
    """Of one parameter. `leaf` and `scalar` are names in the optimiser's state."""

    parameter: str
    field: str
    leaf: str
    scalar: str


def copies_in(optimiser_state: Tree, params: Tree) -> list[Copy]:
    """Those of an outer optimiser come first. Only shapes are read."""
    leaves, copies = trees.named_leaves(optimiser_state), []
    names = {trees.name_parts(name): name for name in leaves}
    owners = [
        (parts[:-1], field)
        for parts in sorted(names, key=len)
        for field, scalars in _KEPT.items()
        if parts[-1:] == scalars[:1] and all((*parts[:-1], x) in names for x in scalars)
    ]
    for owner, field in owners:
        start, scalar = (*owner, field), names[*owner, _KEPT[field][0]]
        held = {at[len(start) :]: name for at, name in names.items() if at[: len(start)] == start}
        found = [
            Copy(name, field, held[place], scalar)
            for root in roots_of(held, params)[:1]
            for name, like in trees.named_leaves(params).items()
            if (place := (*root, *trees.name_parts(name))) in held
            and np.shape(leaves[held[place]]) == np.shape(like)
        ]
        require(
            found or not held,
            f"The optimiser keeps the weights to evaluate in {'/'.join(start)}, which is not "
            "shaped like the parameters. Leave out what reshapes them, such as optax.flatten.",
        )
        copies += found
    return copies


def _evaluated(field: str, weights: np.ndarray, copy: np.ndarray, scalar: Any) -> np.ndarray:
    if field == "cache":
        return copy if scalar else weights
    y, z, b1 = widened(weights), widened(copy), float(scalar)
    # A z of lower precision may differ from y by its rounding alone, as it does at the start.
    is_same = weights.astype(copy.dtype) == copy
    return np.where(is_same, y, y + (1 - b1) / b1 * (y - z)).astype(weights.dtype)


def evaluated(params: Tree, optimiser_state: Tree) -> Tree:
    """On the host. With any other optimiser, they are `params` themselves."""
    weights, state = trees.named_leaves(params), trees.named_leaves(optimiser_state)
    for parameter, field, leaf, scalar in copies_in(optimiser_state, params):
        arrays = np.asarray(weights[parameter]), np.asarray(state[leaf])
        weights[parameter] = _evaluated(field, *arrays, state[scalar])
    return trees.with_leaves(params, weights)


def with_frozen_copies(optimiser_state: Tree, params: Tree, trainable: Tree) -> Tree:
    """Each copy equals `params` where they are not `trainable`, so no average moves there."""
    state = trees.named_leaves(optimiser_state)
    weights, moving = trees.named_leaves(params), trees.named_leaves(trainable)
    for parameter, _, leaf, _ in copies_in(optimiser_state, params):
        fixed = weights[parameter].astype(state[leaf].dtype)
        state[leaf] = jnp.where(moving[parameter], state[leaf], fixed)
    return jax.tree.unflatten(jax.tree.structure(optimiser_state), list(state.values()))
