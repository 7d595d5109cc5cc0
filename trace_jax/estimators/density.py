"""The whole spectrum of a symmetric operator by stochastic Lanczos quadrature.

A random sign vector z and m Lanczos steps give an m-point Gauss rule for z' f(A) z / P, which is
exact for polynomials below degree 2m. The rules of the last quarter of the steps are averaged. They
survive the loss of orthogonality, so no basis is kept and memory is three vectors.

The many eigenvalues near zero share a few heavy nodes, and no number of probes shows how they lie
about those. A Gauss-Radau rule, which has a node at zero, gives another answer that fits the same
products. The gap between the two is part of a summary's error.

Shapes: Z probes, M nodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax import trees
from trace_jax.estimators import Estimate, full_precision, unit_of, vectors
from trace_jax.estimators.vectors import Operator
from trace_jax.trees import Tree


class Quadrature(NamedTuple):
    nodes: jax.Array  # [Z, M]
    weights: jax.Array  # [Z, M], each row sums to 1
    dimension: int
    radau: tuple[jax.Array, jax.Array]  # nodes and weights


def _start(key: jax.Array, like: Tree) -> Tree:
    if isinstance(like, jax.Array):
        return jax.random.rademacher(key, like.shape, like.dtype) / like.size**0.5
    return vectors.scaled(trees.count(like) ** -0.5, vectors.random_signs(key, like))


def _pinned(diagonal: jax.Array, links: jax.Array) -> jax.Array:
    """The diagonal, with the last entry that gives the tridiagonal matrix an eigenvalue of 0."""
    unit = unit_of(jnp.concatenate([diagonal, links]))

    def eliminate(removed: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        entry, link = row
        return jnp.where(link > 0, link**2 / (entry - removed), 0), None

    last, _ = jax.lax.scan(eliminate, 0 * unit, (diagonal[:-1] / unit, links / unit))
    # It is huge where the other rows have that eigenvalue already, and would swamp their digits.
    return diagonal.at[-1].set(unit * last.clip(-100, 100))


@full_precision
def quadrature(
    matvec: Operator, like: Tree, *, key: jax.Array, probes: int, steps: int
) -> Quadrature:
    dtype = vectors.dtype_of(like)

    def step(carry: Any, _: None) -> Any:
        vector, previous, coupling = carry
        w = matvec(vector)
        scale, diagonal = vectors.length(w), vectors.dot(vector, w)
        w = vectors.plus(vectors.plus(w, -diagonal, vector), -coupling, previous)
        length = vectors.length(w)
        # Once the sequence closes the rule is exact, and the remaining nodes get no weight.
        closed = length <= 32 * jnp.finfo(dtype).eps * scale
        length = jnp.where(closed, 0, length)
        following = jax.tree.map(lambda x: jnp.where(closed, 0, x / length), w)
        return (following, vector, length), (diagonal, length)

    def rule(key: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        start = _start(key, like)
        _, (diagonal, beside) = jax.lax.scan(
            step, (start, start, jnp.zeros((), dtype)), length=steps
        )

        def gauss(diagonal: jax.Array, order: Any) -> tuple[jax.Array, jax.Array]:
            links = jnp.where(jnp.arange(1, steps) < order, beside[:-1], 0)
            matrix = jnp.diag(diagonal) + jnp.diag(links, 1) + jnp.diag(links, -1)
            nodes, columns = jnp.linalg.eigh(matrix / unit_of(matrix))
            return nodes * unit_of(matrix), columns[0] ** 2

        # The many eigenvalues near zero share one heavy node, whose position swings from one order
        # of the rule to the next. Averaging over the last orders steadies it.
        nodes, weights = jax.lax.map(
            lambda order: gauss(diagonal, order), steps - jnp.arange(1 + steps // 4)
        )
        radau = gauss(_pinned(diagonal, beside[:-1]), steps)
        return nodes.reshape(-1), weights.reshape(-1) / len(weights), radau

    nodes, weights, radau = jax.lax.map(rule, jax.random.split(key, probes))
    return Quadrature(nodes, weights, trees.count(like), radau)


def histogram(rule: Quadrature, edges: jax.Array) -> jax.Array:
    """[Z, len(edges) + 1]: the share of eigenvalues below, between and above `edges`."""
    bins = jax.nn.one_hot(jnp.searchsorted(edges, rule.nodes), len(edges) + 1)
    return jnp.einsum("zm,zmb->zb", rule.weights, bins)


def spectrum_summary(rule: Quadrature) -> tuple[Estimate, Estimate]:
    """The effective rank of all eigenvalues, and the negative ones' share of the magnitude."""

    def moments_of(nodes: jax.Array, weights: jax.Array) -> jax.Array:
        size = jnp.abs(nodes) / unit_of(rule.nodes)
        terms = jnp.stack([size, jax.scipy.special.xlogy(size, size), size * (nodes < 0)])
        return jnp.sum(terms * weights, axis=-1)  # [3, Z]

    moments, pinned = moments_of(rule.nodes, rule.weights), moments_of(*rule.radau)
    left_out = (moments.sum(1, keepdims=True) - moments) / (moments.shape[1] - 1)

    def rank(means: jax.Array) -> jax.Array:
        magnitude, magnitude_log_magnitude, _ = means
        return rule.dimension * magnitude * jnp.exp(-magnitude_log_magnitude / magnitude)

    def negative_share(means: jax.Array) -> jax.Array:
        magnitude, _, negative_magnitude = means
        return negative_magnitude / magnitude

    def estimate(formula: Callable[[jax.Array], jax.Array]) -> Estimate:
        """The jackknife's error over the probes, with one of which two reach the other rule."""
        value, others = formula(moments.mean(1)), formula(left_out)
        unresolved = (value - formula(pinned.mean(1))) / 2
        return Estimate(value, jnp.sqrt((len(others) - 1) * others.var() + unresolved**2))

    return estimate(rank), estimate(negative_share)
