"""From padded examples to the batch that a model reads, once it is known what goes where.

A `Layout` flattens a split into a `Table` of cells. A cell is a flat index into the [N, T] grid of
examples by positions. `sampling` draws a batch's units and says where each starts, which is a few
integers. From those, `plan_of` works out where every cell goes and `Layout.gather` makes the batch.
In training the device does both, on data that it already holds.

An example may have a trunk, which is a shared prefix, and branches that each continue it: an
Alchemy support and its queries, say. A unit is what a batch draws: a whole example, or one branch
with its own copy of the trunk. A segment is the part of a row that one unit fills.

Shapes: B units in M chunks of R rows of L cells, S scored cells in a chunk, F features of a token.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees

# Rows this long leave little room unused, and attention within them is still cheap.
MIN_PACKED_LENGTH = 16
# Attention scores of one head in a chunk. Bounds memory where sequences are long.
MAX_CHUNK_SCORES = 2**23


class Batch(NamedTuple):
    """Examples as a model reads them, padded to a fixed shape.

    Padding holds real-looking values, so weight anything computed from the outputs by `weights`,
    and mask anything computed from the hidden states by `real`.

    Attributes:
        inputs: What the model's `apply` reads: the inputs of B examples, [B, ...], or a dict or
            tuple of such. The built-in transformer instead gets a record of arrays with several
            examples packed into each row.
        targets: What the model's criterion compares with its outputs.
        weights: Each prediction's weight in the loss: [B, T] with one at each position, [B] with
            one for each example, or flat where examples are packed. It is 0 for padding.
        real: Booleans that line up with the hidden states, and are False for padding. A position
            can be real and have no weight, as in a prompt that is read but not scored.

    Examples:
        >>> import jax.numpy as jnp
        >>> from trace_jax import Batch
        >>> batch = Batch(
        ...     inputs=jnp.array([[5, 6, 0]]),
        ...     targets=jnp.array([[6, 7, 0]]),
        ...     weights=jnp.array([[1.0, 1.0, 0.0]]),
        ...     real=jnp.array([[True, True, False]]),
        ... )
        >>> predicted = jnp.array([[6, 9, 0]])
        >>> float(jnp.average(predicted == batch.targets, weights=batch.weights))
        0.5
    """

    inputs: Any
    targets: jax.Array
    weights: jax.Array
    real: Any


class Packed(NamedTuple):
    """Several sequences to a row. A token sees its own segment's trunk and its own branch."""

    tokens: jax.Array  # [R, L] or [R, L, F]
    positions: jax.Array  # [R, L]
    segments: jax.Array  # [R, L], -1 for padding
    branches: jax.Array  # [R, L], 0 for the trunk
    readout: jax.Array  # [S], the flat positions whose outputs are wanted


def one_to_a_row(tokens: jax.Array) -> Packed:
    rows, length = tokens.shape[:2]
    zeros = jnp.zeros((rows, length), jnp.int32)
    return Packed(tokens, zeros + jnp.arange(length), zeros, zeros, jnp.arange(rows * length))


class Examples(Protocol):
    """The part of `trace_data.Split` that batching reads."""

    @property
    def inputs(self) -> Any: ...
    @property
    def targets(self) -> np.ndarray: ...
    @property
    def weights(self) -> np.ndarray: ...
    @property
    def branches(self) -> np.ndarray: ...
    @property
    def exchangeable(self) -> tuple[int, int]: ...


class Mixture(NamedTuple):
    """A change to how much each of the N examples counts, which leaves every batch's plan as it is.

    A weight of 0 does not keep NaN out of a gradient, nor an example out of batch statistics. So
    one that is dropped is never read: another example is shown in its place.
    """

    factors: Any  # [N], by which its weights are multiplied
    shown: Any  # [N], the example that is read in its place: itself, unless it is dropped


class Table(NamedTuple):
    """Examples flattened to one entry for each cell. An input without positions stays whole."""

    inputs: Any
    targets: Any
    weights: Any
    positions: Any
    branches: Any
    mixture: Mixture | None = None


class Units(NamedTuple):
    """What is drawn into a batch: `trunk` cells from `origin`, then the rest from `start`."""

    origin: np.ndarray
    trunk: np.ndarray
    start: np.ndarray
    length: np.ndarray


class Capacity(NamedTuple):
    """The static shape of a batch: M chunks of R rows with S scored cells."""

    chunks: int
    rows: int
    slots: int


class Draw(NamedTuple):
    """The units of a batch."""

    units: np.ndarray  # [..., B], -1 for none, as past the end of an epoch
    starts: np.ndarray  # [..., B], counting through all the batch's rows
    orders: np.ndarray  # [..., B, blocks], of each one's exchangeable blocks; empty to keep them


