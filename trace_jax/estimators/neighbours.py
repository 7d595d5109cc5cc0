"""Exact nearest-neighbour distances of N points [N, D], in memory linear in N.

The points should spread over less than 1 in each feature, so that squares cannot overflow.
"""

import jax
import jax.numpy as jnp

from trace_jax.batches.packing import split_evenly
from trace_jax.estimators import centred_on_bulk, replace_if
from trace_jax.models.dropout import mix

_BLOCK_DISTANCES = 2**20
_GROUP = 16
_SPARE = 2


def first_occurrences(points: jax.Array) -> jax.Array:
    """[N]: False for a row that repeats another exactly."""
    unsigned_zero = jnp.where(points == 0, 0, points)
    bits = jax.lax.bitcast_convert_type(unsigned_zero, jnp.uint32).reshape(len(points), -1)
    salt = mix(jnp.arange(1, bits.shape[1] + 1, dtype=jnp.uint32))
    hashes = [mix(part).sum(1, dtype=jnp.uint32) for part in (bits + salt, ~bits ^ salt)]
    order = jnp.lexsort(hashes)
    repeats = jnp.all(bits[order[1:]] == bits[order[:-1]], axis=1)
    return jnp.ones(len(points), bool).at[order[1:]].set(~repeats)


def without_twins(
    points: jax.Array, usable: jax.Array, suspects: jax.Array, within: jax.Array
) -> jax.Array:
    """[N]: `usable`, less each of the `suspects` that lies `within` [N] of one that is kept."""
    index, order = jnp.arange(len(points)), jnp.argsort(~suspects)

    def keep(rank: jax.Array, usable: jax.Array) -> jax.Array:
        row = order[rank]
        near = jnp.sum((points - points[row]) ** 2, axis=1) <= within**2
        return usable & ~(usable[row] & near & suspects & (index > row))

    return jax.lax.fori_loop(0, suspects.sum(), keep, usable)


def _largest(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Values and columns of the `count` largest of each row of `scores` [B, N].

    They lie in the `count` groups with the largest maxima, and a maximum is far cheaper than a
    sort. Those groups are found in the same way.
    """
    rows, groups = len(scores), -(-scores.shape[1] // _GROUP)
    if groups <= 2 * count:
        return jax.lax.top_k(scores, count)
    spare = groups * _GROUP - scores.shape[1]
    scores = jnp.pad(scores, ((0, 0), (0, spare)), constant_values=-jnp.inf)
    _, best = _largest(scores.reshape(rows, _GROUP, groups).max(1), count)
    columns = (best[:, None] + groups * jnp.arange(_GROUP)[:, None]).reshape(rows, -1)
    values, at = jax.lax.top_k(jnp.take_along_axis(scores, columns, 1), count)
    return values, jnp.take_along_axis(columns, at, 1)


def neighbour_distances(points: jax.Array, usable: jax.Array, k: int) -> jax.Array:
    """[N, k]: each point's distances to its `k` nearest `usable` others, rising.

    Matrix products shortlist the neighbours, and differences then give their distances. Where
    rounding could have changed the shortlist, the block is done again with differences alone.
    """
    count, width = points.shape
    padded = -(-max(count, k + _SPARE + 1) // _GROUP) * _GROUP
    centred = jnp.pad(centred_on_bulk(points), ((0, padded - count), (0, 0)))
    points = jnp.pad(points, ((0, padded - count), (0, 0)))
    barred = jnp.where(jnp.pad(usable, (0, padded - count)), 0, jnp.inf).astype(points.dtype)
    norms = jnp.sum(centred**2, axis=1)
    # With its norm as one more feature, a single product gives 2 x.y - |y|^2.
    far = 16.0 * width
    keys = jnp.concatenate([2 * centred, -jnp.minimum(norms + barred, far)[:, None]], axis=1).T
    rounding = 4 * (width + 4) ** 0.5 * jnp.finfo(points.dtype).eps

    def exactly(row: jax.Array, columns: jax.Array) -> jax.Array:
        squares = jnp.sum((points[columns] - points[row]) ** 2, axis=-1) + barred[columns]
        return -jax.lax.top_k(-jnp.where(columns == row, jnp.inf, squares), k)[0]

    def block(rows: jax.Array) -> jax.Array:
        queries = jnp.pad(centred[rows], ((0, 0), (0, 1)), constant_values=1)
        scores, columns = _largest(queries @ keys, k + _SPARE + 1)
        squares = jax.vmap(exactly)(rows, columns)
        # The least squared distance that a point left off the shortlist could have.
        # A slice of `scores` here would make XLA sort whole rows in place of `top_k`.
        unlisted = norms[rows] * (1 - rounding) - scores.min(1)
        doubtful = jnp.any((unlisted < squares[:, -1] * 0.9999) & (barred[rows] == 0))
        return replace_if(
            doubtful,
            squares,
            lambda: jax.lax.map(lambda row: exactly(row, jnp.arange(padded)), rows),
        )

    blocks, size = split_evenly(count, max(128, _BLOCK_DISTANCES // padded))
    rows = jnp.arange(blocks * size).clip(max=count - 1).reshape(blocks, size)
    return jnp.sqrt(jax.lax.map(block, rows).reshape(-1, k)[:count])
