"""Learning coefficients of single parts, and their susceptibilities to kinds of data.

A part's chains move only its own parameters. With E_C the mean over those, E that over chains that
move everything, L the loss and l the loss on one kind of token, each less its value at the origin:

    coefficient = n*beta * E_C[L]
    susceptibility = E_C[L (L - l)] - E_C[L] * E[L - l]

Shapes: F folds of the data, each with M minibatches; C parts; K kinds of token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax.estimators.learning_coefficient import Posterior, is_blown_up, split_r_hat, walk
from trace_jax.estimators.sampling import Sampled, from_influences
from trace_jax.parameters import free_part, of_free_part
from trace_jax.trees import Tree

# Parameters and a minibatch to the weighted sums of its losses, [1 + K]: of all its tokens, and
# then of each kind.
Losses = Callable[[Tree, Any], jax.Array]


class Sampler(NamedTuple):
    n_beta: float
    localisation: float
    step_size: Any
    steps: int  # of a chain; the first half is discarded
    every: int  # steps between the draws at which susceptibilities are read


class Refined(NamedTuple):
    """Values are NaN where a chain diverged. Errors are over folds, each with its own chains."""

    coefficient: Sampled  # [C]
    susceptibility: Sampled  # [C, K]
    r_hat: jax.Array  # [C], of the halves of each chain: folds differ, and do not count


def _over_folds(values: jax.Array) -> Sampled:
    """Of [F, ...]. A fold that has no token of some kind is NaN there, and is left out."""
    known = ~jnp.isnan(values)
    mean = jnp.nansum(values, 0) / known.sum(0)
    return from_influences(mean, jnp.where(known, values - mean, 0) / known.sum(0), known.sum(0))


def refined_coefficients(
    losses: Losses,
    params: Tree,
    folds: Any,
    weights: jax.Array,
    parts: Any,
    sampler: Sampler,
    key: jax.Array,
) -> Refined:
    """`weights` [F, 1 + K] are the folds' totals. `parts` [C, P] marks entries of the free part."""
    losses, params = of_free_part(losses, params), free_part(params)
    origin, unravel = ravel_pytree(params)
    kept, has_kinds = sampler.steps - sampler.steps // 2, weights.shape[1] > 1

    def of_fold(fold: tuple[Any, jax.Array, jax.Array]) -> Any:
        batches, totals, key = fold
        count = len(jax.tree.leaves(batches)[0])

        def sums(point: jax.Array) -> jax.Array:
            return jax.lax.map(lambda batch: losses(unravel(point), batch), batches)

        def loss(point: jax.Array, batch: Any) -> jax.Array:
            return losses(unravel(point), batch)[0] * count / totals[0]

        at_origin = sums(origin)
        posterior = Posterior(loss, origin, batches, sampler.n_beta, sampler.localisation)

        def chain(moving: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            def observe(step: jax.Array, point: jax.Array, index: jax.Array, value: Any) -> Any:
                # L is multiplied by itself, so one minibatch's noise would not average out.
                exact = jax.lax.cond(
                    has_kinds & (step >= sampler.steps // 2) & (step % sampler.every == 0),
                    lambda: jnp.sum(sums(point) - at_origin, 0) / totals,
                    lambda: jnp.zeros_like(totals),
                )
                return value - at_origin[index, 0] * count / totals[0], exact

            rises, exact = walk(posterior, key, sampler.step_size, sampler.steps, observe, moving)
            first = -(-(sampler.steps // 2) // sampler.every) * sampler.every
            return sampler.n_beta * rises[-kept:], exact[first :: sampler.every]

        moving = jnp.concatenate([parts, jnp.ones((int(has_kinds), origin.size), bool)])
        return jax.lax.map(lambda own: chain(*own), (moving, jax.random.split(key, len(moving))))

    draws, exact = jax.lax.map(of_fold, (folds, weights, jax.random.split(key, len(weights))))
    failed = jax.vmap(is_blown_up, (1, None))(draws, origin.size)
    loss, lead, own = exact[..., :1], exact[..., :1] - exact[..., 1:], np.s_[: len(parts)]
    susceptibility = (loss * lead).mean(2) - loss.mean(2) * lead[:, -1:].mean(2)
    return Refined(
        _over_folds(jnp.where(failed, jnp.nan, draws.mean(2))[:, own]),
        _over_folds(jnp.where((failed | failed[-1])[:, None], jnp.nan, susceptibility)[:, own]),
        jax.vmap(split_r_hat)((draws - draws.mean(2, keepdims=True)).swapaxes(0, 1))[own],
    )
