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
    # Centring makes each row of the Gram matrix sum to 0. Without its diagonal entry, a row thus
    # sums to minus that entry, so the estimator's other two terms need only the diagonals.
    return (
        off_diagonal
        + own_x.sum() * own_y.sum() / ((n - 1.0) * (n - 2.0))
        - 2 * (own_x @ own_y) / (n - 2.0)
    )


@full_precision
def cka(x: Any, y: Any) -> jax.Array:
    """Measure how alike two representations of the same examples are, by debiased linear CKA.

        CKA(x, y) = HSIC(x, y) / sqrt(HSIC(x, x) HSIC(y, y))

    HSIC is the unbiased estimator of Song et al. (2012). With K = x x' and L = y y', both with
    their diagonals set to 0, it is proportional to

        tr(K L) + sum(K) sum(L) / ((N - 1) (N - 2)) - 2 sum(K L) / (N - 2).

    Args:
        x: [N, D] features of N examples, or [N] for one feature. N must be at least 4.
        y: [N, E] or [N], other features of the same examples in the same order.

    Returns:
        A scalar. It is 1 for features that differ by a rotation, a shift and one overall scale,
        about 0 (perhaps just below) for independent ones at any width, and NaN for constant ones.

    Raises:
        TraceError: If the two differ in their number of rows, or have fewer than 4.

    Example:
        >>> import numpy as np
        >>> from trace_jax import cka
        >>> x, unrelated = np.random.default_rng(0).standard_normal((2, 200, 8))
        >>> round(float(cka(x, 3 * x[:, ::-1] + 1)), 3)
        1.0
        >>> abs(float(cka(x, unrelated))) < 0.05
        True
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
