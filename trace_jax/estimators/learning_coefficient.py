"""The local learning coefficient (Lau et al. 2023) by stochastic-gradient Langevin dynamics.

It is n*beta * E[L(w) - L(w0)] under exp(-n*beta * L(w) - localisation / 2 * |w - w0|^2).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from trace_jax import trees
from trace_jax.estimators import full_precision, mean_and_stderr
from trace_jax.estimators.hessian import linearised
from trace_jax.estimators.lanczos import lanczos
from trace_jax.parameters import free_part, of_free_part
from trace_jax.trees import Tree

BatchLoss = Callable[[Tree, Any], jax.Array]

# A step of 4 / stiffness is where the stiffest direction turns unstable. Chains wander into
# sharper places than they start in, so they get an eighth of that.
_STEP_TIMES_STIFFNESS = 0.5
_RETRIES = 3
MAX_R_HAT = 1.2


class LearningCoefficient(NamedTuple):
    value: jax.Array  # NaN if the chains diverged
    stderr: jax.Array  # over chains
    r_hat: jax.Array  # split R-hat; above MAX_R_HAT the chains disagree or still drift
    diverged: jax.Array
    step_size: jax.Array


class _Attempt(NamedTuple):
    draws: jax.Array  # [chains, kept steps]
    step_size: jax.Array
    number: jax.Array  # from 1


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
    gradient, matvec = linearised(lambda p: loss(p, trees.take(batches, 0)), params)
    top = lanczos(matvec, gradient, k=1, key=key, tolerance=0.05, basis_size=6, check_repeats=False)
    return _STEP_TIMES_STIFFNESS / (n_beta * jnp.abs(top.values[0]) + localisation)


def split_r_hat(draws: jax.Array) -> jax.Array:
    """Gelman and Rubin's ratio over the halves of the chains `draws` [chains, steps]."""
    halves = draws[:, : draws.shape[1] // 2 * 2].reshape(2 * len(draws), -1)
    within = halves.var(1, ddof=1).mean()
    return jnp.sqrt(1 - 1 / halves.shape[1] + halves.mean(1).var(ddof=1) / within)


class Posterior(NamedTuple):
    loss: Callable[[jax.Array, Any], jax.Array]  # of a point and a minibatch
    origin: jax.Array  # [P]
    batches: Any  # [M, ...]
    n_beta: float
    localisation: float


def walk(
    posterior: Posterior,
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


def is_blown_up(draws: jax.Array, parameters: int) -> jax.Array:
    """The coefficient is at most half the number of parameters, so this is far beyond any."""
    return ~jnp.all(jnp.abs(draws) < 1e3 + 100.0 * parameters)


def learning_coefficient(
    loss: BatchLoss,
    params: Tree,
    batches: Any,
    *,
    key: jax.Array,
    n_beta: float,
    localisation: float,
    chains: int = 4,
    steps: int = 400,
    step_size: jax.Array | float | None = None,
) -> LearningCoefficient:
    """`loss(params, batch)` is a mean, and `batches` is a stack of minibatches [M, ...].

    Each draw is compared with `params` on its own minibatch, so an example's constant cancels.
    The first half of each chain is discarded. If one diverges, all start again at a quarter of
    the step.
    """
    loss, params = of_free_part(loss, params), free_part(params)
    origin, unravel = ravel_pytree(params)
    baselines = jax.lax.map(lambda batch: loss(params, batch), batches)
    if step_size is None:
        step_size = calibrate_step(
            loss, params, batches, key=key, n_beta=n_beta, localisation=localisation
        )

    def flat_loss(point: jax.Array, batch: Any) -> jax.Array:
        return loss(unravel(point), batch)

    def excess(step: jax.Array, point: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
        return n_beta * (value - baselines[index])

    def chain(key: jax.Array, size: jax.Array) -> jax.Array:
        posterior = Posterior(flat_loss, origin, batches, n_beta, localisation)
        return walk(posterior, key, size, steps, excess)[steps // 2 :]

    def blown_up(draws: jax.Array) -> jax.Array:
        return is_blown_up(draws, origin.size)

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
    return LearningCoefficient(value, stderr, split_r_hat(draws), blown_up(draws), size)
