"""AdamW with a schedule, clipping and freezing, on a state that is plain to store."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax.errors import require
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting
from trace_jax.trees import Tree

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    """The defaults are TRACE's."""

    batch_size: int = setting(128, "Examples in a step.", least=1)
    learning_rate: float = setting(1e-3, "Peak learning rate.", above=0)
    warmup_steps: int = setting(1000, "Steps of linear warm-up.", least=0)
    schedule: str = setting(
        "constant", "The rate after warm-up.", choices=("constant", "cosine", "cosine_restarts")
    )
    decay_steps: int = setting(
        0, "Length of one cosine. 0 is the whole run, or a quarter of it with restarts.", least=0
    )
    final_learning_rate: float = setting(0.0, "The rate at the bottom of a cosine.", least=0)
    weight_decay: float = setting(0.0, "AdamW's decoupled decay.", least=0)
    clip_norm: float = setting(0.0, "Limit on the gradient's norm; 0 is none.", least=0)
    share_support: bool = setting(
        False, "Train a chemistry's queries behind one support; batch_size then counts chemistries."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.schedule == "constant" or self.final_learning_rate <= self.learning_rate,
            f"final_learning_rate ({self.final_learning_rate}) is above learning_rate "
            f"({self.learning_rate}); lower it.",
        )


class TrainState(NamedTuple):
    """Everything that a step reads: with the seed, it fixes the rest of the run."""

    step: Any
    variables: Variables
    first_moment: Tree
    second_moment: Tree


def initial_state(variables: Variables) -> TrainState:
    variables = jax.tree.map(np.asarray, variables)
    zeros = jax.tree.map(np.zeros_like, variables["params"])
    return TrainState(np.zeros((), np.int32), variables, zeros, zeros)


def learning_rate(config: TrainConfig, step: Any) -> jax.Array:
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


def apply_gradients(
    config: TrainConfig, state: TrainState, gradients: Tree, trainable: Tree
) -> TrainState:
    """One update. Leaves that are not `trainable` keep their weights and moments to the bit."""

    def where_trainable(new: Tree, old: Tree) -> Tree:
        return jax.tree.map(jnp.where, trainable, new, old)

    params = state.variables["params"]
    if config.clip_norm:
        # A frozen layer's gradient must not use up the others' share of the norm.
        gradients = where_trainable(gradients, jax.tree.map(jnp.zeros_like, gradients))
        gradients, _ = optax.clip_by_global_norm(config.clip_norm).update(
            gradients, optax.EmptyState()
        )
    moments: Any = optax.ScaleByAdamState(state.step, state.first_moment, state.second_moment)
    direction, moments = optax.scale_by_adam(BETA_1, BETA_2, EPSILON).update(gradients, moments)
    rate = learning_rate(config, state.step)
    moved = jax.tree.map(
        lambda w, d: (w - rate * (d + config.weight_decay * w)).astype(w.dtype), params, direction
    )
    return TrainState(
        state.step + 1,
        {**state.variables, "params": where_trainable(moved, params)},
        where_trainable(moments.mu, state.first_moment),
        where_trainable(moments.nu, state.second_moment),
    )
