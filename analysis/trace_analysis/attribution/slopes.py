"""How fast each prediction's loss changes as the weights move in one direction.

One `jvp` gives that for a whole batch, with no gradient for each example. Batches come in a few
fixed shapes, so a long file compiles no more than a short one. Shapes: R rows of T positions.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trace_analysis.attribution.score import compiled
from trace_analysis.signals.built_in._options import losses_of
from trace_data import Split
from trace_data.split import extents, joined_rows, mapped, real_positions
from trace_jax import Batch, Model, devices, trees
from trace_jax.batches.layout import Capacity, Draw, Layout, Plan, arrays_of, make_layout, plan_of
from trace_jax.batches.sampling import starts_of
from trace_jax.checkpoints.trainable import Assemble
from trace_jax.checkpoints.trained import Trained
from trace_jax.models.model import PyTorchModel, is_packed, profile_of
from trace_jax.trees import Tree

_HOST_TOKENS, _ACCELERATOR_TOKENS = 1024, 4096  # in a batch
_FIRST_POOL = 512  # its longest rows. Those of each further pool are up to 4 times as long
_SHORTEST_ROW = 32
_SLOT_SIZES = 8  # the numbers of scored positions that a batch of one shape may have room for


def _slopes(
    model: Model, running: Assemble, params: Tree, fixed: Tree, direction: Tree, batch: Batch
) -> jax.Array:
    def losses(moved: Tree) -> jax.Array:
        return losses_of(model, running(moved, fixed), batch, 0)

    return jax.jvp(losses, (params,), (direction,))[1]


def _power_of_two(least: int) -> int:
    return max(_SHORTEST_ROW, 1 << (int(least) - 1).bit_length())


def _widened(split: Split, width: int) -> Split:
    """With more padding."""
    real = real_positions(split)

    def padded(array: np.ndarray, fill: int = 0) -> np.ndarray:
        if array.shape[:2] != real.shape:
            return array
        room = [(0, 0), (0, width - real.shape[1]), *[(0, 0)] * (array.ndim - 2)]
        return np.pad(array, room, constant_values=fill)

    arrays = mapped(padded, split.inputs), padded(split.targets), padded(split.weights)
    mask = None if split.mask is None else padded(split.mask)
    return Split(*arrays, branches=padded(split.branches, -1), mask=mask)


def _layout_of(model: Model, split: Split, rows: np.ndarray) -> Layout:
    """Where the model reads any length, that of a row is a power of two."""
    has_positions = real_positions(split).ndim == 2
    any_length = has_positions and (is_packed(model) or isinstance(model, PyTorchModel))
    part = joined_rows([(split, rows)], trim=any_length)
    if is_packed(model):
        layout = make_layout(part, packed=True)
        return dataclasses.replace(layout, row_length=_power_of_two(layout.row_length))
    if any_length and (profile := profile_of(model)):
        longest = real_positions(part).shape[1]
        part = _widened(part, max(longest, min(_power_of_two(longest), profile.context)))
    return make_layout(part, packed=False)


def _plan_of(layout: Layout) -> Plan:
    tokens = _HOST_TOKENS if devices.current_hardware().is_host else _ACCELERATOR_TOKENS
    units, length = np.arange(len(layout)), layout.row_length
    # A row with one prediction, such as an image, has a length of 1 however large it is.
    rows = layout.chunk_rows(tokens) if layout.per_position else tokens // _SHORTEST_ROW
    row, offset = np.divmod(starts_of(layout, units[None])[0], length)
    chunks = int(row.max()) // rows + 1
    starts = (row % chunks * rows + row // chunks) * length + offset  # dealt out, for even loads
    stride = -(-rows * length // _SLOT_SIZES)
    slots = -(-int(np.bincount(row % chunks, layout.scored).max()) // stride) * stride
    draw = Draw(units, starts, np.zeros((len(units), 0), np.int32))
    return plan_of(layout, Capacity(chunks, rows, slots), arrays_of(layout), draw)


def _pools(split: Split) -> Iterator[np.ndarray]:
    """The rows that have a loss, by their length: attention's cost grows with the longest."""
    sizes = np.ceil(np.log2(extents(split) / _FIRST_POOL) / 2).clip(0)
    has_loss = split.weights.reshape(len(split), -1).any(1)
    return (np.flatnonzero(has_loss & (sizes == size)) for size in np.unique(sizes[has_loss]))


class Slopes:
    """Holds the compiled programs of one model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._compiled = compiled(functools.partial(_slopes, model), static_argnums=0)

    def __call__(self, trained: Trained, direction: Tree, split: Split) -> np.ndarray:
        """[R, T]: the derivative of each weighted loss along `direction`, and 0 for the rest."""
        given = trained.running, *jax.device_put((trained.params, trained.fixed, direction))
        slopes = np.zeros((len(split), split.weights[0].size))
        for rows in _pools(split):
            self._fill(slopes, given, split, rows)
        if is_packed(self._model):  # attention spreads one example's NaN over its whole row
            for row in np.flatnonzero(~np.isfinite(slopes).all(1)):
                self._fill(slopes, given, split, np.array([row]))
        return slopes

    def _fill(self, slopes: np.ndarray, given: Any, split: Split, rows: np.ndarray) -> None:
        layout = _layout_of(self._model, split, rows)
        plan = _plan_of(layout)
        plans = (trees.take(plan, chunk) for chunk in range(len(plan.cells)))
        found = [self._compiled(*given, layout.gather(layout.table, one)) for one in plans]
        cells, values = layout.output_cells(plan), np.ravel(jax.device_get(found))
        weights = np.where(cells >= 0, layout.table.weights[cells], 0)
        row, position = np.divmod(cells[weights > 0], layout.width)
        slopes[rows[row], position] = values[weights > 0] * weights[weights > 0]
