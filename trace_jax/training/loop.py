"""The one training loop: a generator of states.

A dispatch is one call of the compiled program, which runs many steps. A lane is one training in
that program. Several seeds of a sweep, or several forks of a run, advance side by side as lanes:
their states are stacked, and `jax.vmap` runs the same step on each.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import devices, trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import Examples, Plan, Table, make_layout
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Model, Variables, is_packed, training_loss
from trace_jax.parameters import free_part, with_free_part
from trace_jax.training.updates import TrainState, Updater, trainable_mask
from trace_jax.trees import Tree

# A dispatch covers about this many tokens: enough to hide its cost, and soon over for Ctrl-C.
_DISPATCH_TOKENS = {"cpu": 2**16, "accelerator": 2**20}
_MAX_DISPATCH_STEPS = 256


class Diverged(TraceError):
    def __init__(self, step: int, lane: int) -> None:
        super().__init__(
            f"The loss stopped being finite at step {step}. The last good state is kept. "
            "Train into a new folder with a lower learning rate, or with a clipped gradient "
            "(--learning_rate, --clip_norm)."
        )
        self.step, self.lane = step, lane


class Lane(NamedTuple):
    """Where one training starts, the seed of its batches and dropout, and its frozen parts."""

    state: TrainState
    seed: int
    frozen: tuple[str, ...] = ()


def _finite_leaves(state: TrainState) -> np.ndarray:
    return np.array([np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)])


def _check_finite(
    losses: Sequence[tuple[int, jax.Array]], states: Sequence[TrainState], watched: np.ndarray
) -> None:
    """`losses` has each dispatch's first step and its losses [lanes, steps]."""
    for start, loss in losses:
        for offset, lane in np.argwhere(~np.isfinite(np.asarray(loss).reshape(len(states), -1).T)):
            raise Diverged(start + int(offset), int(lane))
    for lane, state in enumerate(states):
        if not _finite_leaves(state)[watched].all():
            raise Diverged(int(state.step), lane)


