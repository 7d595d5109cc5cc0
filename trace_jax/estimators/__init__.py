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


def mean_and_stderr(draws: jax.Array) -> Estimate:
    """Over the leading axis. One draw has no spread, so its standard error is NaN."""
    return Estimate(draws.mean(0), jnp.sqrt(draws.var(0, ddof=1) / len(draws)))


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


def at_least_float32(x: jax.Array) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def as_points(points: Any) -> jax.Array:
    """[N, D] floats, perhaps all shifted by the same vector.

    A NumPy array that is not yet float32 has its first row subtracted in float64. Otherwise points
    far from the origin would lose their differences when they are rounded to float32.
    """
    require(
        np.ndim(points) in (1, 2) and len(points),
        f"Points have shape {np.shape(points)}; give one row for each point.",
    )
    if not isinstance(points, jax.Array):
        points = np.asarray(points)
        if points.dtype != np.float32:
            points = points.astype(np.float64) - points[0]
    return at_least_float32(points).reshape(len(points), -1)
