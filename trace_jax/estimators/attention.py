"""Where heads attend. Shapes: R rows of L positions, H heads, F ids that a position offers.

Every score is the attention paid along a link. A query is linked to the keys that it can see and
that offer the id which it wants: its own position less one, say, for the previous token.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp


class Rows(NamedTuple):
    """A position sees the trunk of its example, which is branch 0, and its own branch."""

    examples: Any  # [R, L], -1 for padding
    branches: Any  # [R, L]


class Link(NamedTuple):
    wants: Any  # [R, L], -1 for a query that is not asked
    offers: Any  # [R, L, F]


class Tally(NamedTuple):
    """Sums over each example's queries."""

    total: jax.Array  # [examples, H]
    queries: jax.Array  # [examples]
    uniform: jax.Array  # [examples], the total of a head that attends evenly


def visible(shares: jax.Array, rows: Rows) -> jax.Array:
    """[R, L, L]. Later keys count only if this layer attends to any."""
    (count, length), keys = rows.examples.shape, rows.branches[:, None]
    chex.assert_shape(shares, (count, None, length, length))
    together = (rows.examples[:, :, None] == rows.examples[:, None]) & (rows.examples[:, None] >= 0)
    together &= (keys == 0) | (keys == rows.branches[:, :, None])
    earlier = jnp.tri(length, dtype=bool)
    return together & (earlier | jnp.any((shares.max(1) > 0) & together & ~earlier))


def _within_reach(shares: jax.Array, sees: jax.Array) -> jax.Array:
    """Less the keys beyond the farthest that this layer attends to, as with a sliding window."""
    index = jnp.arange(sees.shape[-1])
    distances = jnp.abs(index[:, None] - index)
    return sees & (distances <= jnp.max(distances * (sees & (shares.max(1) > 0))))


def _tally(
    values: jax.Array, uniform: jax.Array, asked: jax.Array, rows: Rows, count: int
) -> Tally:
    def by_example(x: jax.Array) -> jax.Array:
        owners = jnp.where(asked, rows.examples, count).reshape(-1)  # the last is dropped
        return jax.ops.segment_sum(x.reshape(len(owners), *x.shape[2:]), owners, count + 1)[:-1]

    return Tally(*map(by_example, (values.swapaxes(1, 2), jnp.ones(asked.shape), uniform)))


def along(link: Link, shares: jax.Array, sees: jax.Array, rows: Rows, examples: int) -> Tally:
    """Over the queries that are linked to some key."""
    offered = jnp.any(link.wants[:, :, None, None] == link.offers[:, None], axis=-1)
    linked = offered & (link.wants[:, :, None] >= 0) & sees
    paid = jnp.sum(jnp.where(linked[:, None], shares, 0), axis=-1)
    near = _within_reach(shares, sees)
    even = jnp.sum(linked & near, -1) / near.sum(-1).clip(1)
    return _tally(paid, even, linked.any(-1), rows, examples)


def entropy(shares: jax.Array, sees: jax.Array, rows: Rows, examples: int) -> Tally:
    """In nats."""
    most = jnp.log(_within_reach(shares, sees).sum(-1).clip(1))
    return _tally(jax.scipy.special.entr(shares).sum(-1), most, rows.examples >= 0, rows, examples)


def are_not_shares(shares: jax.Array, rows: Rows) -> jax.Array:
    """[H]: whether a real query's weights are negative or do not sum to 1."""
    odd = (jnp.abs(shares.sum(-1) - 1) > 0.02) | (shares.min(-1) < 0)
    return jnp.any(odd & (rows.examples[:, None] >= 0), axis=(0, 2))
