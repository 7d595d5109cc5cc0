"""The one training loop: a generator of states.

A dispatch is one call of the compiled program, which runs many steps. A lane is one training in
that program. Several seeds of a sweep, or several forks of a run, advance side by side as lanes:
their states are stacked, and `jax.vmap` runs the same step on each.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trace_jax import devices, trees
from trace_jax.batches.layout import (
    Arrays,
    Capacity,
    Draw,
    Examples,
    Layout,
    Plan,
    Table,
    arrays_of,
    make_layout,
    plan_of,
)
from trace_jax.batches.sampling import Stream, units_at
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables, is_packed, training_loss
from trace_jax.training.interventions import Intervention, Training
from trace_jax.training.optimiser import TrainState, Updater
from trace_jax.trees import Tree, free_part, with_free_part

_SOUND = -1  # in place of the step at which a lane diverged
_LEAN_CHUNK_TOKENS = 512  # on a CPU, enough to outweigh adding up the chunks' gradients
_COPIES_HELD = 4  # of a state: being saved, being looked at, and a dispatch's input and output


class Lane(NamedTuple):
    """Where one training starts, the seed of its batches and dropout, and what it changes."""

    state: TrainState
    seed: int
    intervention: Intervention = Intervention()


@dataclasses.dataclass(frozen=True, eq=False)
class Reached:
    """One lane at a stop. A part of its state is copied to the host only if it is asked for."""

    step: int
    held: TrainState  # of all lanes, stacked if `lane` is a number
    lane: int | None = None
    diverged_at: int | None = None  # the step at which its loss or state stopped being finite
    has_other_weights: bool = False

    def _on_host(self, part: Tree) -> Tree:
        part = jax.device_get(part)
        return part if self.lane is None else trees.take(part, self.lane)

    @functools.cached_property
    def variables(self) -> Variables:
        """Those to evaluate, which with a schedule-free optimiser are not the state's."""
        if self.has_other_weights:
            return self.state.evaluated()
        return self._on_host(self.held.variables)

    @functools.cached_property
    def state(self) -> TrainState:
        return self._on_host(self.held)


class _InOnePiece(Layout):
    def chunk_rows(self, tokens: int) -> int:
        return len(self)


class _InSmallPieces(Layout):
    def chunk_rows(self, tokens: int) -> int:
        return super().chunk_rows(min(tokens, _LEAN_CHUNK_TOKENS))


class _Program(NamedTuple):
    advance: Callable[..., tuple[TrainState, jax.Array]]
    keep: Callable[[Tree], Tree]  # in a form that this host can read, even after the next dispatch
    home: Any  # the sharding of what each lane has of its own
    home_of_state: Callable[[TrainState], Any]  # that, or a sharding for each leaf
    shared: tuple[Arrays, Variables]  # by all lanes: the examples and the fixed collections


class _Stop(NamedTuple):
    """Its arrays may still be being computed."""

    step: int
    state: TrainState
    diverged_at: jax.Array


def _first(known: jax.Array, sound: jax.Array, step: jax.Array) -> jax.Array:
    return jnp.where((known == _SOUND) & ~sound, step, known)


def _one_behind(stops: Iterator[_Stop]) -> Iterator[_Stop]:
    """Each comes once the next is dispatched, so that the device works while the host looks."""
    return (
        stop for stop, _ in itertools.pairwise(itertools.chain(stops, [None])) if stop is not None
    )


