"""Errors over the data: how much an estimate would move if it were made on other examples.

An example's influence is its first-order pull on the estimate. Influences sum to 0, and their
squares to the estimate's variance. They are also summed into a few parts, by example, because the
difference of two estimates' parts gives the error of a change measured on the same examples.

A mean, a ratio, a proportion and BLEU get their errors from each example. What is too costly for
that gets them from folds, which are disjoint sets of the examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.batches.layout import Batch
from trace_jax.estimators.numerics import norm

PARTS = 16
Z_95 = 1.96  # errors on each side of a 95% interval
_ENOUGH = 10  # examples with a hit, and with a miss, for their spread to give a proportion's error
_BLEU_ORDERS = 4


class Estimate(NamedTuple):
    value: jax.Array
    stderr: jax.Array


class Sampled(NamedTuple):
    value: jax.Array
    stderr: jax.Array
    parts: jax.Array  # [..., at most PARTS]


def mean_and_stderr(draws: jax.Array) -> Estimate:
    """Over the leading axis. One draw has no spread, so its standard error is NaN."""
    mean, count = draws.mean(0), len(draws)
    return Estimate(mean, norm(draws - mean, axis=0) / (count * (count - 1)) ** 0.5)


def jackknife_error(left_out: jax.Array) -> jax.Array:
    """From the estimate made again without each of several equal sets of the draws."""
    return jnp.sqrt((len(left_out) - 1) * left_out.var())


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


def mean_and_influences(found: jax.Array, folds: Batch) -> tuple[jax.Array, jax.Array]:
    """From each fold's own value [F, ...] of something that is a mean over examples."""
    weights = folds.weights.reshape(len(folds.weights), -1).sum(1)
    shares = (weights / weights.sum()).reshape(-1, *[1] * (found.ndim - 1))
    weighted = jnp.where(shares > 0, shares * found, 0)
    return weighted.sum(0), weighted - shares * weighted.sum(0)


def over_folds(measure: Callable[[Batch], Any], folds: Batch) -> Any:
    """The influences [F, ...] on what `measure` gives for a stack of batches, if that is a mean."""
    return jax.tree.map(lambda x: mean_and_influences(x, folds)[1], jax.lax.map(measure, folds))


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


def _ngram_counts(predicted: jax.Array, reference: jax.Array, scored: jax.Array) -> jax.Array:
    """[2, orders]: clipped matches and candidates of one sentence [T]."""
    own, other, whole = predicted[:, None] == predicted, predicted[:, None] == reference, scored
    counts = []
    for _ in range(_BLEU_ORDERS):
        # The j-th copy of an n-gram matches if the reference holds at least j of it.
        copy = jnp.sum(jnp.tril(own) & whole, axis=1)
        counts.append([jnp.sum(whole & (copy <= jnp.sum(other & whole, axis=1))), whole.sum()])
        own, other = own[:-1, :-1] & own[1:, 1:], other[:-1, :-1] & other[1:, 1:]
        whole = whole[:-1] & whole[1:]
    return jnp.array(counts).T


def _geometric_mean(values: jax.Array) -> jax.Array:
    return jnp.exp(jnp.mean(jnp.log(values)))


def bleu(predicted: jax.Array, reference: jax.Array, scored: jax.Array) -> Sampled:
    """Corpus BLEU (Papineni et al. 2002) over the `scored` positions of token ids [N, T].

    It is unsmoothed, from 0 to 1, and NaN if there is no 4-gram. Both sides have the same length,
    so there is no brevity penalty.
    """
    counts = jax.lax.map(
        lambda row: _ngram_counts(*row), (predicted, reference, scored), batch_size=256
    )
    matches, candidates = counts.sum(0)
    precisions = matches / candidates
    value = _geometric_mean(precisions)
    relative = jnp.mean(counts[:, 0] / matches.clip(1) - counts[:, 1] / candidates, axis=1)
    found = from_influences(value, value * relative)
    # A precision near 0 or 1 is less sure than its spread says, and so may lie nearer the middle.
    doubt = proportion(counts[:, 0], counts[:, 1]).stderr - ratio(counts[:, 0], counts[:, 1]).stderr
    inward = Z_95 * jnp.nan_to_num(doubt) * jnp.sign(0.5 - precisions)
    further = jnp.abs(_geometric_mean(precisions + inward) - value) / Z_95
    return found._replace(stderr=found.stderr + further)
