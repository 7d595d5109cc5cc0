"""Mean ablation: a part's output is replaced by its mean over the real tokens of a sample.

The parts are each head, each layer's heads together, and each feed-forward block.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.tracing.sites import Site


class Ablations(NamedTuple):
    """The first of the A ablations takes nothing out. The heads follow, and then the blocks."""

    heads: tuple[str, ...]
    blocks: tuple[str, ...]
    masks: list[np.ndarray | None]  # for each site: [A, its heads or 1], whether it is replaced


def head_names(sites: Sequence[Site], kind: str) -> tuple[str, ...]:
    counts = [site.shape[1 if kind == "attention" else 2] for site in sites if site.kind == kind]
    return tuple(f"L{layer}H{head}" for layer, count in enumerate(counts) for head in range(count))


def _block_names(sites: Sequence[Site]) -> list[str]:
    """For each site. A feed-forward block takes the number of the attention before it."""
    kinds, names = [site.kind for site in sites], []
    leading = "heads" if "heads" in kinds else "attention"
    for index, kind in enumerate(kinds):
        layer = kinds[: index + 1].count(leading) - 1
        names.append({"attention": "", "heads": f"attention_{layer}"}.get(kind, f"{kind}_{layer}"))
    fed = [name for name in names if name.startswith("feed_forward")]
    if len(set(fed)) == len(fed) and "feed_forward_-1" not in fed:
        return names
    counted = (
        f"feed_forward_{number}" for number in range(len(fed))
    )  # they are not one to a layer
    return [next(counted) if name in fed else name for name in names]


def ablations_of(sites: Sequence[Site]) -> Ablations:
    heads, names = head_names(sites, "heads"), _block_names(sites)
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
