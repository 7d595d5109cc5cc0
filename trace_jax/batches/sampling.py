"""Which examples a training step sees: a function of the seed and the step alone.

The host draws the units and says where each starts, which is a few numbers for each. The device
works out from those where every cell goes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.batches import packing
from trace_jax.batches.packing import Layout, Plan, Table, Units

TRAINING_CHUNK_TOKENS = 2**15
_SIMULATED_BATCHES = 1024


class Capacity(NamedTuple):
    """The static shape of a step: M chunks of R rows with S scored cells."""

    chunks: int
    rows: int
    slots: int


class Draw(NamedTuple):
    """The B units of a step."""

    units: np.ndarray  # [..., B], -1 past the end of an epoch
    starts: np.ndarray  # [..., B], counting through all the step's rows
    orders: np.ndarray  # [..., B, blocks], of each one's exchangeable blocks


class Arrays(NamedTuple):
    """The part of a `Layout` that the device holds."""

    table: Table
    units: Units
    order: Any


def steps_per_epoch(layout: Layout, batch_size: int) -> int:
    return -(-len(layout) // batch_size)


@functools.lru_cache(maxsize=64)
def _epoch_order(units: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    order = np.random.default_rng([seed, epoch, 0]).permutation(units)
    return np.pad(order, (0, -units % batch_size), constant_values=-1).reshape(-1, batch_size)


def units_at(layout: Layout, batch_size: int, seed: int, step: int) -> np.ndarray:
    epoch, index = divmod(step, steps_per_epoch(layout, batch_size))
    return _epoch_order(len(layout), batch_size, seed, epoch)[index]


def capacities(layout: Layout, batch_size: int) -> tuple[Capacity, Capacity]:
    """A tight shape that holds nearly every batch, and a roomy one that holds any."""
    most = layout.chunk_rows(TRAINING_CHUNK_TOKENS)
    # Packing saves rows only where lengths differ, so long uniform examples need few draws.
    draws = _SIMULATED_BATCHES if np.ptp(layout.units.length) else 8
    chosen = np.random.default_rng(0).integers(len(layout), size=(draws, batch_size))
    cells, _, _ = packing.place(layout, chosen)
    spare = int(np.ptp(layout.units.length) > 0)
    chunks, rows = packing.split_evenly(min(batch_size, cells.shape[1] + spare), most)
    scored = packing.scored_mask(layout, packing.into_chunks(cells, chunks, rows)).sum(-1).max(-1)
    slots = min(int(np.ceil(scored.max() + scored.std())), rows * layout.row_length)
    roomy = Capacity(-(-batch_size // rows), rows, rows * layout.row_length)
    return Capacity(chunks, rows, max(1, slots)), roomy


def _block_orders(layout: Layout, batch_size: int, seed: int, steps: range) -> np.ndarray:
    shape = batch_size, layout.exchangeable[0]
    if not layout.exchangeable[0]:
        return np.zeros((len(steps), *shape), np.int32)
    draws = [np.random.default_rng([seed, step, 1]).random(shape) for step in steps]
    return np.argsort(draws, axis=2).astype(np.int32)


def draw_steps(
    layout: Layout, batch_size: int, seed: int, steps: range, capacity: Capacity
) -> tuple[Draw, np.ndarray]:
    """The draws of K `steps`, stacked, and whether each step fits `capacity` [K]."""
    chosen = np.stack([units_at(layout, batch_size, seed, step) for step in steps])
    starts, real = packing.starts_of(layout, chosen), chosen >= 0
    chunk = starts // (capacity.rows * layout.row_length)
    fits = ~np.any(real & (chunk >= capacity.chunks), axis=1)
    places = np.arange(len(steps))[:, None] * capacity.chunks + chunk.clip(max=capacity.chunks - 1)
    scored = np.bincount(
        places.ravel(), (layout.scored[chosen] * real).ravel(), len(steps) * capacity.chunks
    )
    fits &= scored.reshape(len(steps), -1).max(1) <= capacity.slots
    orders = _block_orders(layout, batch_size, seed, steps)
    return Draw(chosen.astype(np.int32), starts.astype(np.int32), orders), fits


def arrays_of(layout: Layout) -> Arrays:
    return Arrays(layout.table, layout.units, layout.order)


def plan_of(layout: Layout, capacity: Capacity, arrays: Arrays, draw: Draw) -> Plan:
    """One step's plan, worked out on the device. `arrays` are the layout's, as it holds them."""
    table, (origin, trunk, start, length) = arrays.table, trees.take(arrays.units, draw.units)
    index = jnp.arange(layout.row_length)[:, None]
    cells = index + jnp.where(index < trunk, origin, start - trunk)  # [L, B], as are the next
    cells = sources = cells if arrays.order is None else arrays.order[cells]
    segments = jnp.broadcast_to(jnp.arange(len(draw.units)), cells.shape)
    blocks, block_length = layout.exchangeable
    real = table.branches[cells] >= 0
    if blocks:
        block = table.positions[cells] // block_length
        moved = (draw.orders[segments, block.clip(0, blocks - 1)] - block) * block_length
        sources = jnp.where(real & (block < blocks), cells + moved, cells)
    shape = capacity.chunks, capacity.rows, layout.row_length
    # What is not part of a unit goes beyond the end, each to a place of its own.
    beyond = math.prod(shape) + jnp.arange(cells.size).reshape(cells.shape)
    places = jnp.where((index < length) & (draw.units >= 0), draw.starts + index, beyond)

    def laid_out(values: jax.Array) -> Any:
        empty = jnp.full(math.prod(shape), -1, jnp.int32)
        filled = empty.at[places].set(values.astype(jnp.int32), mode="drop", unique_indices=True)
        return filled.reshape(shape)

    cells, segments = (laid_out(jnp.where(real, part, -1)) for part in (cells, segments))
    scored = ((cells >= 0) & (table.weights[cells] > 0)).reshape(capacity.chunks, -1)
    return Plan(cells, laid_out(sources), segments, packing.readout_of(scored, capacity.slots))