class Trainer:
    """A model, its data and its compiled steps, which every seed and fork shares.

    One lane spreads each batch over the devices of all hosts, and its state too if that is large.
    Several lanes run as one `vmap`ped program and are themselves dealt out over the devices. Their
    interventions must be of one kind.

    A `repeatable` program gives the same bits each time, on a GPU too. A large batch is run in
    pieces, unless it must be `whole`, as for batch statistics. `lean` makes the pieces small on a
    CPU, so that little of a batch is padding; it rounds differently and draws other dropout.

    The model also reads the collections in `fixed`, such as an adapter's base. They are in no
    state, and a device holds them once.
    """

    def __init__(
        self,
        model: Model,
        examples: Examples,
        updater: Updater,
        batch_size: int,
        *,
        share_support: bool = False,
        repeatable: bool = False,
        whole: bool = False,
        lean: bool = False,
        fixed: Mapping[str, Tree] | None = None,
    ) -> None:
        self.model, self.updater, self._hardware = model, updater, devices.current_hardware()
        self.fixed = dict(fixed or {})
        self.layout = make_layout(examples, packed=is_packed(model), share=share_support)
        if whole:
            self.layout = _InOnePiece(**vars(self.layout))
        elif lean and self._hardware.is_host:
            self.layout = _InSmallPieces(**vars(self.layout))
        self.batch_size = min(batch_size, len(self.layout))
        self.stream = Stream(self.layout, self.batch_size, self._hardware.dispatch_tokens)
        self._options = dict(self._hardware.repeatable) if repeatable else {}
        self._program: Callable[..., _Program] = functools.cache(self._compile)
        self._shared: Callable[..., tuple[Arrays, Variables]] = functools.cache(self._place)

    def rows_at(self, seed: int, step: int) -> list[int]:
        """The examples in the batch that takes a training from `step` to `step + 1`."""
        units = units_at(self.layout, self.batch_size, seed, step)
        return np.unique(self.layout.units.origin[units[units >= 0]] // self.layout.width).tolist()

    def arrays(self, intervention: Intervention, variables: Variables) -> Tree:
        """The intervention's, for a state with such variables. Raises if it does not fit."""
        return intervention.arrays(Training(self.model, variables, self.fixed, self.layout))

    def _place(self, whole: Any) -> tuple[Arrays, Variables]:
        return devices.put(arrays_of(self.layout), whole), jax.device_put(self.fixed, whole)

    def _step(
        self,
        kind: type[Intervention],
        rows: Any,
        state: TrainState,
        seed: jax.Array,
        changes: Tree,
        fixed: Variables,
        table: Table,
        plan: Plan,
    ) -> tuple[TrainState, jax.Array]:
        """The next state and the loss, from the gradient of a planned batch, a chunk at a time.

        `changes` are the arrays of an intervention of this `kind`. `rows` is the sharding of a
        batch's rows, if it has one.
        """
        step_key = jax.random.fold_in(jax.random.key(seed), state.step)
        model, table = kind.model(self.model, changes), kind.examples(table, changes)
        weight = jnp.sum(self.layout.weights_at(table, plan.cells))

        def chunk_loss(free: Tree, variables: Variables, chunk: Any) -> tuple[jax.Array, Any]:
            part = trees.take(plan, chunk)
            if rows is not None:
                spread = {name: getattr(part, name) for name in ("cells", "sources", "segments")}
                part = part._replace(**jax.lax.with_sharding_constraint(spread, rows))
            batch, key = self.layout.gather(table, part), jax.random.fold_in(step_key, chunk)
            params = with_free_part(variables["params"], free)
            total, updated = training_loss(
                model, {**fixed, **variables, "params": params}, batch, key
            )
            carried = {name: updated.get(name, old) for name, old in variables.items()}
            return total / jnp.maximum(weight, 1e-30), carried

        def loss_at(free: Tree) -> jax.Array:
            chunks = jnp.arange(len(plan.cells))
            return jax.lax.map(lambda c: chunk_loss(free, state.variables, c)[0], chunks).sum()

        params = free_part(state.variables["params"])
        differentiated = jax.value_and_grad(chunk_loss, has_aux=True)

        def add_chunk(chunk: Any, carry: tuple[Variables, Any]) -> tuple[Variables, Any]:
            variables, sums = carry
            (loss, variables), gradients = differentiated(
                free_part(variables["params"]), variables, chunk
            )
            return variables, jax.tree.map(jnp.add, sums, (loss, gradients))

        if len(plan.cells) == 1:
            (loss, variables), gradients = differentiated(params, state.variables, 0)
        else:
            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
            # There is room for longer examples than most batches have, so late chunks are empty.
            filled = jnp.max(jnp.arange(1, len(plan.cells) + 1) * (plan.cells >= 0).any((1, 2)))
            variables, (loss, gradients) = jax.lax.fori_loop(
                0, filled, add_chunk, (state.variables, zeros)
            )
        update = kind.optimiser(self.updater.update, changes)
        change, optimiser_state = update(gradients, state.optimiser_state, params, loss, loss_at)
        moved = with_free_part(variables["params"], optax.apply_updates(params, change))
        after = TrainState(state.step + 1, {**variables, "params": moved}, optimiser_state)
        return kind.after_step(state, after, weight, changes), loss

    def _compile(
        self, kind: type[Intervention], lanes: int, watched: tuple[bool, ...], is_large: bool
    ) -> _Program:
        """A large state is updated in place, and so must go to the host to be kept.

        `watched` says which leaves of a state must stay finite.
        """
        used = jax.devices() if lanes == 1 else devices.sharing(jax.devices(), lanes)[0]
        whole, split = devices.sharding(used, split=False), devices.sharding(used, split=True)
        home = whole if lanes == 1 else split
        shares_batch = lanes == 1 and len(used) > 1
        shares_state = shares_batch and is_large
        step = functools.partial(self._step, kind, split if shares_batch else None)

        def home_of_state(state: TrainState) -> Any:
            return devices.spread(state, used) if shares_state else home

        def advance(
            state: TrainState,
            own: tuple[jax.Array, jax.Array, Tree, Draw],
            shared: tuple[Arrays, Variables],
            count: jax.Array,  # data, so that any number of steps runs the same compiled step
            capacity: Capacity,
        ) -> tuple[TrainState, jax.Array]:
            """One lane's dispatch."""
            (diverged_at, seed, changes, draws), (arrays, fixed) = own, shared
            plans = jax.vmap(functools.partial(plan_of, self.layout, capacity, arrays))(draws)

            def body(index: jax.Array, carry: Any) -> Any:
                state, diverged_at = carry
                plan = trees.take(plans, index)
                moved, loss = step(state, seed, changes, fixed, arrays.table, plan)
                if shares_state:
                    moved = jax.lax.with_sharding_constraint(moved, home_of_state(moved))
                return moved, _first(diverged_at, jnp.isfinite(loss), state.step)

            state, diverged_at = jax.lax.fori_loop(0, count, body, (state, diverged_at))
            leaves = itertools.compress(jax.tree.leaves(state), watched)
            sound = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
            return state, _first(diverged_at, sound, state.step)

        compiled = jax.jit(
            advance if lanes == 1 else jax.vmap(advance, (0, 0, None, None, None)),
            static_argnums=4,
            donate_argnums=(0,) if is_large else (),
            out_shardings=(None if shares_state else home, home),
            compiler_options=self._options,
        )
        gathered = jax.jit(lambda tree: tree, out_shardings=whole)

        def readable(tree: Tree) -> Tree:
            return tree if jax.process_count() == 1 else gathered(tree)

        def keep(tree: Tree) -> Tree:
            """No device has room for all of a large one."""
            return (
                jax.tree.map(lambda x: np.array(readable(x)), tree) if is_large else readable(tree)
            )

        return _Program(compiled, keep, home, home_of_state, self._shared(whole))

    def _stops(self, lanes: Sequence[Lane], stops: Iterable[int]) -> Iterator[_Stop]:
        step, variables = int(lanes[0].state.step), lanes[0].state.variables
        # Some optimisers start from an infinity, such as the best loss so far.
        start = jax.tree.leaves(self.updater.initial_state(variables))
        watched = tuple(bool(np.isfinite(leaf).all()) for leaf in start)
        on_a_device = trees.size_in_bytes(start) * -(-len(lanes) // jax.device_count())
        is_large = _COPIES_HELD * on_a_device > devices.memory_budget()
        (kind,) = {type(lane.intervention) for lane in lanes}
        program = self._program(kind, len(lanes), watched, is_large)

        def together(parts: Sequence[Tree], home: Any = program.home) -> Tree:
            return devices.put(parts[0] if len(lanes) == 1 else trees.stack(parts), home)

        changes = [self.arrays(lane.intervention, variables) for lane in lanes]
        seeds, starts = [lane.seed for lane in lanes], zip(lanes, changes, strict=True)
        states = [kind.start(lane.state, own, self.updater) for lane, own in starts]
        state = together(states, program.home_of_state(states[0]))
        diverged_at = together([np.int32(_SOUND)] * len(lanes))
        constant = together(list(zip(map(np.uint32, seeds), changes, strict=True)))
        # Padding rows have no weight in the loss, but they would enter batch statistics.
        exact = set(variables) != {"params"}
        for stop in stops:
            while step < stop:
                draws, count, capacity = self.stream.next_dispatch(seeds, step, stop, exact)
                own = diverged_at, *constant, together(draws)
                state, diverged_at = program.advance(state, own, program.shared, count, capacity)
                step += count
            yield _Stop(step, *program.keep((state, diverged_at)))

    def train(self, lanes: Sequence[Lane], stops: Iterable[int]) -> Iterator[list[Reached]]:
        """Yield every lane at each of the rising steps `stops`. One that diverges runs on."""
        require(len({int(lane.state.step) for lane in lanes}) == 1, "Lanes must start together.")
        width = 1 if len(lanes) == 1 else devices.sharing(jax.devices(), len(lanes))[1]
        reached = self._stops([*lanes, *[lanes[-1]] * (width - len(lanes))], stops)
        other = self.updater.has_other_weights
        for step, state, flags in reached if self._hardware.is_host else _one_behind(reached):
            yield [
                Reached(
                    step, state, lane if width > 1 else None, None if at == _SOUND else at, other
                )
                for lane, at in enumerate(np.ravel(flags)[: len(lanes)].tolist())
            ]
