"""A model's curvature on batches, as a matrix-vector product, and how it depends on the examples.

The examples are dealt into disjoint folds, and the Hessian is a weighted mean of theirs. To first
order, a fold moves an eigenvalue by v' (H_fold - H) v times its share of the weight. So errors need
no new eigenvectors: they cost a product for each eigenvector. The folds' products with random
vectors give both the trace and its errors.

Shapes: F folds, K eigenpairs, P parameters, G groups of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax import trees
from trace_jax.batches.layout import Batch
from trace_jax.estimators.hessian import Curvature, hessian_of, mean_of_draws
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.numerics import norm, placed_like, unit_of
from trace_jax.estimators.sampling import Estimate, mean_and_influences, over_folds
from trace_jax.models.model import Model, Variables, weighted_sum
from trace_jax.models.parts import owners_of, piece_shapes, pieces_of
from trace_jax.trees import Tree, free_part, of_free_part

OPERATORS = ("hessian", "gauss_newton")
# Eigenvectors turn without limit as two eigenvalues meet. They count as at least this far apart,
# relative to the larger.
_NEAREST = 0.1


def curvature(
    model: Model, variables: Variables, batches: Batch, operator: str, *, flat: bool = True
) -> Curvature:
    """Of the weighted mean loss over `batches` [M, ...], with dropout off.

    On `flat` vectors, one batch's forward and backward passes are kept. Several batches are gone
    through afresh for each product, so that memory is that of one. On pytrees, which are for models
    that fill the memory, even one is.
    """
    free, weight = free_part(variables["params"]), batches.weights.sum()

    def of_batch(batch: Batch) -> Curvature:
        def loss(params: Tree) -> jax.Array:
            return model.loss({**variables, "params": params}, batch)[0]

        if operator == "gauss_newton":
            return _gauss_newton(model, variables, batch)
        return hessian_of(loss, variables["params"], kept=flat)

    def summed(term: Callable[[Curvature], Tree]) -> Tree:
        def add(total: Tree, batch: Batch) -> tuple[Tree, None]:
            return jax.tree.map(jnp.add, total, term(of_batch(batch))), None

        zeros = placed_like(jax.tree.map(jnp.zeros_like, free), free)
        return jax.lax.scan(add, zeros, batches)[0]

    if len(batches.weights) == 1:
        total = of_batch(trees.take(batches, 0))
    else:
        total = Curvature(summed(lambda c: c.gradient), lambda v: summed(lambda c: c.matvec(v)))

    def mean(sums: Tree) -> Tree:
        return jax.tree.map(lambda x: x / weight, sums)

    found = Curvature(mean(total.gradient), lambda v: mean(total.matvec(v)))
    return found.flattened() if flat else found


def _gauss_newton(model: Model, variables: Variables, batch: Batch) -> Curvature:
    """v -> J' H J v, with J the outputs' Jacobian and H the loss's Hessian in the outputs."""
    params = free_part(variables["params"])

    def outputs_at(params: Tree) -> tuple[Tree, Tree]:
        whole = model.apply({**variables, "params": params}, batch.inputs, None)[0]
        return free_part(whole), whole

    _, push, whole = jax.linearize(
        of_free_part(outputs_at, variables["params"]), params, has_aux=True
    )
    slope, bend = hessian_of(lambda y: weighted_sum(model.criterion, y, batch), whole)

    def pull(cotangent: Tree) -> Tree:
        return jax.linear_transpose(push, params)(cotangent)[0]

    return Curvature(pull(slope), lambda v: pull(bend(push(v))))


def as_tree(flat: jax.Array, like: Tree) -> Tree:
    return ravel_pytree(like)[1](flat)


