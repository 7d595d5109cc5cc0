"""A model's curvature on a stack of batches, as a matrix-vector product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax import trees
from trace_jax.batches.packing import Batch
from trace_jax.estimators import vectors
from trace_jax.estimators.vectors import Operator
from trace_jax.models.groups import owners_of, piece_shapes, pieces_of
from trace_jax.models.model import Model, Variables, weighted_sum
from trace_jax.parameters import free_part, of_free_part
from trace_jax.trees import Tree

OPERATORS = ("hessian", "gauss_newton")


class Curvature(NamedTuple):
    gradient: Tree  # of the mean loss: flat [P], or like the parameters' free part
    matvec: Operator  # on vectors of that kind


def _hessian(model: Model, variables: Variables, batch: Batch, *, kept: bool) -> Curvature:
    """With the forward and backward passes `kept` for all products, or else made for each."""
    params = variables["params"]
    loss = of_free_part(
        lambda params: model.loss({**variables, "params": params}, batch)[0], params
    )
    gradient, free = jax.grad(loss), free_part(params)
    if kept:
        return Curvature(*jax.linearize(gradient, free))
    return Curvature(gradient(free), lambda v: jax.jvp(gradient, (free,), (v,))[1])


def _gauss_newton(model: Model, variables: Variables, batch: Batch) -> Curvature:
    """v -> J' H J v, with J the outputs' Jacobian and H the loss's Hessian in the outputs."""
    params = free_part(variables["params"])

    def outputs_at(params: Tree) -> tuple[Tree, Tree]:
        whole = model.apply({**variables, "params": params}, batch.inputs, None)[0]
        return free_part(whole), whole

    outputs, push, whole = jax.linearize(
        of_free_part(outputs_at, variables["params"]), params, has_aux=True
    )
    loss = of_free_part(lambda y: weighted_sum(model.criterion, y, batch), whole)
    slope, bend = jax.linearize(jax.grad(loss), outputs)

    def pull(cotangent: Tree) -> Tree:
        return jax.linear_transpose(push, params)(cotangent)[0]

    return Curvature(pull(slope), lambda v: pull(bend(push(v))))


def curvature(
    model: Model, variables: Variables, batches: Batch, operator: str, *, flat: bool = True
) -> Curvature:
    """Of the weighted mean loss over `batches` [M, ...], with dropout off.

    On `flat` vectors, one batch is linearised once, which nearly halves the cost of a product.
    Several are gone through afresh for each product, so that memory is that of one. On pytrees,
    which are for models that fill the memory, even one is.
    """
    free, weight = free_part(variables["params"]), batches.weights.sum()

    def of_batch(batch: Batch) -> Curvature:
        if operator == "gauss_newton":
            return _gauss_newton(model, variables, batch)
        return _hessian(model, variables, batch, kept=flat)

    def summed(term: Callable[[Curvature], Tree]) -> Tree:
        def add(total: Tree, batch: Batch) -> tuple[Tree, None]:
            return jax.tree.map(jnp.add, total, term(of_batch(batch))), None

        zeros = vectors.placed_like(jax.tree.map(jnp.zeros_like, free), free)
        return jax.lax.scan(add, zeros, batches)[0]

    if len(batches.weights) == 1:
        total = of_batch(trees.take(batches, 0))
    else:
        total = Curvature(summed(lambda c: c.gradient), lambda v: summed(lambda c: c.matvec(v)))

    def mean(sums: Tree) -> Tree:
        return jax.tree.map(lambda x: x / weight, ravel_pytree(sums)[0] if flat else sums)

    return Curvature(
        mean(total.gradient), lambda v: mean(total.matvec(as_tree(v, free) if flat else v))
    )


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
