"""The optimisers that can be named in a flag, as optax transformations."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.adam_defaults import EPSILON
from trace_jax.errors import require
from trace_jax.training.recipe import OptimiserConfig
from trace_jax.training.updates import FreezesItself, where_trainable, without_frozen
from trace_jax.trees import Tree


def learning_rate(config: OptimiserConfig, step: Any) -> jax.Array:
    """The rate of the update that takes `step` to `step + 1`."""
    warm = jnp.minimum(1.0, (step + 1) / max(1, config.warmup_steps))
    if config.schedule == "constant":
        return config.learning_rate * warm
    require(config.decay_steps, f"The {config.schedule} schedule needs decay_steps.")
    elapsed = jnp.maximum(step - config.warmup_steps, 0)
    if config.schedule == "cosine_restarts":
        elapsed %= config.decay_steps
    floor = config.final_learning_rate / config.learning_rate
    cosine = optax.cosine_decay_schedule(config.learning_rate, config.decay_steps, floor)
    return jnp.asarray(cosine(elapsed)) * warm


class AdamMoments(NamedTuple):
    """Run folders store these names, so they must not follow the layout of optax's own states."""

    count: Any
    first_moment: Tree
    second_moment: Tree


def _adam(config: OptimiserConfig) -> optax.GradientTransformation:
    """Released runs repeat to the bit only if this keeps its operations, masking included.

    The compiler fuses products with sums by what surrounds them, and so `optax.adamw` rounds
    differently.
    """
    scale = optax.scale_by_adam(config.beta_1, config.beta_2, EPSILON)
    decay = config.weight_decay if config.optimiser == "adamw" else 0.0

    def update(gradients: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        trainable = extra.get("trainable", jax.tree.map(lambda _: True, params))
        if config.clip_norm:
            clip = optax.clip_by_global_norm(config.clip_norm)
            gradients, _ = clip.update(without_frozen(trainable, gradients), ())
        if config.optimiser == "adam":
            gradients = optax.tree_utils.tree_add_scale(gradients, config.weight_decay, params)
        moments: Any = optax.ScaleByAdamState(*state)
        direction, moments = scale.update(gradients, moments)
        rate = learning_rate(config, state.count)
        change = jax.tree.map(lambda w, d: -(rate * (d + decay * w)), params, direction)
        return change, AdamMoments(
            moments.count,
            where_trainable(trainable, moments.mu, state.first_moment),
            where_trainable(trainable, moments.nu, state.second_moment),
        )

    def init(params: Tree) -> Any:
        moments: Any = scale.init(params)
        return AdamMoments(*moments)

    return FreezesItself(init, update)


def clipped(config: OptimiserConfig, optimiser: Any) -> optax.GradientTransformation:
    if not config.clip_norm:
        return optimiser
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimiser)


def named_optimiser(config: OptimiserConfig) -> optax.GradientTransformation:
    if config.is_adam:
        return _adam(config)
    rate = functools.partial(learning_rate, config)
    if config.optimiser == "sgd":
        decay = optax.add_decayed_weights(config.weight_decay)
        return clipped(config, optax.chain(decay, optax.sgd(rate, config.momentum or None)))
    muon = optax.contrib.muon(
        rate,
        beta=config.momentum,
        weight_decay=config.weight_decay,
        adam_b1=config.beta_1,
        adam_b2=config.beta_2,
    )
    return clipped(config, muon)
