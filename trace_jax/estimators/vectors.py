"""Vectors of the size of the parameters, as one flat array or as a pytree like them.

A flat vector takes the fewest operations. A pytree is never copied into one piece, and each of its
leaves stays on the devices that hold that parameter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.estimators import norm
from trace_jax.models.dropout import hashed_bits
from trace_jax.trees import Tree

Operator = Callable[[Tree], Tree]
_SIDE = 64
SKETCH = _SIDE**2


def dtype_of(vector: Tree) -> np.dtype:
    return jnp.result_type(*jax.tree.leaves(vector))


def dot(first: Tree, second: Tree) -> jax.Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.stack([jnp.tensordot(a, b, a.ndim) for a, b in pairs]).sum()


def length(vector: Tree) -> jax.Array:
    return norm(jnp.stack([norm(leaf) for leaf in jax.tree.leaves(vector)]))


def scaled(factor: jax.Array | float, vector: Tree) -> Tree:
    return jax.tree.map(lambda leaf: factor * leaf, vector)


def plus(vector: Tree, factor: jax.Array | float, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + factor * b, vector, other)


def times(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.multiply, first, second)


def placed_like(vector: Tree, like: Tree) -> Tree:
    """A vector made from nothing would lie whole on every device. This ties it to `like`."""
    if jax.local_device_count() == 1:
        return vector
    return jax.tree.map(lambda own, x: jnp.where(jnp.isnan(x), x, own), vector, like)


def after(earlier: Tree, value: Tree) -> Tree:
    """`value`, as if it depended on `earlier`.

    The compiler would otherwise make a vector as early as it can, and keep it through every loop.
    """
    return jax.lax.optimization_barrier((earlier, value))[1]


def _drawn(key: jax.Array, like: Tree, from_bits: Callable[[jax.Array], jax.Array]) -> Tree:
    """From a hash of each entry's place, which takes no memory and is the same on any devices."""
    leaves, structure = jax.tree.flatten(like)
    drawn = [from_bits(hashed_bits(key, x.shape, i)).astype(x.dtype) for i, x in enumerate(leaves)]
    return placed_like(jax.tree.unflatten(structure, drawn), like)


def random_signs(key: jax.Array, like: Tree) -> Tree:
    return _drawn(key, like, lambda bits: 1 - 2 * (bits >> 31).astype(jnp.float32))


def random_uniform(key: jax.Array, like: Tree) -> Tree:
    """With mean 0 and variance 1, and the same values in float32 and float64."""
    return _drawn(
        key, like, lambda bits: ((bits >> 8).astype(jnp.float32) - 2**23) * 3**0.5 / 2**23
    )


def sketch(vector: Tree) -> jax.Array:
    """[SKETCH] numbers, linear in the vector, with about its length and its angles to others.

    Each entry gets a fixed random sign and is added to one bucket. A vector that has no more
    entries than there are buckets keeps its length and angles exactly.
    """
    leaves = jax.tree.leaves(times(vector, random_signs(jax.random.key(2), vector)))
    dtype, total, small = dtype_of(vector), 0, []
    for leaf in leaves:
        if leaf.size <= 16 * SKETCH or leaf.ndim < 2 or min(leaf.shape[-2:]) < 16:
            small.append(leaf.reshape(-1))
            continue
        # By row and column, since flattening would gather a leaf that lies on several devices.
        rows, columns = (
            jax.nn.one_hot(jnp.arange(n) % _SIDE, _SIDE, dtype=dtype) for n in leaf.shape[-2:]
        )
        total += (rows.T @ leaf.sum(range(leaf.ndim - 2)) @ columns).reshape(-1)
    flat = jnp.concatenate([*small, jnp.zeros(0, dtype)])
    return total + jnp.pad(flat, (0, -flat.size % SKETCH)).reshape(-1, SKETCH).sum(0)
