"""Errors over the data: how much an estimate would move if it were made on other examples.

An example's influence is its first-order pull on the estimate. Influences sum to 0, and their
squares to the estimate's variance. They are also summed into a few parts, by example, because the
difference of two estimates' parts gives the error of a change measured on the same examples.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.estimators import norm

PARTS = 16


class Sampled(NamedTuple):
    value: jax.Array
    stderr: jax.Array
    parts: jax.Array  # [..., at most PARTS]


def parts_of(influences: jax.Array) -> jax.Array:
    """[N, ...] to [..., parts]. Neighbours, which may be tokens of one example, stay together."""
    count = min(PARTS, len(influences))
    owners = np.arange(len(influences)) * count // len(influences)
    return jnp.moveaxis(jax.ops.segment_sum(influences, owners, count), 0, -1)


def from_influences(
    value: jax.Array, influences: jax.Array, count: jax.Array | None = None
) -> Sampled:
    """`influences` [N, ...] are of independent examples, of which `count` bear on the value."""
    examples = jnp.asarray(len(influences) if count is None else count)
    error = norm(influences, axis=0) * jnp.sqrt(examples / (examples - 1))
    return Sampled(value, jnp.where(examples > 1, error, jnp.nan), parts_of(influences))


def ratio(numerators: jax.Array, denominators: jax.Array) -> Sampled:
    """A ratio of sums over independent examples [N, ...], whose own terms may be correlated."""
    total = denominators.sum(0)
    value = numerators.sum(0) / total
    influences = (numerators - value * denominators) / total
    return from_influences(value, influences, jnp.sum(denominators > 0, axis=0))
