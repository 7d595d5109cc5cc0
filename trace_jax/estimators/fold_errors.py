"""How curvature depends on the examples, from disjoint folds of them.

The Hessian is a weighted mean of the folds' Hessians. To first order, a fold moves an eigenvalue by
v' (H_fold - H) v times its share of the weight, so no new eigenvectors are needed: the cost is one
product for each eigenvector, and one for each random vector of the trace.

Shapes: F folds, K eigenpairs, P parameters, G sums of the diagonal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax.batches.packing import Batch
from trace_jax.estimators import norm, unit_of
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.operators import Curvature

# Eigenvectors turn without limit as two eigenvalues meet. They count as at least this far apart,
# relative to the larger.
_NEAREST = 0.1


class Influences(NamedTuple):
    """Each fold's pull on each quantity."""

    values: jax.Array  # [F, K]
    sums: jax.Array  # [F, G]
    gradient_norm: jax.Array  # [F]
    along: jax.Array  # [F, K], the gradient's part along each eigenvector


def mean_and_influences(found: jax.Array, folds: Batch) -> tuple[jax.Array, jax.Array]:
    """From each fold's own value [F, ...] of something that is a mean over examples."""
    weights = folds.weights.reshape(len(folds.weights), -1).sum(1)
    shares = (weights / weights.sum()).reshape(-1, *[1] * (found.ndim - 1))
    weighted = jnp.where(shares > 0, shares * found, 0)
    return weighted.sum(0), weighted - shares * weighted.sum(0)


def over_folds(measure: Callable[[Batch], Any], folds: Batch) -> Any:
    """The influences [F, ...] on what `measure` gives for a stack of batches, if that is a mean."""
    return jax.tree.map(lambda x: mean_and_influences(x, folds)[1], jax.lax.map(measure, folds))


def by_rank(values: jax.Array, influences: jax.Array) -> jax.Array:
    """From the influences [F, K] on each of the eigenvalues `values` [K], those on each rank.

    Late in training, one example can own an eigenvalue. Without it the next takes that rank, so a
    rank moves far less than its holder does. A rank therefore feels each eigenvalue in proportion
    to the normal density of that eigenvalue at its own.
    """
    errors = jnp.maximum(norm(influences, axis=0), 1e-6 * jnp.abs(values).max())
    shares = jax.nn.softmax(-(((values[:, None] - values) / errors) ** 2) / 2 - jnp.log(errors))
    return influences @ jnp.where(jnp.isfinite(shares), shares, jnp.eye(len(values))).T


def along_vectors(
    curvature_of: Callable[[Batch], Curvature], folds: Batch, vectors: jax.Array
) -> jax.Array:
    """[F, K]: the influences on v' H v for each of `vectors` [K, P]."""

    def of_fold(fold: Batch) -> jax.Array:
        matvec = curvature_of(fold).matvec
        return jax.lax.map(lambda vector: vector @ matvec(vector), vectors)

    return over_folds(of_fold, folds)


def curvature_influences(
    curvature_of: Callable[[Batch], Curvature],
    folds: Batch,
    gradient: jax.Array,
    top: Eigenpairs,
    *,
    key: jax.Array,
    samples: int,
    reduce: Callable[[jax.Array], jax.Array] = lambda diagonal: diagonal.sum()[None],
) -> Influences:
    """`top` and `gradient` are of all the folds. `samples` random vectors estimate the diagonal."""
    vectors, k = top.vectors, len(top.values)
    along = vectors @ gradient
    # A product of two things that scale with the loss could vanish, so one is made a pure number.
    length = norm(gradient)
    heading = gradient / jnp.where(length > 0, length, 1)
    beside = heading - (vectors @ heading) @ vectors

    def draw(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), heading.shape, heading.dtype)
        return jnp.packbits(signs > 0), vectors @ signs

    # Drawing signs costs as much as a third of a fold's product, so all folds share one draw.
    packed, overlaps = jax.lax.map(draw, k + jnp.arange(samples))

    def known(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return vectors[index], vectors[index]

    def random(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The eigenvectors' share of the diagonal is exact, so the signs need only the rest."""
        signs = 2 * jnp.unpackbits(packed[index - k], count=heading.size).astype(heading.dtype) - 1
        return signs, (signs - overlaps[index - k] @ vectors) / samples

    def of_fold(fold: Batch) -> tuple[jax.Array, ...]:
        own_gradient, matvec = curvature_of(fold)

        def product(index: jax.Array) -> tuple[jax.Array, ...]:
            left, right = jax.lax.cond(index < k, known, random, index)
            moved = matvec(right)
            within = jax.lax.cond(index < k, lambda: vectors @ moved, lambda: jnp.zeros_like(along))
            return within, beside @ moved, reduce(left * moved)

        within, outside, sums = jax.lax.map(product, jnp.arange(k + samples))
        slopes = vectors @ own_gradient, heading @ own_gradient
        return within[:k], outside[:k], sums.sum(0), *slopes

    within, outside, sums, pulls, stretch = over_folds(of_fold, folds)
    # An eigenvector turns toward the others, and toward the rest, whose eigenvalues are taken as 0.
    unit = unit_of(top.values)
    values = top.values / unit
    gaps = values[:, None] - values
    least = _NEAREST * jnp.maximum(jnp.abs(values)[:, None], jnp.abs(values))
    turns = jnp.nan_to_num(within / unit * gaps / (gaps**2 + least**2)) @ along
    turns += jnp.where(top.values != 0, outside / top.values, 0) * length
    return Influences(jnp.diagonal(within, axis1=1, axis2=2), sums, stretch, pulls + turns)
