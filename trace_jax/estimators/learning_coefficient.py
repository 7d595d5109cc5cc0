"""The local learning coefficient (Lau et al. 2023) of a model or its parts, by Langevin chains.

Chains of stochastic-gradient Langevin dynamics sample exp(-n*beta * L - localisation / 2 * |w|^2),
where the weights w and the loss L are each less their value at the checkpoint, the origin. A part's
chains move only its own parameters. With E the mean over chains that move everything, E_C that over
a part's, and l the loss on one kind of token:

    coefficient = n*beta * E[L]
    refined coefficient = n*beta * E_C[L]
    susceptibility = E_C[L (L - l)] - E_C[L] * E[L - l]

Shapes: P parameters; F folds of the data, each with M minibatches; C parts; K kinds of token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax import trees
from trace_jax.estimators.hessian import hessian_of
from trace_jax.estimators.lanczos import lanczos
from trace_jax.estimators.numerics import full_precision
from trace_jax.estimators.sampling import Sampled, mean_and_stderr, ratio
from trace_jax.trees import Tree, free_part, of_free_part

BatchLoss = Callable[[Tree, Any], jax.Array]  # of parameters and a minibatch

# A step of 4 / stiffness is where the stiffest direction turns unstable. Chains wander into
# sharper places than they start in, so they get an eighth of that.
_STEP_TIMES_STIFFNESS = 0.5
_RETRIES = 3
MAX_R_HAT = 1.2


@full_precision
def calibrate_step(
    loss: BatchLoss,
    params: Tree,
    batches: Any,
    *,
    key: jax.Array,
    n_beta: float,
    localisation: float,
) -> jax.Array:
    """A step size from the sharpest direction of the tempered posterior on the first batch."""
    gradient, matvec = hessian_of(lambda p: loss(p, trees.take(batches, 0)), params).flattened()
    top = lanczos(matvec, gradient, k=1, key=key, tolerance=0.05, basis_size=6, check_repeats=False)
    return _STEP_TIMES_STIFFNESS / (n_beta * jnp.abs(top.values[0]) + localisation)


class _Posterior(NamedTuple):
    loss: Callable[[jax.Array, Any], jax.Array]  # of a point and a minibatch
    origin: jax.Array  # [P]
    batches: Any  # [M, ...]
    n_beta: float
    localisation: float


def _walk(
    posterior: _Posterior,
    key: jax.Array,
    size: jax.Array,
    steps: int,
    observe: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any],
    moving: jax.Array | None = None,
) -> Any:
    """One chain, of which only the `moving` [P] entries leave the origin.

    It gives each step's `observe(step, point, the minibatch's index, its loss)`. A step averages
    two successive noise draws (Leimkuhler and Matthews 2013), which removes the step size's bias on
    a quadratic.
    """
    loss, origin, batches, n_beta, localisation = posterior

    def step(carry: tuple[jax.Array, jax.Array], turn: tuple[jax.Array, jax.Array]) -> Any:
        (offset, old_noise), (number, key) = carry, turn
        batch_key, noise_key = jax.random.split(key)
        index = jax.random.randint(batch_key, (), 0, len(jax.tree.leaves(batches)[0]))
        point = origin + offset
        value, gradient = jax.value_and_grad(loss)(point, trees.take(batches, index))
        noise = jax.random.normal(noise_key, origin.shape, origin.dtype)
        drift = n_beta * gradient + localisation * offset
        offset += -size / 2 * drift + jnp.sqrt(size) * (noise + old_noise) / 2
        offset = offset if moving is None else jnp.where(moving, offset, 0)
        return (offset, noise), observe(number, point, index, value)

    zeros = jnp.zeros_like(origin)
    return jax.lax.scan(step, (zeros, zeros), (jnp.arange(steps), jax.random.split(key, steps)))[1]


def _is_blown_up(draws: jax.Array, parameters: int) -> jax.Array:
    """The coefficient is at most half the number of parameters, so this is far beyond any."""
    return ~jnp.all(jnp.abs(draws) < 1e3 + 100.0 * parameters)


def _split_r_hat(draws: jax.Array) -> jax.Array:
    """Gelman and Rubin's ratio over the halves of the chains `draws` [chains, steps]."""
    halves = draws[:, : draws.shape[1] // 2 * 2].reshape(2 * len(draws), -1)
    within = halves.var(1, ddof=1).mean()
    return jnp.sqrt(1 - 1 / halves.shape[1] + halves.mean(1).var(ddof=1) / within)


class LearningCoefficient(NamedTuple):
    value: jax.Array  # NaN if the chains diverged
    stderr: jax.Array  # over chains
    r_hat: jax.Array  # split R-hat; above MAX_R_HAT the chains disagree or still drift
    step_size: jax.Array


class _Attempt(NamedTuple):
    draws: jax.Array  # [chains, kept steps]
    step_size: jax.Array
    number: jax.Array  # from 1


def learning_coefficient(
    loss: BatchLoss,
    params: Tree,
    batches: Any,
    *,
    key: jax.Array,
    n_beta: float,
    localisation: float,
    chains: int,
    steps: int,
    step_size: jax.Array | float,
) -> LearningCoefficient:
    """`loss(params, batch)` is a mean, and `batches` is a stack of minibatches [M, ...].

    Each draw is compared with `params` on its own minibatch, so an example's constant cancels.
    The first half of each chain is discarded. If one diverges, all start again at a quarter of
    the step.
    """
    loss, params = of_free_part(loss, params), free_part(params)
    origin, unravel = ravel_pytree(params)
    baselines = jax.lax.map(lambda batch: loss(params, batch), batches)

    def flat_loss(point: jax.Array, batch: Any) -> jax.Array:
        return loss(unravel(point), batch)

    def excess(step: jax.Array, point: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
        return n_beta * (value - baselines[index])

    def chain(key: jax.Array, size: jax.Array) -> jax.Array:
        posterior = _Posterior(flat_loss, origin, batches, n_beta, localisation)
        return _walk(posterior, key, size, steps, excess)[steps // 2 :]

    def blown_up(draws: jax.Array) -> jax.Array:
        return _is_blown_up(draws, origin.size)

    def attempt(last: _Attempt) -> _Attempt:
        size = last.step_size / 4
        draws = jax.vmap(chain, (0, None))(jax.random.split(key, chains), size)
        return _Attempt(draws, size, last.number + 1)

    # The loop starts as if an attempt at 4 times the step had diverged.
    untried = jnp.full((chains, steps - steps // 2), jnp.nan, baselines.dtype)
    draws, size, _ = jax.lax.while_loop(
        lambda last: blown_up(last.draws) & (last.number <= _RETRIES),
        attempt,
        _Attempt(untried, 4 * jnp.asarray(step_size, origin.dtype), jnp.array(0)),
    )
    value, stderr = mean_and_stderr(jnp.where(blown_up(draws), jnp.nan, draws.mean(1)))
    return LearningCoefficient(value, stderr, _split_r_hat(draws), size)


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


def _mean_of_folds(values: jax.Array) -> Sampled:
    """Of [F, ...]. A fold that has no token of some kind is NaN there, and is left out."""
    known = ~jnp.isnan(values)
    return ratio(jnp.where(known, values, 0), known)


def refined_coefficients(
    losses: BatchLoss,
    params: Tree,
    folds: Any,
    weights: jax.Array,
    parts: Any,
    sampler: Sampler,
    key: jax.Array,
) -> Refined:
    """`losses` gives a minibatch's weighted sums [1 + K]: over all its tokens, and each kind.

    `weights` [F, 1 + K] are the folds' totals. `parts` [C, P] marks entries of the free part.
    """
    losses, params = of_free_part(losses, params), free_part(params)
    origin, unravel = ravel_pytree(params)
    kept, has_kinds = sampler.steps - sampler.steps // 2, weights.shape[1] > 1
    # Susceptibilities need one more chain, which moves everything.
    moving = jnp.vstack([parts, jnp.ones(origin.size, bool)]) if has_kinds else parts

    def of_fold(fold: tuple[Any, jax.Array, jax.Array]) -> Any:
        batches, totals, key = fold
        count = len(jax.tree.leaves(batches)[0])

        def sums(point: jax.Array) -> jax.Array:
            return jax.lax.map(lambda batch: losses(unravel(point), batch), batches)

        def loss(point: jax.Array, batch: Any) -> jax.Array:
            return losses(unravel(point), batch)[0] * count / totals[0]

        at_origin = sums(origin)
        posterior = _Posterior(loss, origin, batches, sampler.n_beta, sampler.localisation)

        def chain(moving: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            def observe(step: jax.Array, point: jax.Array, index: jax.Array, value: Any) -> Any:
                # L is multiplied by itself, so one minibatch's noise would not average out.
                exact = jax.lax.cond(
                    has_kinds & (step >= sampler.steps // 2) & (step % sampler.every == 0),
                    lambda: jnp.sum(sums(point) - at_origin, 0) / totals,
                    lambda: jnp.zeros_like(totals),
                )
                return value - at_origin[index, 0] * count / totals[0], exact

            rises, exact = _walk(posterior, key, sampler.step_size, sampler.steps, observe, moving)
            first = -(-(sampler.steps // 2) // sampler.every) * sampler.every
            return sampler.n_beta * rises[-kept:], exact[first :: sampler.every]

        return jax.lax.map(lambda own: chain(*own), (moving, jax.random.split(key, len(moving))))

    draws, exact = jax.lax.map(of_fold, (folds, weights, jax.random.split(key, len(weights))))
    failed = jax.vmap(_is_blown_up, (1, None))(draws, origin.size)
    loss, lead, own = exact[..., :1], exact[..., :1] - exact[..., 1:], np.s_[: len(parts)]
    susceptibility = (loss * lead).mean(2) - loss.mean(2) * lead[:, -1:].mean(2)
    return Refined(
        _mean_of_folds(jnp.where(failed, jnp.nan, draws.mean(2))[:, own]),
        _mean_of_folds(jnp.where((failed | failed[-1])[:, None], jnp.nan, susceptibility)[:, own]),
        jax.vmap(_split_r_hat)((draws - draws.mean(2, keepdims=True)).swapaxes(0, 1))[own],
    )