class Plan(NamedTuple):
    """Which cell goes where, in NumPy's arrays or in JAX's."""

    cells: Any  # [..., M, R, L], -1 for padding
    sources: Any  # [..., M, R, L], the cell whose token is shown, even a padding token
    segments: Any  # [..., M, R, L]
    readout: Any  # [..., M, S], flat positions in the chunk, -1 for padding


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one split becomes batches for one model."""

    table: Table
    units: Units
    packed: bool
    per_position: bool
    row_length: int
    exchangeable: tuple[int, int]
    width: int  # T
    # Units count through an example's real cells first, and this gives the cell for each count.
    order: np.ndarray | None

    def __len__(self) -> int:
        return len(self.units.length)

    @property
    def examples(self) -> int:
        return len(self.table.weights) // self.width

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """How many cells of each unit have a weight."""
        cells = (self.table.weights > 0) & (self.table.branches >= 0)
        before = np.append(0, np.cumsum(cells if self.order is None else cells[self.order]))
        origin, trunk, start, length = self.units
        return (
            before[origin + trunk] - before[origin] + before[start + length - trunk] - before[start]
        )

    def chunk_rows(self, tokens: int) -> int:
        return max(1, min(tokens // self.row_length, MAX_CHUNK_SCORES // self.row_length**2))

    def weights_at(self, table: Table, cells: Any) -> Any:
        """0 where the cell is -1."""
        weights = table.weights[cells] * (cells >= 0)
        return weights * table.mixture.factors[cells // self.width] if table.mixture else weights

    def _read(self, table: Table, cells: Any) -> Any:
        """The cells whose inputs and targets stand in a batch for these."""
        if not table.mixture:
            return cells
        return table.mixture.shown[cells // self.width] * self.width + cells % self.width

    def gather(self, table: Table, plan: Plan) -> Batch:
        """The batch for one chunk of a plan. `table` is `self.table`, perhaps on a device."""
        real, cells = plan.cells >= 0, plan.cells.clip(0)
        # An unused row shows the first example. A row of nothing but padding could give NaN.
        spare = 0 if self.packed else np.arange(self.row_length)
        sources = cells.__array_namespace__().where(plan.sources >= 0, plan.sources, spare)
        sources = self._read(table, sources)

        def shown(leaf: Any) -> Any:
            if len(leaf) != len(table.weights):
                return leaf[sources[:, 0] // self.width]
            return leaf[sources] if self.per_position else leaf[sources[:, 0]]

        inputs = jax.tree.map(shown, table.inputs)
        if not self.packed:
            targets = table.targets[self._read(table, cells)]
            rest: Any = targets, self.weights_at(table, plan.cells), real
            return Batch(inputs, *(part if self.per_position else part[:, 0] for part in rest))
        readout = plan.readout.clip(0)
        scored = cells.reshape(-1)[readout]
        positions, branches = table.positions[cells], table.branches[cells]
        packed = Packed(inputs, positions, plan.segments, branches, readout)
        weights = self.weights_at(table, scored) * (plan.readout >= 0)
        return Batch(packed, table.targets[self._read(table, scored)], weights, real.reshape(-1))

    def inputs_at(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """[cells, features] for each input by name; that of its example if it has no positions."""
        return {
            name: leaf[
                cells if len(leaf) == len(self.table.weights) else cells // self.width
            ].reshape(len(cells), -1)
            for name, leaf in trees.named_leaves(self.table.inputs).items()
        }

    def output_cells(self, plan: Plan) -> np.ndarray:
        """The cell behind each output of a plan with M chunks, flattened; -1 for padding."""
        cells = plan.cells.reshape(len(plan.cells), -1)
        if self.packed:
            cells = np.where(plan.readout >= 0, np.take_along_axis(cells, plan.readout, 1), -1)
        return cells.reshape(-1)


def make_layout(examples: Examples, *, packed: bool, share: bool = True) -> Layout:
    """With `share`, an example's branches sit behind one copy of its trunk; else one each.

    A model that is not `packed` sees each example as it was given, with its own padding.
    """
    shape = examples.weights.shape
    branches = examples.branches.reshape(shape[0], -1)
    width, padding = branches.shape[1], branches.reshape(-1) < 0

    def flat(array: np.ndarray) -> np.ndarray:
        by_cell = array.shape[: len(shape)] == shape
        return array.reshape(branches.size, *array.shape[len(shape) :]) if by_cell else array

    def readable(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype.kind != "f" or len(leaf) != len(padding) or not padding.any():
            return leaf
        return np.where(np.isnan(leaf) & padding.reshape(-1, *[1] * (leaf.ndim - 1)), 0, leaf)

    apart = bool(branches.max() > 0) and not (share and packed)
    whole, order = not packed and not apart, None
    if not whole and np.any((branches[:, :-1] < 0) & (branches[:, 1:] >= 0)):
        columns = np.argsort(branches < 0, axis=1, kind="stable")
        order = (columns + width * np.arange(shape[0])[:, None]).reshape(-1)
    ordered = branches if order is None else branches.reshape(-1)[order].reshape(branches.shape)
    units, positions = _units(ordered, apart=apart, whole=whole)
    positions = positions.reshape(-1)
    if order is not None:
        positions = positions[np.argsort(order)]
    elif whole:
        positions = (np.cumsum(branches >= 0, axis=1, dtype=np.int32) - 1).reshape(-1)
    longest, weights = int(units.length.max()), flat(examples.weights).astype(np.float32)
    table = Table(
        jax.tree.map(lambda leaf: readable(flat(leaf)), examples.inputs),
        _scoreable(flat(examples.targets), weights),
        weights,
        positions,
        branches.reshape(-1),
    )
    row_length = max(longest, MIN_PACKED_LENGTH) if packed else longest
    per_position = len(shape) == 2
    return Layout(
        table, units, packed, per_position, row_length, examples.exchangeable, width, order
    )


def _units(branches: np.ndarray, *, apart: bool, whole: bool) -> tuple[Units, np.ndarray]:
    """And each cell's position, for `branches` [N, T] whose padding is all at the end.

    `apart` makes a unit of each branch. Else a unit is an example, and if `whole` its padding too.
    """
    width = branches.shape[1]
    index = np.arange(width, dtype=np.int32)
    trunk = (branches == 0).sum(1)
    opens = (branches > 0) & (np.diff(branches, axis=1, prepend=0) != 0)
    opened_at = np.maximum.accumulate(np.where(opens, index, 0), axis=1)
    positions = np.where(branches > 0, trunk[:, None] + index - opened_at, index).astype(np.int32)
    if not apart:
        origin = np.arange(len(branches)) * width
        length = np.full(len(branches), width) if whole else (branches >= 0).sum(1)
        return Units(origin, np.zeros_like(origin), origin, length), positions
    example, start = np.nonzero(opens)
    closes = (branches > 0) & (np.diff(branches, axis=1, append=-1) != 0)
    units = Units(example * width, trunk[example], example * width + start, positions[closes] + 1)
    return units, positions


def _scoreable(targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With a real target in place of a marker, such as -100 or NaN, that has no weight.

    A criterion would make NaN of it, and a weight of 0 does not keep NaN out of a gradient.
    """
    scored = targets[weights > 0]
    if targets.dtype.kind == "f":
        marks = ~np.isfinite(targets)
    else:
        marks = (targets < scored.min(initial=0)) | (targets > scored.max())
    marks = marks.reshape(len(targets), -1).any(1) & (weights == 0)
    return np.where(marks.reshape(-1, *[1] * scored[0].ndim), scored[0], targets)


