"""Classifiers on frozen hidden states. Shapes: N tokens, D features, C labels."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.estimators.numerics import full_precision, norm
from trace_jax.models.layers import dropout

Layers = list[tuple[jax.Array, jax.Array]]  # of a small ReLU network: each kernel and bias


class LinearProbe(NamedTuple):
    kernel: jax.Array  # [D, C], on the raw features
    bias: jax.Array
    converged: jax.Array

    def logits(self, features: jax.Array) -> jax.Array:
        return features @ self.kernel + self.bias


class _Fit(NamedTuple):
    weights: jax.Array  # [C, D + 1], ending with the bias
    logits: jax.Array  # [C, N]
    shares: jax.Array  # [C, N], their softmax
    gradient: jax.Array
    direction: jax.Array
    error: jax.Array  # the squared norm of the preconditioned gradient
    iteration: jax.Array


class _Trial(NamedTuple):
    """One step length tried by the line search."""

    length: jax.Array
    shares: jax.Array  # [C, N], the softmax after that step
    overshoots: jax.Array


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
    tolerance: float = 3e-3,
    max_iterations: int = 500,
) -> LinearProbe:
    """Softmax regression on standardised features: mean cross-entropy + ridge / 2 * |kernel|^2.

    Rows labelled -1 are left out. The solver is nonlinear conjugate gradients, preconditioned by
    the features' covariance, with a Newton step along each direction. An iteration is two matrix
    products, so many fits run in step under `vmap`. It stops on the preconditioned gradient's norm.
    """
    share = (labels >= 0) / jnp.maximum(jnp.sum(labels >= 0), 1)
    centre = share @ features
    spread = norm(jnp.sqrt(share)[:, None] * (features - centre), axis=0)
    spread = jnp.where(spread > 1e-6 * jnp.abs(centre), spread, 1)
    x = jnp.pad((features - centre) / spread, ((0, 0), (0, 1)), constant_values=1)
    weighted = x * share[:, None]
    penalty = jnp.full(x.shape[1], ridge, x.dtype).at[-1].set(0)
    metric = _inverse(weighted.T @ x / classes + jnp.diag(penalty + 1e-8))
    # Classes lead, so that the softmax runs along whole rows of tokens.
    truth, x = jax.nn.one_hot(labels, classes, dtype=x.dtype).T, x.T

    def descent(weights: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient = (shares - truth) @ weighted + penalty * weights
        return gradient, gradient @ metric

    def step(fit: _Fit) -> _Fit:
        moved, pull = fit.direction @ x, penalty * fit.direction
        mean = jnp.sum(fit.shares * moved, 0)
        bend = jnp.sum(fit.shares * (moved - mean) ** 2, 0) @ share + jnp.vdot(pull, fit.direction)
        slope = jnp.vdot(fit.gradient, fit.direction)

        def halved(trial: _Trial) -> _Trial:
            size = trial.length / 2
            shares = jax.nn.softmax(fit.logits + size * moved, axis=0)
            change = jnp.sum((shares - fit.shares) * moved, 0) @ share
            # Judged by the change in slope: near the minimum, two losses round to the same float.
            overshoots = change + size * jnp.vdot(pull, fit.direction) > -1.5 * slope
            return _Trial(size, shares, overshoots)

        # Twice the Newton step, so that the first halving tries the Newton step itself.
        doubled = -2 * slope / jnp.maximum(bend, jnp.finfo(x.dtype).tiny)
        start = _Trial(doubled, fit.shares, slope < 0)
        size, shares, _ = jax.lax.while_loop(lambda trial: trial.overshoots, halved, start)
        weights = fit.weights + size * fit.direction
        gradient, scaled = descent(weights, shares)
        memory = jnp.maximum(jnp.vdot(scaled, gradient - fit.gradient) / fit.error, 0)
        direction = memory * fit.direction - scaled
        direction = jnp.where(jnp.vdot(gradient, direction) < 0, direction, -scaled)
        error, logits = jnp.vdot(gradient, scaled), fit.logits + size * moved
        return _Fit(weights, logits, shares, gradient, direction, error, fit.iteration + 1)

    zeros, even = jnp.zeros((classes, len(x)), x.dtype), jnp.full_like(truth, 1 / classes)
    gradient, scaled = descent(zeros, even)
    fit = jax.lax.while_loop(
        lambda fit: (fit.error > tolerance**2) & (fit.iteration < max_iterations),
        step,
        _Fit(zeros, 0 * even, even, gradient, -scaled, jnp.vdot(gradient, scaled), jnp.array(0)),
    )
    kernel = fit.weights[:, :-1].T / spread[:, None]
    return LinearProbe(kernel, fit.weights[:, -1] - centre @ kernel, fit.error <= tolerance**2)


def init_mlp(key: jax.Array, sizes: Sequence[int]) -> Layers:
    """Uniform within 1 / sqrt(inputs), as PyTorch's `Linear`."""
    layers = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        draws = jax.random.uniform(jax.random.fold_in(key, index), (inputs + 1, outputs))
        draws = (2 * draws - 1) * inputs**-0.5
        layers.append((draws[:-1], draws[-1]))
    return layers


def apply_mlp(
    layers: Layers, x: jax.Array, rate: float = 0.0, key: jax.Array | None = None
) -> jax.Array:
    for site, (kernel, bias) in enumerate(layers[:-1]):
        x = dropout(jax.nn.relu(x @ kernel + bias), rate, key, site)
    kernel, bias = layers[-1]
    return x @ kernel + bias


def fit_presence_probe(
    features: jax.Array,
    present: jax.Array,
    *,
    key: jax.Array,
    width: int = 256,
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

    layers = init_mlp(init_key, (features.shape[1], width, width, present.shape[1]))
    keys = jax.random.split(dropout_key, len(batches))
    (layers, _), _ = jax.lax.scan(update, (layers, optimiser.init(layers)), (batches, keys))
    return layers
