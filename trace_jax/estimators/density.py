"""The whole spectrum of a symmetric operator by stochastic Lanczos quadrature.

A random sign vector z and m Lanczos steps give an m-point Gauss rule for z' f(A) z / P, which is
exact for polynomials below degree 2m. The rules of the last quarter of the steps are averaged. They
survive the loss of orthogonality, so no basis is kept and memory is three vectors.

Shapes: Z probes, M nodes.
"""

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


def _start(key: jax.Array, like: Tree) -> Tree:
    if isinstance(like, jax.Array):
        return jax.random.rademacher(key, like.shape, like.dtype) / like.size**0.5
    return vectors.scaled(trees.count(like) ** -0.5, vectors.random_signs(key, like))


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

    def rule(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = _start(key, like)
        _, (diagonal, beside) = jax.lax.scan(
            step, (start, start, jnp.zeros((), dtype)), length=steps
        )

        def gauss(order: jax.Array) -> tuple[jax.Array, jax.Array]:
            links = jnp.where(jnp.arange(1, steps) < order, beside[:-1], 0)
            matrix = jnp.diag(diagonal) + jnp.diag(links, 1) + jnp.diag(links, -1)
            nodes, columns = jnp.linalg.eigh(matrix / unit_of(matrix))
            return nodes * unit_of(matrix), columns[0] ** 2

        # The many eigenvalues near zero share one heavy node, whose position swings from one order
        # of the rule to the next. Averaging over the last orders steadies it.
        nodes, weights = jax.lax.map(gauss, steps - jnp.arange(1 + steps // 4))
        return nodes.reshape(-1), weights.reshape(-1) / len(weights)

    nodes, weights = jax.lax.map(rule, jax.random.split(key, probes))
    return Quadrature(nodes, weights, trees.count(like))


def histogram(rule: Quadrature, edges: jax.Array) -> jax.Array:
    """[Z, len(edges) + 1]: the share of eigenvalues below, between and above `edges`."""
    bins = jax.nn.one_hot(jnp.searchsorted(edges, rule.nodes), len(edges) + 1)
    return jnp.einsum("zm,zmb->zb", rule.weights, bins)


def _jackknife(pooled: jax.Array, left_out: jax.Array) -> Estimate:
    return Estimate(pooled, jnp.sqrt((len(left_out) - 1) * left_out.var()))


def spectrum_summary(rule: Quadrature) -> tuple[Estimate, Estimate]:
    """The effective rank of all eigenvalues, and the negative ones' share of the magnitude."""
    size = jnp.abs(rule.nodes) / unit_of(rule.nodes)
    terms = jnp.stack([size, jax.scipy.special.xlogy(size, size), size * (rule.nodes < 0)])
    moments = jnp.sum(terms * rule.weights, axis=-1)  # [3, Z]
    left_out = (moments.sum(1, keepdims=True) - moments) / (moments.shape[1] - 1)

    def rank(means: jax.Array) -> jax.Array:
        magnitude, magnitude_log_magnitude, _ = means
        return rule.dimension * magnitude * jnp.exp(-magnitude_log_magnitude / magnitude)

    def negative_share(means: jax.Array) -> jax.Array:
        magnitude, _, negative_magnitude = means
        return negative_magnitude / magnitude

    pooled = moments.mean(1)
    return (
        _jackknife(rank(pooled), rank(left_out)),
        _jackknife(negative_share(pooled), negative_share(left_out)),
    )