class Arrays(NamedTuple):
    """The part of a `Layout` that the device holds."""

    table: Table
    units: Units
    order: Any


def arrays_of(layout: Layout) -> Arrays:
    return Arrays(layout.table, layout.units, layout.order)


def plan_of(layout: Layout, capacity: Capacity, arrays: Arrays, draw: Draw) -> Plan:
    """One batch's plan, worked out where the layout's `arrays` are: on the host or on a device."""
    table, (origin, trunk, start, length) = arrays.table, trees.take(arrays.units, draw.units)
    xp = table.weights.__array_namespace__()
    index = xp.arange(layout.row_length)[:, None]
    used = (index < length) & (draw.units >= 0)  # [L, B], as are the next
    cells = xp.where(used, index + xp.where(index < trunk, origin, start - trunk), 0)
    cells = sources = cells if arrays.order is None else arrays.order[cells]
    segments = xp.broadcast_to(xp.arange(len(draw.units)), cells.shape)
    real = table.branches[cells] >= 0
    if blocks := draw.orders.shape[-1]:
        block_length = layout.exchangeable[1]
        block = table.positions[cells] // block_length
        moved = (draw.orders[segments, block.clip(0, blocks - 1)] - block) * block_length
        sources = xp.where(real & (block < blocks), cells + moved, cells)

    def laid_out(values: Any) -> Any:
        shape = capacity.chunks, capacity.rows, layout.row_length
        return _scattered(values, draw.starts + index, used, math.prod(shape)).reshape(shape)

    cells, segments = (laid_out(xp.where(real, part, -1)) for part in (cells, segments))
    scored = ((cells >= 0) & (table.weights[cells] > 0)).reshape(capacity.chunks, -1)
    first = xp.argsort(~scored, axis=-1, stable=True)[:, : capacity.slots]
    readout = xp.where(xp.take_along_axis(scored, first, -1), first, -1).astype(np.int32)
    return Plan(cells, laid_out(sources), segments, readout)


def _scattered(values: Any, places: Any, used: Any, size: int) -> Any:
    """[size]: the `used` values at their places, and -1 elsewhere."""
    if isinstance(values, np.ndarray):
        filled = np.full(size, -1, np.int32)
        filled[places[used]] = values[used]
        return filled
    # A device's shapes are static, so the others go beyond the end, each to a place of its own.
    places = jnp.where(used, places, size + jnp.arange(used.size).reshape(used.shape))
    empty = jnp.full(size, -1, jnp.int32)
    return empty.at[places].set(values.astype(jnp.int32), mode="drop", unique_indices=True)