class Groups(NamedTuple):
    """A partition of the parameters into G named groups of pieces."""

    names: tuple[str, ...]
    divisions: tuple[tuple[int, ...], ...]  # the leading axes along which each leaf is in pieces
    members: np.ndarray  # [G, pieces], whether a group holds a piece

    def sums(self, vector: Tree) -> jax.Array:
        """A tree like the parameters' free part to [G]."""
        leaves = jax.tree.leaves(vector)
        pieces = [
            x.sum(range(len(axes), x.ndim)) for x, axes in zip(leaves, self.divisions, strict=True)
        ]
        return self.members.astype(leaves[0].dtype) @ jnp.concatenate(
            [x.reshape(-1) for x in pieces]
        )

    def mask(self, members: jax.Array, like: Tree) -> Tree:
        """A row of `members`, as a tree of booleans that broadcast against `like`."""
        leaves, structure = jax.tree.flatten(like)
        parts = jnp.split(members, np.cumsum([math.prod(axes) for axes in self.divisions])[:-1])
        masks = [
            part.reshape(axes + (1,) * (leaf.ndim - len(axes)))
            for part, axes, leaf in zip(parts, self.divisions, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, masks)


def group_parameters(model: Model, params: Tree, kind: str) -> Groups:
    free, divisions = trees.named_leaves(free_part(params)), piece_shapes(model.groups, params)
    owners = owners_of(model.groups, kind, params)
    filled = (p for leaf in free if free[leaf].size for p in pieces_of(leaf, divisions[leaf]))
    names = tuple(dict.fromkeys(owners[piece] for piece in filled))
    members = np.array([[owner == name for owner in owners.values()] for name in names])
    return Groups(names, tuple(divisions.values()), members)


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


class Influences(NamedTuple):
    """Each fold's pull on each quantity, and the sums of the diagonal, which come with them."""

    values: jax.Array  # [F, K]
    sums: jax.Array  # [F, G]
    gradient_norm: jax.Array  # [F]
    along: jax.Array  # [F, K], the gradient's part along each eigenvector
    diagonal: Estimate  # [G], with the error of the random vectors alone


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
    """`top` and `gradient` are of all the folds. `reduce` is any linear map of the diagonal.

    The diagonal is E[z * H z] over `samples` vectors z of random signs (Hutchinson). The
    eigenvectors' share of it is summed exactly and taken out of each z. That removes most of the
    variance and adds no bias, even if they have not converged.
    """
    vectors, k = top.vectors, len(top.values)
    along = vectors @ gradient
    # A product of two things that scale with the loss could vanish, so one is made a pure number.
    length = norm(gradient)
    heading = gradient / jnp.where(length > 0, length, 1)
    beside = heading - (vectors @ heading) @ vectors

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        signs = jax.random.rademacher(key, heading.shape, heading.dtype)
        return jnp.packbits(signs > 0), vectors @ signs

    # Drawing signs costs as much as a third of a fold's product, so all folds share one draw.
    packed, overlaps = jax.lax.map(draw, jax.random.split(key, samples))

    def known(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return vectors[index], vectors[index]

    def random(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        signs = 2 * jnp.unpackbits(packed[index - k], count=heading.size).astype(heading.dtype) - 1
        return signs, signs - overlaps[index - k] @ vectors

    def parts_of(moved: jax.Array) -> jax.Array:
        return jnp.append(vectors @ moved, beside @ moved)

    def of_fold(fold: Batch) -> tuple[jax.Array, ...]:
        own_gradient, matvec = curvature_of(fold)

        def product(index: jax.Array) -> tuple[jax.Array, ...]:
            left, right = jax.lax.cond(index < k, known, random, index)
            moved = matvec(right)
            parts = jax.lax.cond(
                index < k, parts_of, lambda _: jnp.zeros(k + 1, moved.dtype), moved
            )
            return parts, reduce(left * moved)

        parts, sums = jax.lax.map(product, jnp.arange(k + samples))
        slopes = vectors @ own_gradient, heading @ own_gradient
        return parts[:k, :k], parts[:k, k], sums, *slopes

    by_fold = [mean_and_influences(part, folds) for part in jax.lax.map(of_fold, folds)]
    (_, within), (_, outside), (terms, sums), (_, pulls), (_, stretch) = by_fold
    exact, rest = terms[:k].sum(0), mean_of_draws(terms[k:])
    # An eigenvector turns toward the others, and toward the rest, whose eigenvalues are taken as 0.
    unit = unit_of(top.values)
    values = top.values / unit
    gaps = values[:, None] - values
    least = _NEAREST * jnp.maximum(jnp.abs(values)[:, None], jnp.abs(values))
    turns = jnp.nan_to_num(within / unit * gaps / (gaps**2 + least**2)) @ along
    turns += jnp.where(top.values != 0, outside / top.values, 0) * length
    return Influences(
        values=jnp.diagonal(within, axis1=1, axis2=2),
        sums=sums[:, :k].sum(1) + sums[:, k:].mean(1),
        gradient_norm=stretch,
        along=pulls + turns,
        diagonal=Estimate(exact + rest.value, rest.stderr),
    )
