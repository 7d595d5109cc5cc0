"""Interventions: changes to training from some step on, which a fork tests against its twin.

A new kind is a subclass of `Intervention` here, and a field of `spec.Forking` for its flag.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax.checkpoints.optimisers import AdamState, with_frozen_copies
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.models.parts import Part, entries_of, part_named
from trace_jax.training.optimiser import LossAt, TrainState, Updater
from trace_jax.training.statistics import moving_statistics
from trace_jax.trees import Tree, free_part, is_free

NOTHING = "none"  # the name of a fork that changes nothing
Update = Callable[[Tree, Tree, Tree, jax.Array, LossAt], tuple[Tree, Tree]]  # as `Updater.update`


@dataclasses.dataclass(frozen=True)
class Intervention:
    """This class changes nothing. A subclass overrides what it needs.

    The class fixes the compiled program, through its static methods. An instance only supplies
    that program with `arrays`. So a fork runs the very operations that its twin does, and the two
    cannot differ by rounding. A subclass's first field takes each value of its `flag`, and its
    defaults must change nothing, since they make the twin.
    """

    kind: ClassVar[str] = NOTHING
    flag: ClassVar[str] = ""

    @property
    def name(self) -> str:
        """Short, for the fork's folder and for tables."""
        return NOTHING

    @property
    def words(self) -> str:
        """For a sentence, after "with"."""
        return "nothing changed"

    def twin(self) -> Self:
        return type(self)()

    def description(self, model: Model, params: Tree, updater: Updater) -> dict[str, Any]:
        """All that the store and the report know of it. Raises if it cannot be applied."""
        return {"kind": self.kind, "name": self.name, "words": self.words, "covers": None}

    def arrays(self, model: Model, variables: Variables) -> Tree:
        """Of the same shapes for every instance of the class."""
        return ()

    def adam(self, found: AdamState) -> AdamState:
        """What signals are told of Adam, from what the optimiser's own state says."""
        return found

    @staticmethod
    def start(state: TrainState, arrays: Tree, updater: Updater) -> TrainState:
        """On the host, whenever training starts or resumes."""
        return state

    @staticmethod
    def optimiser(inner: Update, arrays: Tree) -> Update:
        """It must keep the state of `inner`, which it takes over from the run."""
        return inner

    @staticmethod
    def after_step(before: Variables, after: Variables, arrays: Tree) -> Variables:
        return after


def _where(moving: Tree, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(jnp.where, moving, new, old)


@dataclasses.dataclass(frozen=True)
class Freeze(Intervention):
    """A part's parameters and running statistics keep every bit, whatever the momentum or decay.

    `part` is a layer, component, block or head, or several with `+` between them. The arrays are
    booleans shaped like the variables, true where those go on moving.
    """

    part: str = NOTHING
    kind = "freeze"
    flag = "frozen"

    @property
    def name(self) -> str:
        return self.part

    @property
    def words(self) -> str:
        return "nothing frozen" if self.part == NOTHING else f"{self.part} frozen"

    def _slices(self, model: Model, params: Tree) -> Part:
        return [] if self.part == NOTHING else part_named(model.groups, params, self.part)

    def description(self, model: Model, params: Tree, updater: Updater) -> dict[str, Any]:
        covers = sorted({piece.name for piece in self._slices(model, params)})
        return super().description(model, params, updater) | {"covers": covers}

    def arrays(self, model: Model, variables: Variables) -> Variables:
        params = variables["params"]
        # The optimiser sees a mask or a counter as an empty leaf, which only a scalar fits.
        moving = jax.tree.map(
            lambda frozen, leaf: np.logical_not(frozen) if is_free(leaf) else np.True_,
            entries_of(self._slices(model, params), params),
            params,
        )
        return {"params": moving, **moving_statistics(model, variables, moving)}

    @staticmethod
    def start(state: TrainState, arrays: Variables, updater: Updater) -> TrainState:
        """A frozen part trains on as it is evaluated, or the rest would adapt to other weights."""
        if not updater.has_other_weights:
            return state
        own, measured = state.variables["params"], state.evaluated()["params"]
        params = jax.tree.map(np.where, arrays["params"], own, measured)
        held = with_frozen_copies(state.optimiser_state, free_part(params), arrays["params"])
        return jax.device_get(TrainState(state.step, {**state.variables, "params": params}, held))

    @staticmethod
    def optimiser(inner: Update, arrays: Variables) -> Update:
        moving = arrays["params"]

        def update(gradients: Tree, state: Tree, params: Tree, loss: Any, loss_at: LossAt) -> Any:
            # A frozen part's gradient must not use up the others' share of a clipped norm.
            gradients = _where(moving, gradients, jax.tree.map(jnp.zeros_like, gradients))
            change, state = inner(
                gradients, state, params, loss, lambda tried: loss_at(_where(moving, tried, params))
            )
            return change, with_frozen_copies(state, params, moving)

        return update

    @staticmethod
    def after_step(before: Variables, after: Variables, arrays: Variables) -> Variables:
        return _where(arrays, after, before)


@dataclasses.dataclass(frozen=True)
class ScaleRate(Intervention):
    """Each update is multiplied by a factor, on top of the run's own schedule."""

    factor: float = 1.0
    kind = flag = "rate"

    @property
    def name(self) -> str:
        return f"rate-{self.factor:.15g}"

    @property
    def words(self) -> str:
        return f"the learning rate × {self.factor:.15g}"

    def description(self, model: Model, params: Tree, updater: Updater) -> dict[str, Any]:
        require(0 <= self.factor < math.inf, f"rate is {self.factor}; give a factor of 0 or more.")
        require(
            not updater.starts_from_a_copy(),
            "This optimiser keeps a second copy of the weights, which a scaled update would leave "
            "behind, so a fork cannot change its rate. Train a run at each rate, with `sweep`.",
        )
        return super().description(model, params, updater)

    def arrays(self, model: Model, variables: Variables) -> Tree:
        return np.float32(self.factor)

    def adam(self, found: AdamState) -> AdamState:
        return found._replace(learning_rate=self.factor * found.learning_rate)

    @staticmethod
    def optimiser(inner: Update, arrays: Tree) -> Update:
        def update(*arguments: Any) -> tuple[Tree, Tree]:
            change, state = inner(*arguments)
            return optax.tree_utils.tree_scale(arrays, change), state

        return update
