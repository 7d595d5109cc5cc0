"""The one training loop: a generator of states, many steps to a dispatch."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import devices, trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import Batch, Examples, Plan, Table, make_layout
from trace_jax.errors import TraceError, require, unknown
from trace_jax.models.model import Model, Variables, is_packed, layer_of
from trace_jax.training.optimiser import TrainConfig, TrainState, apply_gradients
from trace_jax.trees import Tree

# A dispatch covers about this many tokens: enough to hide its cost, and soon over for Ctrl-C.
_DISPATCH_TOKENS = {"cpu": 2**16, "accelerator": 2**20}
_MAX_DISPATCH_STEPS = 256


class Diverged(TraceError):
    def __init__(self, step: int, lane: int) -> None:
        super().__init__(
            f"The loss stopped being finite at step {step}. The last good state is kept. "
            "Train into a new folder with a lower --learning_rate, or with --clip_norm."
        )
        self.step, self.lane = step, lane


class Lane(NamedTuple):
    """One of the runs that advance together: a seed of a sweep, or a fork with layers frozen."""

    state: TrainState
    seed: int
    frozen: tuple[str, ...] = ()


def layer_names(params: Tree) -> list[str]:
    return list(dict.fromkeys(layer_of(leaf) for leaf in trees.named_leaves(params)))


def trainable_mask(params: Tree, frozen: Sequence[str]) -> Tree:
    for layer in frozen:
        if layer not in layer_names(params):
            raise unknown("layer", layer, layer_names(params))
    flags = {leaf: np.bool_(layer_of(leaf) not in frozen) for leaf in trees.named_leaves(params)}
    return trees.with_leaves(params, flags)


def _check_finite(losses: Sequence[tuple[int, jax.Array]], states: Sequence[TrainState]) -> None:
    """`losses` has each dispatch's first step and its losses [lanes, steps]."""
    for start, loss in losses:
        for offset, lane in np.argwhere(~np.isfinite(np.asarray(loss).reshape(len(states), -1).T)):
            raise Diverged(start + int(offset), int(lane))
    for lane, state in enumerate(states):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise Diverged(int(state.step), lane)


class Trainer:
    """A model, its data and its compiled steps, which every seed and fork shares.

    One lane spreads each batch over the devices of all hosts. Several lanes run as one `vmap`ped
    program and are themselves dealt out over the devices.
    """

    def __init__(self, model: Model, examples: Examples, config: TrainConfig) -> None:
        self.model, self.config = model, config
        self.layout = make_layout(examples, packed=is_packed(model), share=config.share_support)
        self.batch_size = min(config.batch_size, len(self.layout))
        self.steps_per_epoch = sampling.steps_per_epoch(self.layout, self.batch_size)
        self._tight, self._roomy = sampling.capacities(self.layout, self.batch_size)
        tokens = self._tight.chunks * self._tight.rows * self.layout.row_length
        budget = _DISPATCH_TOKENS["cpu" if jax.default_backend() == "cpu" else "accelerator"]
        self.dispatch_steps = int(np.clip(budget // tokens, 1, _MAX_DISPATCH_STEPS))
        self._program = functools.cache(self._compile)

    def _gradient(
        self, variables: Variables, batch: Batch, key: jax.Array, weight: jax.Array
    ) -> Any:
        def loss(params: Tree) -> tuple[jax.Array, Variables]:
            current = {**variables, "params": params}
            if self.model.learner is not None:
                total, updated = self.model.learner(current, batch, key)
                return total / weight, updated
            return self.model.loss(current, batch, key)[0] / weight, {}

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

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

        def add_chunk(chunk: Any, sums: Any) -> Any:
            part = trees.take(plan, chunk)
            if rows is not None:
                part = Plan._make([*jax.lax.with_sharding_constraint(part[:3], rows), part.readout])
            key = jax.random.fold_in(step_key, chunk)
            batch = self.layout.gather(table, part)
            (loss, updated), gradients = self._gradient(sums[0], batch, key, weight)
            if sums[1] is not None:
                loss, gradients = jax.tree.map(jnp.add, sums[1], (loss, gradients))
            return {**sums[0], **updated}, (loss, gradients)

        if len(plan.cells) == 1:
            variables, (loss, gradients) = add_chunk(0, (state.variables, None))
        else:
            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, state.variables["params"])
            variables, (loss, gradients) = jax.lax.fori_loop(
                0, len(plan.cells), add_chunk, (state.variables, zeros)
            )
        state = state._replace(variables=variables)
        return apply_gradients(self.config, state, gradients, trainable), loss

    def _compile(self, lanes: int) -> tuple[Any, Any, Any, Table]:
        used = jax.devices() if lanes == 1 else devices.dividing(jax.devices(), lanes)
        whole, split = devices.sharding(used, split=False), devices.sharding(used, split=True)
        rows = split if lanes == 1 and len(used) > 1 else None

        def advance(
            state: TrainState, seed: Any, trainable: Tree, plans: Plan, table: Table, count: Any
        ) -> Any:
            # The count is data, so that any number of steps runs the same compiled step.
            def body(index: jax.Array, carry: Any) -> Any:
                plan = trees.take(plans, index)
                state, loss = self._step(carry[0], seed, trainable, table, plan, rows)
                return state, carry[1].at[index].set(loss)

            return jax.lax.fori_loop(0, count, body, (state, jnp.zeros(len(plans.cells))))

        home = whole if lanes == 1 else split
        program = advance if lanes == 1 else jax.vmap(advance, in_axes=(0, 0, 0, 0, None, None))
        compiled = jax.jit(program, donate_argnums=0, out_shardings=(home, whole))
        collect = (
            (lambda x: x) if jax.process_count() == 1 else jax.jit(lambda x: x, out_shardings=whole)
        )
        return compiled, collect, home, devices.put(self.layout.table, whole)

    def _plans(self, seeds: Sequence[int], start: int, stop: int) -> tuple[list[Plan], int]:
        """Plans for the next dispatch, and its length. A rare oversized batch goes by itself."""
        steps = range(start, min(stop, start + self.dispatch_steps))
        plan = functools.partial(sampling.plan_steps, self.layout, self.batch_size)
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
        trainable = together(
            [trainable_mask(lane.state.variables["params"], lane.frozen) for lane in lanes]
        )
        for stop in stops:
            losses = []
            while step < stop:
                plans, count = self._plans([lane.seed for lane in lanes], step, stop)
                state, loss = program(state, seeds, trainable, together(plans), table, count)
                losses.append((step, loss))
                step += count
            copy = jax.tree.map(np.array, collect(state))
            states = [copy] if len(lanes) == 1 else [trees.take(copy, i) for i in range(len(lanes))]
            _check_finite(losses, states)
            yield states
