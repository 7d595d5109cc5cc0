"""Corpus BLEU (Papineni et al. 2002) of token ids."""

import jax
import jax.numpy as jnp

from trace_jax.estimators.sampling import Z_95, Sampled, from_influences, proportion, ratio

_ORDERS = 4


def _ngram_counts(predicted: jax.Array, reference: jax.Array, scored: jax.Array) -> jax.Array:
    """[2, orders]: clipped matches and candidates of one sentence [T]."""
    own, other, whole = predicted[:, None] == predicted, predicted[:, None] == reference, scored
    counts = []
    for _ in range(_ORDERS):
        # The j-th copy of an n-gram matches if the reference holds at least j of it.
        copy = jnp.sum(jnp.tril(own) & whole, axis=1)
        counts.append([jnp.sum(whole & (copy <= jnp.sum(other & whole, axis=1))), whole.sum()])
        own, other = own[:-1, :-1] & own[1:, 1:], other[:-1, :-1] & other[1:, 1:]
        whole = whole[:-1] & whole[1:]
    return jnp.array(counts).T


def _geometric_mean(values: jax.Array) -> jax.Array:
    return jnp.exp(jnp.mean(jnp.log(values)))


def bleu(predicted: jax.Array, reference: jax.Array, scored: jax.Array) -> Sampled:
    """Unsmoothed, from 0 to 1, over the `scored` positions of [N, T] arrays.

    Both sides have the same length, so there is no brevity penalty. NaN if there is no 4-gram.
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
