"""Optimisers: those that a flag can name, and the update of a state by any optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax import trees
from trace_jax.checkpoints.optimisers import copies_in, evaluated
from trace_jax.errors import TraceError, first_line, require
from trace_jax.models.model import Variables
from trace_jax.settings import EPSILON
from trace_jax.training.recipe import OptimiserConfig
from trace_jax.trees import Tree, free_part, with_free_part

LossAt = Callable[[Tree], jax.Array]  # a batch's loss at other parameters, for a line search
_EXAMPLE = "such as optax.sgd(0.1, momentum=0.9)"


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


def clipped(config: OptimiserConfig, optimiser: Any) -> optax.GradientTransformation:
    if not config.clip_norm:
        return optimiser
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimiser)


def named_optimiser(config: OptimiserConfig) -> optax.GradientTransformation:
    rate, betas = functools.partial(learning_rate, config), (config.beta_1, config.beta_2)
    decay = optax.add_decayed_weights(config.weight_decay)
    if config.optimiser == "adamw":
        optimiser = optax.adamw(rate, *betas, EPSILON, weight_decay=config.weight_decay)
    elif config.optimiser == "adam":
        optimiser = optax.chain(decay, optax.adam(rate, *betas, EPSILON))
    elif config.optimiser == "sgd":
        optimiser = optax.chain(decay, optax.sgd(rate, config.momentum or None))
    else:
        optimiser = optax.contrib.muon(
            rate,
            beta=config.momentum,
            weight_decay=config.weight_decay,
            adam_b1=config.beta_1,
            adam_b2=config.beta_2,
        )
    return clipped(config, optimiser)


class TrainState(NamedTuple):
    """Everything that a step reads: with the seed, it fixes the rest of the run."""

    step: Any
    variables: Variables
    optimiser_state: Tree

    def evaluated(self) -> Variables:
        """The variables to save as a checkpoint, and to measure. The state must be on the host."""
        params = self.variables["params"]
        free = evaluated(free_part(params), self.optimiser_state)
        return {**self.variables, "params": jax.device_get(with_free_part(params, free))}


def _stand_in_loss(params: Tree) -> jax.Array:
    squares = [jnp.sum(jnp.abs(leaf) ** 2, dtype=jnp.float32) for leaf in jax.tree.leaves(params)]
    return jnp.stack(squares).sum()


class Updater:
    """An optax transformation whose state is plain arrays of fixed types, fit to loop and to save.

    `params` gives the shapes. The optimiser sees only their free part, so a mask or a counter among
    them never moves.
    """

    def __init__(self, optimiser: Any, params: Tree) -> None:
        require(
            callable(getattr(optimiser, "init", None))
            and callable(getattr(optimiser, "update", None)),
            f"The optimiser is {optimiser!r:.60}. Give an optax transformation, {_EXAMPLE}.",
        )
        self._optimiser = optax.with_extra_args_support(optimiser)
        self.params = jax.eval_shape(free_part, trees.shapes(params))
        try:
            # An update may widen a type, as when a state starts as the integer 0.
            self._like = jax.eval_shape(
                lambda p: self._trial(self._optimiser.init(p), p, p)[1], self.params
            )
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            cause = first_line(error)
            raise TraceError(
                f"The optimiser cannot update this model ({type(error).__name__}: {cause}). It is "
                "given the tree under 'params', its gradient, and the extra arguments value, grad "
                "and value_fn. Match its masks and labels to that tree."
            ) from error
        # Whether the weights to evaluate are not those that training goes on from.
        self.has_other_weights = bool(copies_in(self._like, self.params))

    def _trial(self, state: Tree, params: Tree, gradients: Tree) -> tuple[Tree, Tree]:
        extra = {"value": _stand_in_loss(params), "grad": gradients, "value_fn": _stand_in_loss}
        return self._optimiser.update(gradients, state, params, **extra)

    def _plain(self, state: Tree) -> Tree:
        def plain(leaf: Any, like: Any) -> jax.Array:
            return jax.random.key_data(leaf) if trees.is_key(like) else jnp.array(leaf, like.dtype)

        return jax.tree.map(plain, state, self._like)

    def _typed(self, state: Tree) -> Tree:
        def typed(leaf: Any, like: Any) -> jax.Array:
            if trees.is_key(like):
                return jax.random.wrap_key_data(
                    leaf, impl=jax.random.key_impl(jnp.zeros_like(like))
                )
            return leaf

        return jax.tree.map(typed, state, self._like)

    def init(self, params: Tree) -> Tree:
        return self._plain(self._optimiser.init(free_part(params)))

    def update(
        self, gradients: Tree, state: Tree, params: Tree, loss: Any, loss_at: LossAt
    ) -> tuple[Tree, Tree]:
        """The change to the free `params`, and the optimiser's next state."""
        change, state = self._optimiser.update(
            gradients, self._typed(state), params, value=loss, grad=gradients, value_fn=loss_at
        )
        return change, self._plain(state)

    def starts_from_a_copy(self) -> bool:
        """Whether its state begins with the weights, as that of SAM or of COCOB does."""
        mark = 0.8046875  # exact in every precision, and no one's setting

        def holds_mark() -> jax.Array:
            params = jax.tree.map(lambda x: jnp.full(x.shape, mark, x.dtype), self.params)
            leaves = jax.tree.leaves(self.init(params))
            return jnp.array([jnp.any(leaf == mark) for leaf in leaves], bool).any()

        return bool(jax.jit(holds_mark)())

    def initial_state(self, variables: Variables) -> TrainState:
        state = TrainState(np.int32(0), variables, jax.jit(self.init)(variables["params"]))
        return jax.tree.map(np.asarray, state)

    def trial_updates(self, params: Tree, gradients: Tree, counts: jax.Array) -> Tree:
        """Two updates from the start, and two with every counter set to each of `counts`.

        Optimisers that give the same here behave alike, early in a schedule and late.
        """
        params, gradients = free_part(params), free_part(gradients)

        def two_updates(state: Tree) -> Tree:
            first, state = self._trial(self._typed(state), params, gradients)
            second, state = self._trial(state, params, jax.tree.map(jnp.square, gradients))
            return first, second

        def from_count(count: jax.Array) -> Tree:
            def advanced(leaf: jax.Array) -> jax.Array:
                return count if leaf.shape == () and leaf.dtype == count.dtype else leaf

            return two_updates(jax.tree.map(advanced, self.init(params)))

        # An integer in the state may be a setting, which only the untouched start shows.
        return two_updates(self.init(params)), jax.lax.map(from_count, counts)
