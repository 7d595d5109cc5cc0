"""The small ReLU networks that estimators fit: probes and MINE's critic."""

import itertools
from collections.abc import Sequence

import jax

from trace_jax.models.dropout import dropout

Layers = list[tuple[jax.Array, jax.Array]]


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
