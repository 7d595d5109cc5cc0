"""Where attention heads look, and how to take them or whole blocks out.

Every score is the attention paid along a link. A query is linked to the keys that it can see and
that offer the id which it wants: its own position less one, say, for the previous token.

To ablate a part is to replace its output by its mean over the real tokens of a sample. The parts
are each head, each layer's heads together, and each feed-forward block.

Shapes: R rows of L positions, H heads, F ids that a position offers, A ablations.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.tracing.sites import Site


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
    # A later branch lies further along its row than its positions say.
    positions = jnp.tril(sees).sum(-1)
    distances = jnp.abs(positions[:, :, None] - positions[:, None])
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


class Ablations(NamedTuple):
    """The first of the A ablations takes nothing out. The heads follow, and then the blocks."""

    heads: tuple[str, ...]
    blocks: tuple[str, ...]
    masks: list[np.ndarray | None]  # for each site: [A, its heads or 1], whether it is replaced


def head_names(sites: Sequence[Site], kind: str) -> tuple[str, ...]:
    counts = [site.shape[1 if kind == "attention" else 2] for site in sites if site.kind == kind]
    return tuple(f"L{layer}H{head}" for layer, count in enumerate(counts) for head in range(count))


def block_names(sites: Sequence[Site]) -> list[str]:
    """For each site. A feed-forward block takes the number of the attention before it."""
    kinds, names = [site.kind for site in sites], []
    leading = "heads" if "heads" in kinds else "attention"
    for index, kind in enumerate(kinds):
        layer = kinds[: index + 1].count(leading) - 1
        names.append({"attention": "", "heads": f"attention_{layer}"}.get(kind, f"{kind}_{layer}"))
    fed = [name for name in names if name.startswith("feed_forward")]
    if len(set(fed)) == len(fed) and "feed_forward_-1" not in fed:
        return names
    # They are not one to a layer, so they are numbered in order.
    counted = (f"feed_forward_{number}" for number in range(len(fed)))
    return [next(counted) if name in fed else name for name in names]


def ablations_of(sites: Sequence[Site]) -> Ablations:
    heads, names = head_names(sites, "heads"), block_names(sites)
    every, masks = np.array(["", *heads, *filter(None, names)])[:, None], []
    for site, name in zip(sites, names, strict=True):
        own = [name]
        if site.kind == "heads":
            own = [f"L{name.rpartition('_')[2]}H{head}" for head in range(site.shape[2])]
        masks.append((every == own) | (every == name) if name else None)
    return Ablations(heads, tuple(filter(None, names)), masks)


def _by_token(kind: str, value: jax.Array) -> jax.Array:
    """[tokens, heads or 1, features]."""
    return value.reshape(-1, value.shape[-2] if kind == "heads" else 1, value.shape[-1])


def summed(kind: str, value: jax.Array, real: jax.Array) -> jax.Array:
    """[heads or 1, features], over the tokens that are `real` [R, L]."""
    return jnp.where(real.reshape(-1, 1, 1), _by_token(kind, value), 0).sum(0)


def ablated(kind: str, value: jax.Array, mask: Any, mean: jax.Array) -> jax.Array:
    return jnp.where(mask[:, None], mean, _by_token(kind, value)).reshape(value.shape)
