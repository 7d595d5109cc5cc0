"""The optimisers that can be named in a flag, as optax transformations."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trace_jax.checkpoints.adam import BETA_1, BETA_2, EPSILON
from trace_jax.errors import require, unknown
from trace_jax.settings import Settings, setting
from trace_jax.training.updates import FreezesItself, where_trainable, without_frozen
from trace_jax.trees import Tree

# Each name, with the settings of its own that it reads.
NAMED = {
    "adamw": ("beta_1", "beta_2"),
    "adam": ("beta_1", "beta_2"),
    "sgd": ("momentum",),
    "muon": ("momentum", "beta_1", "beta_2"),
}


@dataclasses.dataclass(frozen=True)
class OptimiserConfig(Settings):
    """The defaults are TRACE's."""

    optimiser: str = setting(
        "adamw", f"{', '.join(NAMED)}, or a module:function that returns an optax transformation."
    )
    learning_rate: float = setting(1e-3, "Peak learning rate.", above=0)
    warmup_steps: int = setting(1000, "Steps of linear warm-up.", least=0)
    schedule: str = setting(
        "constant", "The rate after warm-up.", choices=("constant", "cosine", "cosine_restarts")
    )
    decay_steps: int = setting(
        0, "Length of one cosine. 0 is the whole run, or a quarter of it with restarts.", least=0
    )
    final_learning_rate: float = setting(0.0, "The rate at the bottom of a cosine.", least=0)
    weight_decay: float = setting(
        0.0, "Decoupled for adamw and muon; added to the gradient for adam and sgd.", least=0
    )
    clip_norm: float = setting(0.0, "Limit on the gradient's norm; 0 is none.", least=0)
    beta_1: float = setting(BETA_1, "Adam's decay of gradients.", least=0, below=1)
    beta_2: float = setting(BETA_2, "Adam's decay of squared gradients.", least=0, below=1)
    momentum: float = setting(0.9, "The momentum of sgd and muon.", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_named and self.optimiser not in NAMED:
            raise unknown("optimiser", self.optimiser, [*NAMED, "module:function"])
        for name in ("beta_1", "beta_2", "momentum"):
            require(
                name in NAMED.get(self.optimiser, ())
                or getattr(self, name) == getattr(OptimiserConfig, name),
                f"The optimiser {self.optimiser} does not read {name}. Leave it out.",
            )
        require(
            self.schedule == "constant" or self.final_learning_rate <= self.learning_rate,
            f"final_learning_rate ({self.final_learning_rate}) is above learning_rate "
            f"({self.learning_rate}); lower it.",
        )

    @property
    def is_named(self) -> bool:
        return ":" not in self.optimiser

    @property
    def is_adam(self) -> bool:
        return self.optimiser in ("adamw", "adam")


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
