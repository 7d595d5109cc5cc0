"""Intrinsic dimension: TwoNN, its form across scales (GRIDE), and the participation ratio.

The first two rest on the distances of N points [N, D] to their nearest neighbours, which are found
exactly, in memory linear in N.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.devices import split_evenly
from trace_jax.estimators.numerics import (
    as_points,
    centred_on_bulk,
    full_precision,
    replace_if,
    unit_of,
)
from trace_jax.estimators.sampling import Sampled, from_influences
from trace_jax.models.layers import mix

# Each tie adds a point and nothing to the sum of ratios, so this share bounds their bias.
_MOST_TIES = 0.1
UNDEFINED = "too few distinct points, or their distances tie, as on a grid or after heavy rounding"
_BLOCK_DISTANCES = 2**20  # that are held at a time
_GROUP = 16  # candidates, of which only the best is compared at first
_SPARE = 2  # candidates on a shortlist, beyond the neighbours that are wanted


class Dimension(NamedTuple):
    """`value` is NaN with too few distinct points, or where their distances often tie."""

    value: jax.Array
    stderr: jax.Array
    duplicates: jax.Array  # rows left out because they repeat another, up to rounding


def two_nn(points: Any) -> Dimension:
    """Estimate the intrinsic dimension of points by TwoNN (Facco et al. 2017).

    With r1 and r2 the distances from a point to its two nearest neighbours, the maximum-likelihood
    estimate over the N distinct points is

        d = N / sum(log(r2 / r1)).

    It describes the scale of the nearest neighbours, so noise at that scale counts as dimensions.

    Args:
        points: [N, D], or [N] for points on a line. Neighbours are found exactly, so the time grows
            with N^2, and the memory with N.

    Returns:
        A named tuple of `value`; its `stderr`, from the spread of the ratios over independent
        points; and `duplicates`, the number of rows left out because they repeat another, up to
        rounding. `value` is NaN with fewer than 3 distinct points, if a coordinate is not finite,
        or if r1 = r2 up to rounding for a tenth of the points, as on a grid.

    Raises:
        TraceError: If `points` has no rows, or is not a vector or a matrix.

    Examples:
        A plane within ten dimensions:

        >>> import numpy as np
        >>> from trace_jax import two_nn
        >>> rng = np.random.default_rng(0)
        >>> found = two_nn(rng.random((500, 2)) @ rng.standard_normal((2, 10)))
        >>> round(float(found.value)), int(found.duplicates)
        (2, 0)
    """
    return _two_nn(as_points(points))


@jax.jit
def _two_nn(points: jax.Array) -> Dimension:
    value, influences, duplicates = two_nn_influences(points)
    return Dimension(value, from_influences(value, influences).stderr, duplicates)


@full_precision
def two_nn_influences(points: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The dimension, each point's influence on it [N], and the number of repeated rows."""
    ratios = _log_ratios(points, (1,))
    logs, counts = ratios.logs[:, 0], ratios.counts[:, 0]
    value = jnp.where(ratios.defined[0], counts.sum() / logs.sum(), jnp.nan)
    influences = counts * (1 - value * logs) / logs.sum()
    return value, _by_pair(influences, ratios.nearest), ratios.duplicates


@functools.partial(jax.jit, static_argnames="ranks")
@full_precision
def gride(points: jax.Array, ranks: tuple[int, ...]) -> Dimension:
    """Maximum likelihood from the ratio of the 2n-th to the n-th distance, for each n of `ranks`.

    A ratio u has the density d (u^d - 1)^(n-1) / (u^((2n-1)d + 1) B(n, n)) (Denti et al. 2022).
    The error comes from the spread of the points' scores. Neighbourhoods of n points overlap, which
    widens it by a factor from 1, in an even cloud, to sqrt(n), in clusters. It takes the middle.
    """
    logs, counts, nearest, duplicates, defined = _log_ratios(points, ranks)
    n = jnp.array(ranks, logs.dtype)
    counts &= (logs > 0) | (n == 1)
    safe = jnp.where(logs > 0, logs, 1)

    def scores(d: jax.Array) -> jax.Array:
        return counts * (1 / d + (n - 1) * safe / -jnp.expm1(-d * safe) - (2 * n - 1) * logs)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        rising = scores(middle).sum(0) > 0
        return jnp.where(rising, middle, low), jnp.where(rising, high, middle)

    value, _ = jax.lax.fori_loop(0, 40, halve, (jnp.full_like(n, 1e-3), jnp.full_like(n, 1e5)))
    terms, slopes = jax.jvp(scores, (value,), (jnp.ones_like(value),))
    influences = jax.vmap(_by_pair, (1, None), 1)(terms / -slopes.sum(0), nearest)
    value = jnp.where(defined, value, jnp.nan)
    error = from_influences(value, influences).stderr * n**0.25
    return Dimension(value, jnp.where(jnp.isnan(value), jnp.nan, error), duplicates)


@full_precision
def participation_ratio(points: jax.Array) -> Sampled:
    """tr(C)^2 / tr(C^2) of the covariance C, with the delta method's standard error."""
    x = centred_on_bulk(points)
    x = (x - x.mean(0)) / unit_of(x)
    covariance = x.T @ x / len(x)
    first, second = jnp.trace(covariance), jnp.sum(covariance**2)
    value = first**2 / second
    influence = 2 * value * (jnp.sum(x**2, 1) / first - jnp.sum((x @ covariance) * x, 1) / second)
    return from_influences(value, influence / len(x))


