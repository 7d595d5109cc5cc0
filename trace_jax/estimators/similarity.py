"""Linear centred kernel alignment from the unbiased HSIC estimator (Song et al. 2012)."""

from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.batches.packing import split_evenly
from trace_jax.errors import require
from trace_jax.estimators import Estimate, as_points, centred_on_bulk, full_precision, unit_of

_JACKKNIFE_BLOCKS = 8
_BLOCK_ROWS, _MOST_BLOCKS = 64, 1024


def _standardised(x: jax.Array) -> jax.Array:
    x = centred_on_bulk(x)
    return x / unit_of(x)


def _in_blocks(x: jax.Array) -> jax.Array:
    """[N, D] to [blocks, rows, D], padded with zeros."""
    blocks, rows = split_evenly(len(x), max(_BLOCK_ROWS, len(x) // _MOST_BLOCKS))
    return jnp.pad(x, ((0, blocks * rows - len(x)), (0, 0))).reshape(blocks, rows, -1)


def _gram(blocks: jax.Array) -> jax.Array:
    """[blocks, rows, rows], with zeros on the diagonal."""
    return jnp.where(jnp.eye(blocks.shape[1], dtype=bool), 0, blocks @ blocks.mT)


def _row_sums(blocks: jax.Array) -> jax.Array:
    """[blocks, rows], of the whole Gram matrix less its diagonal."""
    # Not by cumulative sums of a padded array, which XLA's CPU compiler gets wrong for one block.
    others = (1 - jnp.eye(len(blocks), dtype=blocks.dtype)) @ blocks.sum(1)
    return _gram(blocks).sum(2) + jnp.einsum("brd,bd->br", blocks, others)


def _between_blocks(x: jax.Array, y: jax.Array) -> jax.Array:
    """The sum of K_ij L_ij over the pairs of rows that lie in different blocks."""

    def add(earlier: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        cross = pair[0].T @ pair[1]
        return earlier + cross, jnp.vdot(earlier, cross)

    zeros = jnp.zeros((x.shape[2], y.shape[2]), jnp.result_type(x, y))
    return 2 * jax.lax.scan(add, zeros, (x, y))[1].sum()


def _hsic(x: jax.Array, y: jax.Array) -> jax.Array:
    """Up to a factor that cancels, for `x` [N, D] and `y` [N, E].

    No term ever holds a row's product with itself. For a row with a massive activation, or with
    wide features, that would swamp the rest, and could not be subtracted again in float32.
    """
    n = len(x)
    # With more features than rows, the Gram matrix is the smaller one, and is made whole.
    x, y = (x[None], y[None]) if n * n <= x.shape[1] * y.shape[1] else map(_in_blocks, (x, y))
    products = jnp.sum(_gram(x) * _gram(y)) + (_between_blocks(x, y) if len(x) > 1 else 0)
    of_x, of_y = _row_sums(x), _row_sums(y)
    totals = of_x.sum() * of_y.sum() / ((n - 1.0) * (n - 2.0))
    return products + totals - 2 * jnp.vdot(of_x, of_y) / (n - 2.0)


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
    scale = jnp.sqrt(_hsic(x, x)) * jnp.sqrt(_hsic(y, y))
    return jnp.where(scale > 0, _hsic(x, y) / scale, jnp.nan)


def cka_with_error(x: jax.Array, y: jax.Array) -> Estimate:
    """With a jackknife standard error over blocks of rows."""
    block = len(x) // _JACKKNIFE_BLOCKS

    def without(start: jax.Array) -> jax.Array:
        return cka(jnp.roll(x, -start, 0)[block:], jnp.roll(y, -start, 0)[block:])

    rest = jax.lax.map(without, jnp.arange(_JACKKNIFE_BLOCKS) * block)
    spread = jnp.sqrt((_JACKKNIFE_BLOCKS - 1) * rest.var())
    return Estimate(cka(x, y), spread if block else jnp.full((), jnp.nan))
