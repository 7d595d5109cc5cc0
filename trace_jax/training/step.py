"""One training step: the gradient of a planned batch, a chunk at a time, and the update."""

from typing import Any

import jax
import jax.numpy as jnp

from trace_jax import trees
from trace_jax.batches.packing import Layout, Plan, Table
from trace_jax.models.model import Model, Variables, training_loss
from trace_jax.parameters import free_part, with_free_part
from trace_jax.training.updates import TrainState, Updater, where_trainable
from trace_jax.trees import Tree


def training_step(
    state: TrainState,
    seed: jax.Array,
    trainable: Variables,
    table: Table,
    plan: Plan,
    *,
    model: Model,
    layout: Layout,
    updater: Updater,
    rows: Any,
) -> tuple[TrainState, jax.Array]:
    """The next state and the loss. `rows` is the sharding of a batch's rows, if it has one."""
    step_key = jax.random.fold_in(jax.random.key(seed), state.step)
    weight = jnp.maximum(jnp.sum(table.weights[plan.cells] * (plan.cells >= 0)), 1e-30)

    def chunk_loss(free: Tree, variables: Variables, chunk: Any) -> tuple[jax.Array, Any]:
        part = trees.take(plan, chunk)
        if rows is not None:
            spread = {name: getattr(part, name) for name in ("cells", "sources", "segments")}
            part = part._replace(**jax.lax.with_sharding_constraint(spread, rows))
        batch, key = layout.gather(table, part), jax.random.fold_in(step_key, chunk)
        params = with_free_part(variables["params"], free)
        total, updated = training_loss(model, {**variables, "params": params}, batch, key)
        masked = [name for name in updated if name in trainable]
        held = {x: where_trainable(trainable[x], updated[x], variables[x]) for x in masked}
        return total / weight, {**variables, **updated, **held}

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
    return updater.apply(stepped, loss, gradients, trainable["params"], loss_at), loss