class _Ratios(NamedTuple):
    """Of N points, for R ranks n."""

    logs: jax.Array  # [N, R], log(r_2n / r_n)
    counts: jax.Array  # [N, R], which of those count
    nearest: jax.Array  # [N], r_1
    duplicates: jax.Array
    defined: jax.Array  # [R]


def _log_ratios(points: jax.Array, ranks: tuple[int, ...]) -> _Ratios:
    points = points / (2 * unit_of(points - points[0]))
    # A constant feature is the same for every point, so its rounding moves no distance.
    varying = jnp.where(jnp.any(points != points[0], axis=0), points, 0)
    rounding = jnp.finfo(points.dtype).eps * jnp.linalg.norm(varying, axis=1)
    distinct, distances, _ = _among_distinct(points, rounding, 2 * max(ranks))
    near, far = distances[:, np.array(ranks) - 1], distances[:, 2 * np.array(ranks) - 1]
    logs = jnp.log(far / near)
    counts = distinct[:, None] & jnp.isfinite(logs) & jnp.all(jnp.isfinite(points))
    doubt = 2 * rounding[:, None] + 8 * jnp.finfo(points.dtype).eps * far
    clear = counts & (far - near > jnp.minimum(doubt, far / 100))
    defined = clear.sum(0) > (1 - _MOST_TIES) * distinct.sum()
    return _Ratios(jnp.where(counts, logs, 0), counts, distances[:, 0], jnp.sum(~distinct), defined)


def _by_pair(influences: jax.Array, nearest: jax.Array) -> jax.Array:
    """Two points that are each other's nearest share that distance, and count as one draw.

    They are known by it, and the first of them gets the influences [N] of both.
    """
    order = jnp.argsort(nearest)
    place = jnp.arange(len(order))
    is_new = jnp.diff(nearest[order], prepend=-1) != 0
    is_second = (place - jax.lax.cummax(place * is_new)) % 2
    return jax.ops.segment_sum(influences[order], order[place - is_second], len(order))


class _Search(NamedTuple):
    distinct: jax.Array  # [N]
    distances: jax.Array  # [N, k]
    again: jax.Array


def _among_distinct(points: jax.Array, rounding: jax.Array, k: int) -> _Search:
    """Two sums of the same terms differ by rounding, and would pass for very near neighbours.

    Such twins are within a few dozen `rounding` [N] errors, and also far nearer than is usual.
    """
    spread = jnp.sqrt(jnp.mean(jnp.sum(centred_on_bulk(points) ** 2, axis=1)))

    def search(last: _Search) -> _Search:
        distances = neighbour_distances(points, last.distinct, k)
        usual = jnp.mean(distances[:, 1], where=last.distinct & jnp.isfinite(distances[:, 1]))
        far_nearer = jnp.maximum(1e-4 * usual, 4 * jnp.finfo(points.dtype).eps * spread)
        within = jnp.minimum(64 * rounding, far_nearer)
        suspects = last.distinct & (distances[:, 0] <= within)
        distinct = _without_twins(points, last.distinct, suspects, within)
        return _Search(distinct, distances, jnp.any(distinct != last.distinct))

    start = _first_occurrences(points), jnp.zeros((len(points), k), points.dtype), jnp.array(True)
    return jax.lax.while_loop(lambda last: last.again, search, _Search(*start))


def _first_occurrences(points: jax.Array) -> jax.Array:
    """[N]: False for a row that repeats another exactly."""
    unsigned_zero = jnp.where(points == 0, 0, points)
    bits = jax.lax.bitcast_convert_type(unsigned_zero, jnp.uint32).reshape(len(points), -1)
    salt = mix(jnp.arange(1, bits.shape[1] + 1, dtype=jnp.uint32))
    hashes = [mix(part).sum(1, dtype=jnp.uint32) for part in (bits + salt, ~bits ^ salt)]
    order = jnp.lexsort(hashes)
    repeats = jnp.all(bits[order[1:]] == bits[order[:-1]], axis=1)
    return jnp.ones(len(points), bool).at[order[1:]].set(~repeats)


def _without_twins(
    points: jax.Array, usable: jax.Array, suspects: jax.Array, within: jax.Array
) -> jax.Array:
    """[N]: `usable`, less each of the `suspects` that lies `within` [N] of one that is kept."""
    index, order = jnp.arange(len(points)), jnp.argsort(~suspects)

    def keep(rank: jax.Array, usable: jax.Array) -> jax.Array:
        row = order[rank]
        near = jnp.sum((points - points[row]) ** 2, axis=1) <= within**2
        return usable & ~(usable[row] & near & suspects & (index > row))

    return jax.lax.fori_loop(0, suspects.sum(), keep, usable)


def neighbour_distances(points: jax.Array, usable: jax.Array, k: int) -> jax.Array:
    """[N, k]: each point's distances to its `k` nearest `usable` others, rising.

    Matrix products shortlist the neighbours, and differences then give their distances. Where
    rounding could have changed the shortlist, the block is done again with differences alone. The
    points should spread over less than 1 in each feature, so that squares cannot overflow.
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
