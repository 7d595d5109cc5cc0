"""Interventions: changes to training from some step on, which a fork tests against its twin.

A new kind is a subclass of `Intervention` here, and a field of `spec.Forking` for its flag.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax.batches.layout import Layout, Mixture, Table
from trace_jax.batches.sampling import fixed_batches
from trace_jax.checkpoints.optimisers import AdamState, with_frozen_copies
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.models.parts import Part, entries_of, part_named
from trace_jax.tracing.sites import sites_in
from trace_jax.training import clamps
from trace_jax.training.optimiser import LossAt, TrainState, Updater
from trace_jax.training.statistics import moving_statistics
from trace_jax.trees import Tree, digest, free_part, is_free, take

NOTHING = "none"  # the name of a fork that changes nothing
Update = Callable[[Tree, Tree, Tree, jax.Array, LossAt], tuple[Tree, Tree]]  # as `Updater.update`


class Training(NamedTuple):
    """What an intervention is applied to. Only the shapes of the variables are read."""

    model: Model
    variables: Variables  # those of a state
    fixed: Variables  # further collections that the model reads
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Intervention:
    """This class changes nothing. A subclass overrides what it needs.

    The class fixes the compiled program, through its static methods. An instance only supplies
    that program with `arrays`. So a fork runs the very operations that its twin does, and the two
    cannot differ by rounding. A subclass's defaults must change nothing, since they make the twin.
    """

    kind: ClassVar[str] = NOTHING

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

    def arrays(self, training: Training) -> Tree:
        """Of the same shapes for every instance of the class. Raises if it does not fit."""
        return ()

    def adam(self, found: AdamState) -> AdamState:
        """What signals are told of Adam, from what the optimiser's own state says."""
        return found

    def measuring(self, model: Model) -> Model:
        """The one that signals measure, with the same variables."""
        return model

    @staticmethod
    def start(state: TrainState, arrays: Tree, updater: Updater) -> TrainState:
        """On the host, whenever training starts or resumes."""
        return state

    @staticmethod
    def examples(table: Table, arrays: Tree) -> Table:
        """What batches are gathered from."""
        return table

    @staticmethod
    def model(model: Model, arrays: Tree) -> Model:
        """The one that is trained."""
        return model

    @staticmethod
    def optimiser(inner: Update, arrays: Tree) -> Update:
        """It must keep the state of `inner`, which it takes over from the run."""
        return inner

    @staticmethod
    def after_step(before: TrainState, after: TrainState, weight: Any, arrays: Tree) -> TrainState:
        """`weight` is that of the step's whole batch."""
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

    def arrays(self, training: Training) -> Variables:
        model, variables, params = training.model, training.variables, training.variables["params"]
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
    def after_step(before: TrainState, after: TrainState, weight: Any, arrays: Tree) -> TrainState:
        return after._replace(variables=_where(arrays, after.variables, before.variables))


@dataclasses.dataclass(frozen=True)
class ScaleRate(Intervention):
    """Each update is multiplied by a factor, on top of the run's own schedule."""

    factor: float = 1.0
    kind = "rate"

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

    def arrays(self, training: Training) -> Tree:
        return np.float32(self.factor)

    def adam(self, found: AdamState) -> AdamState:
        return found._replace(learning_rate=self.factor * found.learning_rate)

    @staticmethod
    def optimiser(inner: Update, arrays: Tree) -> Update:
        def update(*arguments: Any) -> tuple[Tree, Tree]:
            change, state = inner(*arguments)
            return optax.tree_utils.tree_scale(arrays, change), state

        return update


def _is_schedule(node: Any) -> bool:
    """Whether it is where optax counts the steps of a schedule."""
    return type(node).__name__.endswith("ScheduleState")


@dataclasses.dataclass(frozen=True)
class Reweight(Intervention):
    """The weights of some `rows` of the training examples are multiplied by a factor.

    The batches are the twin's, and each one's loss is the mean over what is left of it.
    """

    name: str = NOTHING
    rows: Sequence[int] = dataclasses.field(default=(), repr=False)
    factor: float = 0.0
    kind = "reweight"

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(sorted(set(map(int, self.rows)))))  # to be hashable
        require(0 <= self.factor < math.inf, f"weight is {self.factor}; give one of 0 or more.")

    @property
    def words(self) -> str:
        examples = "1 example" if len(self.rows) == 1 else f"{len(self.rows):,} examples"
        change = f"weighted × {self.factor:.15g}" if self.factor else "left out"
        return f"{examples} {change}" if self.rows else "every example kept"

    def description(self, model: Model, params: Tree, updater: Updater) -> dict[str, Any]:
        # By this, a stored fork of the same name is known to be of other examples.
        covers = [f"rows {digest(np.array(self.rows, np.int64))} × {self.factor:.15g}"]
        return super().description(model, params, updater) | {"covers": covers}

    def arrays(self, training: Training) -> Mixture:
        count = training.layout.examples
        require(
            all(0 <= row < count for row in self.rows),
            f"{self.name} names an example that is not among the run's {count:,}. Count from 0.",
        )
        factors, shown = np.ones(count, np.float32), np.arange(count, dtype=np.int32)
        factors[list(self.rows)] = self.factor
        kept, dropped = shown[factors > 0], factors == 0
        require(len(kept), f"{self.name} leaves no example to train on. Name fewer.")
        # A random sample of those that are kept, so that batch statistics are not biased.
        shown[dropped] = np.random.default_rng(0).choice(kept, dropped.sum())
        return Mixture(factors, shown)

    @staticmethod
    def examples(table: Table, arrays: Mixture) -> Table:
        return table._replace(mixture=arrays)

    @staticmethod
    def after_step(before: TrainState, after: TrainState, weight: Any, arrays: Tree) -> TrainState:
        """An empty batch moves nothing but the schedule, which keeps pace with the twin's."""

        def chosen(new: Any, old: Any) -> Any:
            return new if _is_schedule(new) else jnp.where(weight > 0, new, old)

        return jax.tree.map(chosen, after, before._replace(step=after.step), is_leaf=_is_schedule)


@dataclasses.dataclass(frozen=True)
class Clamp(Intervention):
    """Some heads' attention is held at a pattern, or their output or a block's at zero.

    `text` is such as `L0H0:previous_token+feed_forward_1:zero`. The fork is also measured so.
    """

    text: str = NOTHING
    kind = "clamp"

    @property
    def _held(self) -> clamps.Held:
        return [] if self.text == NOTHING else clamps.parsed(self.text)

    @property
    def name(self) -> str:
        return "clamp-" + ("+".join(map("-".join, self._held)) or NOTHING)

    @property
    def words(self) -> str:
        held = [f"{part} held at {pattern}" for part, pattern in self._held]
        return " and ".join(held) or "nothing clamped"

    def arrays(self, training: Training) -> list[np.ndarray]:
        inputs = take(fixed_batches(training.layout, np.arange(1), None)[0], 0).inputs
        variables = training.fixed | training.variables
        sites = sites_in(lambda own: training.model.apply(own, inputs, None), variables)
        return clamps.codes_for(self._held, sites)

    def measuring(self, model: Model) -> Model:
        return clamps.clamped(model, functools.partial(clamps.codes_for, self._held))

    @staticmethod
    def model(model: Model, arrays: Tree) -> Model:
        return clamps.clamped(model, lambda sites: arrays)
