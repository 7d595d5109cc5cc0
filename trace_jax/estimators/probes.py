"""Classifiers on frozen hidden states. Shapes: N tokens, D features, C labels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.estimators import full_precision
from trace_jax.estimators.mlp import Layers, apply_mlp, init_mlp


class LinearProbe(NamedTuple):
    kernel: jax.Array  # [D, C], on the raw features
    bias: jax.Array
    converged: jax.Array

    def logits(self, features: jax.Array) -> jax.Array:
        return features @ self.kernel + self.bias


def _inverse(matrix: jax.Array) -> jax.Array:
    """Of a positive definite matrix, by Gauss-Jordan sweeps.

    LAPACK under `vmap` waits on XLA's own CPU threads, and two such calls at once can deadlock.
    """

    def sweep(index: jax.Array, a: jax.Array) -> jax.Array:
        pivot, row = a[index, index], a[index] / a[index, index]
        row = row.at[index].set(1 / pivot)
        return (a.at[:, index].set(0) - jnp.outer(a[:, index], row)).at[index].set(row)

    return jax.lax.fori_loop(0, len(matrix), sweep, matrix)


@full_precision
def fit_linear_probe(
    features: jax.Array,
    labels: jax.Array,
    classes: int,
    *,
    ridge: float = 1e-3,
    tolerance: float = 1e-3,
    max_iterations: int = 500,
) -> LinearProbe:
    """Softmax regression on standardised features: mean cross-entropy + ridge / 2 * |kernel|^2.

    Rows labelled -1 are left out. The solver is accelerated gradient descent in the metric of
    Böhning's bound on the Hessian, X'X / 2N + ridge. Every step is then safe without a line
    search, so many fits run in step under `vmap`. It stops on the gradient's norm in that metric.
    """
    share = (labels >= 0) / jnp.maximum(jnp.sum(labels >= 0), 1)
    centre = share @ features
    spread = jnp.sqrt(share @ (features - centre) ** 2)
    spread = jnp.where(spread > 1e-6 * jnp.abs(centre), spread, 1)
    x = jnp.pad((features - centre) / spread, ((0, 0), (0, 1)), constant_values=1)
    weighted = x * share[:, None]
    penalty = jnp.full(x.shape[1], ridge, x.dtype).at[-1].set(0)
    metric = _inverse(weighted.T @ x / 2 + jnp.diag(penalty + 1e-8))
    # Classes lead, so that the softmax runs along whole rows of tokens.
    observed, x = jax.nn.one_hot(labels, classes, dtype=x.dtype).T @ weighted, x.T

    def step(carry: Any) -> Any:
        current, previous, run, _, iteration = carry
        ahead = current + run / (run + 3) * (current - previous)
        gradient = jax.nn.softmax(ahead @ x, axis=0) @ weighted - observed + penalty * ahead
        direction = gradient @ metric
        following = ahead - direction
        uphill = jnp.vdot(gradient, following - current) > 0
        size = jnp.sqrt(jnp.vdot(gradient, direction))
        return following, current, jnp.where(uphill, 0, run + 1), size, iteration + 1

    zeros = jnp.zeros_like(observed)
    solution, _, _, size, _ = jax.lax.while_loop(
        lambda carry: (carry[3] > tolerance) & (carry[4] < max_iterations),
        step,
        (zeros, zeros, jnp.array(0), jnp.array(jnp.inf, x.dtype), jnp.array(0)),
    )
    kernel = solution[:, :-1].T / spread[:, None]
    return LinearProbe(kernel, solution[:, -1] - centre @ kernel, size <= tolerance)


def fit_presence_probe(
    features: jax.Array,
    present: jax.Array,
    *,
    key: jax.Array,
    hidden: int = 256,
    dropout: float = 0.5,
    epochs: int = 30,
    batch_size: int = 128,
    learning_rate: float = 1e-4,
) -> Layers:
    """TRACE's probe: three layers and a sigmoid for each label, on `present` [N, C]."""
    init_key, order_key, dropout_key = jax.random.split(key, 3)
    batch_size = min(batch_size, len(features))
    used = len(features) // batch_size * batch_size
    batches = jax.vmap(lambda key: jax.random.permutation(key, len(features))[:used])(
        jax.random.split(order_key, epochs)
    ).reshape(-1, batch_size)
    optimiser = optax.adam(learning_rate)

    def update(carry: Any, batch: tuple[jax.Array, jax.Array]) -> Any:
        (layers, moments), (rows, key) = carry, batch

        def loss(layers: Layers) -> jax.Array:
            logits = apply_mlp(layers, features[rows], dropout, key)
            return optax.sigmoid_binary_cross_entropy(logits, present[rows]).mean()

        change, moments = optimiser.update(jax.grad(loss)(layers), moments)
        return (optax.apply_updates(layers, change), moments), None

    layers = init_mlp(init_key, (features.shape[1], hidden, hidden, present.shape[1]))
    keys = jax.random.split(dropout_key, len(batches))
    return jax.lax.scan(update, (layers, optimiser.init(layers)), (batches, keys))[0][0]
