"""Linear centred kernel alignment from the unbiased HSIC estimator (Song et al. 2012)."""

from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.errors import require
from trace_jax.estimators import Estimate, as_points, full_precision

_JACKKNIFE_BLOCKS = 8


def _standardised(x: jax.Array) -> jax.Array:
    x = x - x[0]  # a constant feature is then exactly zero
    x = x - x.mean(0)
    return x / jnp.max(jnp.abs(x))


def _hsic(x: jax.Array, y: jax.Array) -> jax.Array:
    """Up to a factor that cancels, for centred `x` [N, D] and `y` [N, E]."""
    n = len(x)
    own_x, own_y = jnp.sum(x**2, 1), jnp.sum(y**2, 1)
    if n < max(x.shape[1], y.shape[1]):
        # Wide features: the diagonal would swamp the rest, so it goes before the sum.
        off_diagonal = jnp.sum((x @ x.T) * (y @ y.T) * (1 - jnp.eye(n)))
    else:
        off_diagonal = jnp.sum((x.T @ y) ** 2) - own_x @ own_y
    # With centred features, a row of the Gram matrix sums, without its diagonal, to minus that.
    return (
        off_diagonal
        + own_x.sum() * own_y.sum() / ((n - 1.0) * (n - 2.0))
        - 2 * (own_x @ own_y) / (n - 2.0)
    )


@full_precision
def cka(x: Any, y: Any) -> jax.Array:
    """Debiased linear CKA of `x` [N, D] and `y` [N, E], whose rows are the same N examples.

    It is 1 for features that differ by a rotation and a scale, about 0 (perhaps just below) for
    independent ones at any width, and NaN for constant ones.
    """
    x, y = _standardised(as_points(x)), _standardised(as_points(y))
    require(
        len(x) == len(y) >= 4,
        f"CKA needs the same rows on both sides, at least 4; it got {len(x)} and {len(y)}.",
    )
    return _hsic(x, y) / (jnp.sqrt(_hsic(x, x)) * jnp.sqrt(_hsic(y, y)))


def cka_with_error(x: jax.Array, y: jax.Array) -> Estimate:
    """With a jackknife standard error over blocks of rows."""
    block = len(x) // _JACKKNIFE_BLOCKS

    def without(start: jax.Array) -> jax.Array:
        return cka(jnp.roll(x, -start, 0)[block:], jnp.roll(y, -start, 0)[block:])

    rest = jax.lax.map(without, jnp.arange(_JACKKNIFE_BLOCKS) * block)
    spread = jnp.sqrt((_JACKKNIFE_BLOCKS - 1) * rest.var())
    return Estimate(cka(x, y), spread if block else jnp.full((), jnp.nan))
