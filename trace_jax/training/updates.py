"""One update by any optax transformation, with some leaves frozen."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax import trees
from trace_jax.checkpoints.iterates import copies_in, evaluated, with_frozen_copies
from trace_jax.errors import TraceError, first_line, require
from trace_jax.models.groups import leaves_of_layer, piece_shapes, pieces_of
from trace_jax.models.model import Model, Variables
from trace_jax.models.parts import entries_of, part_named
from trace_jax.parameters import free_part, with_free_part
from trace_jax.trees import Tree

_EXAMPLE = "such as optax.sgd(0.1, momentum=0.9)"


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


class FreezesItself(optax.GradientTransformationExtraArgs):
    """An optimiser that is given every gradient, and the mask as the extra argument `trainable`."""


def where_trainable(trainable: Tree, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(jnp.where, trainable, new, old)


def without_frozen(trainable: Tree, gradients: Tree) -> Tree:
    """A frozen layer's gradient must not use up the others' share of a clipped norm."""
    return where_trainable(trainable, gradients, jax.tree.map(jnp.zeros_like, gradients))


def are_layers(model: Model, params: Tree, names: Iterable[str]) -> bool:
    return all(leaves_of_layer(model.groups, params, name) for name in names)


def trainable_mask(model: Model, params: Tree, frozen: Sequence[str], by_entry: bool) -> Tree:
    """A boolean for each piece of a layer, or `by_entry` for each parameter, as a head needs.

    It is an argument of the compiled step, so forks share one.
    """
    slices = [piece for name in frozen for piece in part_named(model.groups, params, name)]
    if by_entry:
        return jax.tree.map(np.logical_not, entries_of(slices, params))
    assert are_layers(model, params, frozen)
    leaves, flags, fixed = trees.named_leaves(params), {}, {piece.name for piece in slices}
    for leaf, shape in piece_shapes(model.groups, params).items():
        moving = np.array([piece not in fixed for piece in pieces_of(leaf, shape)])
        flags[leaf] = moving.reshape(shape and shape + (1,) * (leaves[leaf].ndim - len(shape)))
    return trees.with_leaves(params, flags)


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

    def update(self, gradients: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        change, state = self._optimiser.update(gradients, self._typed(state), params, **extra)
        return change, self._plain(state)

    def initial_state(self, variables: Variables) -> TrainState:
        state = TrainState(np.int32(0), variables, jax.jit(self.init)(variables["params"]))
        return jax.tree.map(np.asarray, state)

    def frozen_from(self, state: TrainState, trainable: Tree) -> TrainState:
        """A frozen part trains on as it is evaluated, or the rest would adapt to other weights."""
        if not self.has_other_weights:
            return state
        own, measured = state.variables["params"], state.evaluated()["params"]
        params = jax.tree.map(np.where, trainable, own, measured)
        held = with_frozen_copies(state.optimiser_state, free_part(params), trainable)
        return jax.device_get(TrainState(state.step, {**state.variables, "params": params}, held))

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

    def apply(
        self,
        state: TrainState,
        loss: jax.Array,
        gradients: Tree,
        trainable: Tree,
        loss_at: Callable[[Tree], jax.Array],
    ) -> TrainState:
        """Leaves that are not `trainable` keep every bit, whatever the momentum or decay.

        `loss_at(params)` is this batch's loss elsewhere, which only a line search calls.
        """
        params, extra = free_part(state.variables["params"]), {"trainable": trainable}
        if not isinstance(self._optimiser, FreezesItself):
            gradients = without_frozen(trainable, gradients)
            extra = {
                "value": loss,
                "grad": gradients,
                "value_fn": lambda tried: loss_at(where_trainable(trainable, tried, params)),
            }
        change, optimiser_state = self.update(gradients, state.optimiser_state, params, **extra)
        moved = where_trainable(trainable, optax.apply_updates(params, change), params)
        variables = {**state.variables, "params": with_free_part(state.variables["params"], moved)}
        optimiser_state = with_frozen_copies(optimiser_state, params, trainable)
        return TrainState(state.step + 1, variables, optimiser_state)