class Trainer:
    """A model, its data and its compiled steps, which every seed and fork shares.

    One lane spreads each batch over the devices of all hosts. Several lanes run as one `vmap`ped
    program and are themselves dealt out over the devices. Only with `by_entry` can a lane freeze
    anything but layers. That is another program, which may round differently.
    """

    def __init__(
        self,
        model: Model,
        examples: Examples,
        updater: Updater,
        batch_size: int,
        *,
        share_support: bool = False,
        by_entry: bool = False,
    ) -> None:
        self.model, self.updater, self.by_entry = model, updater, by_entry
        self.layout = make_layout(examples, packed=is_packed(model), share=share_support)
        self.batch_size = min(batch_size, len(self.layout))
        self.steps_per_epoch = sampling.steps_per_epoch(self.layout, self.batch_size)
        self._tight, self._roomy = sampling.capacities(self.layout, self.batch_size)
        tokens = self._tight.chunks * self._tight.rows * self.layout.row_length
        budget = _DISPATCH_TOKENS["cpu" if jax.default_backend() == "cpu" else "accelerator"]
        self.dispatch_steps = int(np.clip(budget // tokens, 1, _MAX_DISPATCH_STEPS))
        self._program = functools.cache(self._compile)

    def _step(
        self,
        state: TrainState,
        seed: jax.Array,
        trainable: Tree,
        table: Table,
        plan: Plan,
        rows: Any,
    ) -> tuple[TrainState, jax.Array]:
        step_key = jax.random.fold_in(jax.random.key(seed), state.step)
        weight = jnp.maximum(jnp.sum(table.weights[plan.cells] * (plan.cells >= 0)), 1e-30)

        def chunk_loss(free: Tree, variables: Variables, chunk: Any) -> tuple[jax.Array, Any]:
            part = trees.take(plan, chunk)
            if rows is not None:
                spread = {name: getattr(part, name) for name in ("cells", "sources", "segments")}
                part = part._replace(**jax.lax.with_sharding_constraint(spread, rows))
            batch, key = self.layout.gather(table, part), jax.random.fold_in(step_key, chunk)
            params = with_free_part(variables["params"], free)
            total, updated = training_loss(self.model, {**variables, "params": params}, batch, key)
            return total / weight, {**variables, **updated}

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
            variables, (loss, gradients) = jax.lax.fori_loop(
                0, len(plan.cells), add_chunk, (state.variables, zeros)
            )
        stepped = state._replace(variables=variables)
        return self.updater.apply(stepped, loss, gradients, trainable, loss_at), loss

    def _compile(self, lanes: int) -> tuple[Any, Any, Any, Table]:
        used = jax.devices() if lanes == 1 else devices.dividing(jax.devices(), lanes)
        whole, split = devices.sharding(used, split=False), devices.sharding(used, split=True)
        rows = split if lanes == 1 and len(used) > 1 else None

        def advance(
            state: TrainState, seed: Any, trainable: Tree, plans: Plan, table: Table, count: Any
        ) -> Any:
            # The count is data, so that any number of steps runs the same compiled step.
            def body(index: jax.Array, carry: Any) -> Any:
                (state, losses), plan = carry, trees.take(plans, index)
                state, loss = self._step(state, seed, trainable, table, plan, rows)
                return state, losses.at[index].set(loss)

            return jax.lax.fori_loop(0, count, body, (state, jnp.zeros(len(plans.cells))))

        home = whole if lanes == 1 else split
        program = advance if lanes == 1 else jax.vmap(advance, in_axes=(0, 0, 0, 0, None, None))
        compiled = jax.jit(program, donate_argnums=0, out_shardings=(home, whole))
        collect = (
            (lambda x: x) if jax.process_count() == 1 else jax.jit(lambda x: x, out_shardings=whole)
        )
        return compiled, collect, home, devices.put(self.layout.table, whole)

    def _plans(
        self, seeds: Sequence[int], start: int, stop: int, unpadded: bool
    ) -> tuple[list[Plan], int]:
        """Plans for the next dispatch, and its length. A rare oversized batch goes by itself.

        So does an epoch's short last batch if it must be `unpadded`, in a program of its own size.
        """
        plan = functools.partial(sampling.plan_steps, self.layout, self.batch_size)
        if unpadded and (short := len(self.layout) % self.batch_size):
            last_of_epoch = start + -(start + 1) % self.steps_per_epoch
            if start == last_of_epoch:
                exact = sampling.capacities(self.layout, short)[1]
                return [plan(seed, range(start, start + 1), exact)[0] for seed in seeds], 1
            stop = min(stop, last_of_epoch)
        steps = range(start, min(stop, start + self.dispatch_steps))
        planned = {seed: plan(seed, steps, self._tight) for seed in set(seeds)}
        fits = np.all([fit for _, fit in planned.values()], axis=0)
        if not fits[0]:
            return [plan(seed, steps[:1], self._roomy)[0] for seed in seeds], 1
        padded = np.arange(self.dispatch_steps).clip(max=len(steps) - 1)
        return [trees.take(planned[s][0], padded) for s in seeds], int(fits.cumprod().sum())

    def train(self, lanes: Sequence[Lane], stops: Iterable[int]) -> Iterator[list[TrainState]]:
        """Yield every lane's state, as host copies, at each of the rising steps `stops`."""
        step = int(lanes[0].state.step)
        require(all(int(lane.state.step) == step for lane in lanes), "Lanes must start together.")
        program, collect, home, table = self._program(len(lanes))

        def together(parts: Sequence[Tree]) -> Tree:
            return devices.put(parts[0] if len(lanes) == 1 else trees.stack(parts), home)

        state = together([lane.state for lane in lanes])
        seeds = together([np.uint32(lane.seed) for lane in lanes])
        variables = lanes[0].state.variables
        mask_of = functools.partial(trainable_mask, self.model, variables["params"])
        trainable = together([mask_of(lane.frozen, self.by_entry) for lane in lanes])
        # Padding rows have no weight in the loss, but they would enter batch statistics.
        unpadded = set(variables) != {"params"}
        # Some optimisers start from an infinity, such as the best loss so far.
        watched = _finite_leaves(self.updater.initial_state(variables))
        for stop in stops:
            losses = []
            while step < stop:
                plans, count = self._plans([lane.seed for lane in lanes], step, stop, unpadded)
                state, loss = program(state, seeds, trainable, together(plans), table, count)
                losses.append((step, loss))
                step += count
            copy = jax.tree.map(np.array, collect(state))
            states = [copy] if len(lanes) == 1 else [trees.take(copy, i) for i in range(len(lanes))]
            _check_finite(losses, states, watched)
            yield states
