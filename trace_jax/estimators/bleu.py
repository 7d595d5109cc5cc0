"""Corpus BLEU (Papineni et al. 2002) of token ids."""

import jax
import jax.numpy as jnp

from trace_jax.estimators.sampling import Sampled, from_influences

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


def bleu(predicted: jax.Array, reference: jax.Array, scored: jax.Array) -> Sampled:
    """Unsmoothed, from 0 to 1, over the `scored` positions of [N, T] arrays.

    Both sides have the same length, so there is no brevity penalty. NaN if there is no 4-gram.
    """
    counts = jax.lax.map(
        lambda row: _ngram_counts(*row), (predicted, reference, scored), batch_size=256
    )
    matches, candidates = counts.sum(0)
    value = jnp.exp(jnp.mean(jnp.log(matches / candidates)))
    relative = jnp.mean(counts[:, 0] / matches.clip(1) - counts[:, 1] / candidates, axis=1)
    return from_influences(value, value * relative)
