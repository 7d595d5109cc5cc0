"""Arithmetic that the estimators share, which stays right at any scale and fits any model.

A vector here has the size of the parameters, and is one flat array or a pytree like them. A flat
vector takes the fewest operations. A pytree is never copied into one piece, and each of its leaves
stays on the devices that hold that parameter.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads its slow submodules only when they are used

from trace_jax.errors import require
from trace_jax.models.layers import hashed_bits
from trace_jax.trees import Tree

P = ParamSpec("P")
R = TypeVar("R")
Operator = Callable[[Tree], Tree]  # a symmetric matrix, as its product with a vector

_SIDE = 64  # a sketch's buckets form a square
SKETCH = _SIDE**2
_MOST_DENSE = 128  # rows or columns; beyond that, iterating finds one singular value sooner
_BLOCK = 2**20  # entries that are widened at a time


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Keep float32 products in float32, where a recent GPU would round them to TF32."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def at_least_float32(x: jax.Array) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def unit_of(x: jax.Array, axis: int | None = None) -> jax.Array:
    """A power of two near the largest magnitude, or 1 if that is 0 or not finite.

    Dividing by it is exact, and keeps squares from overflowing or vanishing.
    """
    _, exponent = jnp.frexp(jnp.max(jnp.abs(x), axis, initial=0))
    limits = jnp.finfo(x.dtype)
    exponent = exponent.clip(limits.minexp + 1, limits.maxexp - 2) + limits.maxexp - 1
    bits = exponent.astype(f"int{limits.bits}") << limits.nmant
    return jax.lax.bitcast_convert_type(bits, x.dtype)


def norm(x: jax.Array, axis: int | None = None) -> jax.Array:
    """Euclidean, over all of `x` or its leading `axis`, at any scale."""
    x = jnp.asarray(x)
    unit = unit_of(x, axis)
    return unit * jnp.sqrt(jnp.sum((x / unit) ** 2, axis))


def as_points(points: Any) -> jax.Array:
    """[N, D] floats, perhaps all shifted by one vector and scaled by one number.

    A NumPy array that is not yet float32 has its median subtracted in float64. Otherwise points far
    from the origin would lose their differences when they are rounded to float32.
    """
    require(
        np.ndim(points) in (1, 2) and len(points),
        f"Points have shape {np.shape(points)}; give one row for each point.",
    )
    require(
        not np.iscomplexobj(points),
        "The points are complex. Give their real and imaginary parts side by side.",
    )
    if not isinstance(points, jax.Array):
        points = np.asarray(points)
        if points.dtype != np.float32:
            points = points.astype(np.float64)
            points = points - np.median(points, axis=0)
        _, exponent = np.frexp(np.abs(points).max())
        points = np.ldexp(points, -exponent)  # well within the range of float32
    return at_least_float32(points).reshape(len(points), -1)


def centred_on_bulk(x: jax.Array) -> jax.Array:
    """[N, D] less each feature's mean, which leaves out its highest and its lowest value.

    One massive activation would drag a plain mean so far that the other rows, once centred, kept
    few of their digits. A constant feature comes out as exactly zero.
    """
    first, second, third = x[0], x[len(x) // 2], x[-1]
    x = x - jnp.clip(third, jnp.minimum(first, second), jnp.maximum(first, second))
    inner = (x > x.min(0)) & (x < x.max(0))
    return x - jnp.where(inner, x, 0).sum(0) / jnp.maximum(inner.sum(0), 1)


def squared_distance(array: Any, other: Any = None) -> float:
    """From `other`, or from 0. It is summed in NumPy and double precision."""
    flat, total = np.ravel(array), 0.0
    origin = None if other is None else np.ravel(other)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.result_type(flat, np.float64))
        if origin is not None:
            block -= origin[start : start + _BLOCK]
        total += np.vdot(block, block).real
    return float(total)


def largest_singular_value(matrix: np.ndarray) -> float:
    if not 0 < (largest := np.abs(matrix).max()) < np.inf:
        return float(largest)
    scaled = matrix / largest
    if min(matrix.shape) <= _MOST_DENSE:
        tall = (scaled if len(scaled) > scaled.shape[1] else scaled.T).astype(
            np.result_type(scaled, np.float64)
        )
        return float(largest) * float(np.linalg.eigvalsh(tall.conj().T @ tall)[-1]) ** 0.5
    start = np.random.default_rng(0).standard_normal(min(matrix.shape)).astype(scaled.dtype)
    (top,) = scipy.sparse.linalg.svds(scaled, 1, tol=1e-2, v0=start, return_singular_vectors=False)
    return float(largest) * float(top)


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


def after(earlier: Tree, value: Tree) -> Tree:
    """`value`, as if it depended on `earlier`.

    The compiler would otherwise make a vector as early as it can, and keep it through every loop.
    """
    return jax.lax.optimization_barrier((earlier, value))[1]


def replace_if(
    needed: jax.Array, value: jax.Array, replacement: Callable[[], jax.Array]
) -> jax.Array:
    """`replacement() if needed else value`, for a replacement that is costly and seldom needed.

    Under `vmap`, `lax.cond` computes both branches every time. A loop that runs once or not at all
    computes the replacement only when some member of the batch needs it.
    """

    def pending(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        _, needed = carry
        return needed

    value, _ = jax.lax.while_loop(
        pending, lambda _: (replacement(), jnp.array(False)), (value, needed)
    )
    return value


@jax.custom_batching.custom_vmap
def in_any_member(flag: jax.Array) -> jax.Array:
    """`flag` itself, or under `vmap` whether it holds for any member of the batch.

    A `while_loop` whose condition differs between members copies its whole carry at every turn,
    to hold back those that are done. With this condition the body must hold them back instead.
    """
    return flag


@in_any_member.def_vmap
def _any_of_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_member(flags.any(0)), False
