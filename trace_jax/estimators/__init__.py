"""One module for each mathematical idea. They take arrays, losses or matrix-vector products."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.errors import require

P = ParamSpec("P")
R = TypeVar("R")

Matvec = Callable[[jax.Array], jax.Array]


class Estimate(NamedTuple):
    value: jax.Array
    stderr: jax.Array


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


def mean_and_stderr(draws: jax.Array) -> Estimate:
    """Over the leading axis. One draw has no spread, so its standard error is NaN."""
    mean, count = draws.mean(0), len(draws)
    return Estimate(mean, norm(draws - mean, axis=0) / (count * (count - 1)) ** 0.5)


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Keep float32 products in float32, where a recent GPU would round them to TF32."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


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


def at_least_float32(x: jax.Array) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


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
