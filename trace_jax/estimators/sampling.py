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
Z_95 = 1.96  # errors on each side of a 95% interval
_ENOUGH = 10  # examples with a hit, and with a miss, for their spread to give a proportion's error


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


def proportion(hits: jax.Array, trials: jax.Array) -> Sampled:
    """A `ratio` of hits to trials, whose error does not vanish near 0 or 1.

    The spread between examples says little when few of them show the rarer outcome. Where none
    does, `Z_95` errors reach the far end of Wilson's interval, which counts examples and not their
    trials. The error moves from that to the plain one as their number rises to `_ENOUGH`.
    """
    hits, trials = (x.astype(float) for x in jnp.broadcast_arrays(hits, trials))
    share, plain, parts = ratio(hits, trials)
    rarer = jnp.minimum(jnp.sum(hits > 0, 0), jnp.sum(hits < trials, 0))
    doubt = 1 - rarer / jnp.minimum(jnp.sum(trials > 0, 0), _ENOUGH)
    examples = trials.sum(0) ** 2 / jnp.sum(trials**2, 0)  # fewer where their sizes differ (Kish)
    half_width = jnp.sqrt(examples * share * (1 - share) + Z_95**2 / 4)
    wilson = (half_width + Z_95 * jnp.abs(share - 0.5)) / (examples + Z_95**2)
    seen = jnp.nan_to_num(plain)
    error = seen + doubt.clip(0) * (wilson - seen).clip(0)
    # The examples that were not seen pull towards the middle. So their pulls cancel in a change
    # that stays at one end, and add up in one from 0 to 1.
    unseen = jnp.sqrt((error - seen) * (error + seen)) * (1 - 2 * share)
    parts += unseen[..., None] * _unit_parts(parts.shape[-1])
    return Sampled(share, jnp.where(doubt > 0, error, plain), parts)


def _unit_parts(count: int) -> np.ndarray:
    """Fixed parts that stand for an error of 1."""
    if count == 1:
        return np.zeros(1)
    signs = (-1.0) ** np.arange(count)
    return (signs - signs.mean()) / np.sqrt(count * signs.var(ddof=1))
