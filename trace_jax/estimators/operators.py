"""A model's curvature on a stack of batches, as a matrix-vector product."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax import trees
from trace_jax.batches.packing import Batch
from trace_jax.estimators import Matvec
from trace_jax.estimators.hessian import linearised
from trace_jax.models.groups import owners_of
from trace_jax.models.model import Model, Variables, weighted_sum
from trace_jax.parameters import free_part, of_free_part
from trace_jax.trees import Tree

OPERATORS = ("hessian", "gauss_newton")


class Curvature(NamedTuple):
    gradient: jax.Array  # [P], of the mean loss
    matvec: Matvec


def _gauss_newton(model: Model, variables: Variables, batch: Batch) -> tuple[jax.Array, Matvec]:
    """v -> J' H J v, with J the outputs' Jacobian and H the loss's Hessian in the outputs."""
    params = free_part(variables["params"])
    _, unravel = ravel_pytree(params)

    def outputs_at(params: Tree) -> tuple[Tree, Tree]:
        whole = model.apply({**variables, "params": params}, batch.inputs, None)[0]
        return free_part(whole), whole

    outputs, push, whole = jax.linearize(
        of_free_part(outputs_at, variables["params"]), params, has_aux=True
    )
    loss = of_free_part(lambda y: weighted_sum(model.criterion, y, batch), whole)
    slope, bend = jax.linearize(jax.grad(loss), outputs)

    def pull(cotangent: Tree) -> jax.Array:
        return ravel_pytree(jax.linear_transpose(push, params)(cotangent))[0]

    return pull(slope), lambda v: pull(bend(push(unravel(v))))


def curvature(model: Model, variables: Variables, batches: Batch, operator: str) -> Curvature:
    """Of the weighted mean loss over `batches` [M, ...], with dropout off.

    One batch is linearised once, which nearly halves the cost of a product. Several are gone
    through afresh for each product, so that memory is that of one.
    """
    weight = batches.weights.sum()

    def of_batch(batch: Batch) -> tuple[jax.Array, Matvec]:
        if operator == "gauss_newton":
            return _gauss_newton(model, variables, batch)
        return linearised(
            lambda params: model.loss({**variables, "params": params}, batch)[0],
            variables["params"],
        )

    if len(batches.weights) == 1:
        gradient, matvec = of_batch(trees.take(batches, 0))
        return Curvature(gradient / weight, lambda v: matvec(v) / weight)

    def mean(term: Callable[[Batch], jax.Array]) -> jax.Array:
        zeros = jnp.zeros_like(ravel_pytree(free_part(variables["params"]))[0])
        return jax.lax.scan(lambda total, b: (total + term(b), None), zeros, batches)[0] / weight

    return Curvature(mean(lambda b: of_batch(b)[0]), lambda v: mean(lambda b: of_batch(b)[1](v)))


class Groups(NamedTuple):
    """A partition of the flat parameter vector into G named groups of whole leaves."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]  # of each leaf
    members: np.ndarray  # [G, leaves], whether a group holds a leaf

    def sums(self, flat: jax.Array) -> jax.Array:
        """[P] to [G]."""
        parts = jnp.split(flat, np.cumsum(self.sizes)[:-1])
        return self.members.astype(flat.dtype) @ jnp.stack([part.sum() for part in parts])

    def mask(self, members: jax.Array) -> jax.Array:
        """A row of `members` to [P]."""
        return jnp.concatenate([jnp.full(size, members[i]) for i, size in enumerate(self.sizes)])


def group_parameters(model: Model, params: Tree, kind: str) -> Groups:
    sizes = {name: leaf.size for name, leaf in trees.named_leaves(free_part(params)).items()}
    owners = owners_of(model.groups, kind, params)
    names = tuple(dict.fromkeys(owner for leaf, owner in owners.items() if sizes[leaf]))
    members = np.array([[owner == name for owner in owners.values()] for name in names])
    return Groups(names, tuple(sizes.values()), members)
