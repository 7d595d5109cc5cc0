"""Which examples a training step sees: a function of the seed and the step alone."""

import functools
from typing import NamedTuple

import numpy as np

from trace_jax.batches import packing
from trace_jax.batches.packing import Layout, Plan

TRAINING_CHUNK_TOKENS = 2**15
_SIMULATED_BATCHES = 1024


class Capacity(NamedTuple):
    """The static shape of a step: M chunks of R rows with S scored cells."""

    chunks: int
    rows: int
    slots: int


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


def _reshuffled(
    layout: Layout, cells: np.ndarray, segments: np.ndarray, seed: list[int]
) -> np.ndarray:
    """For the cells [rows, L] of one step, the cells to show: each unit's blocks in a new order."""
    blocks, length = layout.exchangeable
    order = np.random.default_rng(seed).random((segments.max() + 1, blocks)).argsort(1)
    block = layout.table.positions[cells] // length
    moved = (order[segments, block.clip(max=blocks - 1)] - block) * length
    return np.where((cells >= 0) & (block < blocks), cells + moved, cells).astype(np.int32)


def plan_steps(
    layout: Layout, batch_size: int, seed: int, steps: range, capacity: Capacity
) -> tuple[Plan, np.ndarray]:
    """Plans for K `steps`, stacked, and whether each step fits `capacity` [K]."""
    chosen = np.stack([units_at(layout, batch_size, seed, step) for step in steps])
    cells, sources, segments = packing.place(layout, chosen)
    if layout.exchangeable[0]:
        moved = [
            _reshuffled(layout, cells[k], segments[k], [seed, s, 1]) for k, s in enumerate(steps)
        ]
        sources = np.where(cells >= 0, moved, sources)
    fits = (sources[:, capacity.chunks * capacity.rows :] < 0).all((1, 2))
    cells, sources, segments = (
        packing.into_chunks(part, capacity.chunks, capacity.rows)
        for part in (cells, sources, segments)
    )
    scored = packing.scored_mask(layout, cells)
    fits &= scored.sum(-1).max(-1) <= capacity.slots
    return Plan(cells, sources, segments, packing.readout_of(scored, capacity.slots)), fits
