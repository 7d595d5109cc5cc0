"""From padded examples to the batches that a model reads.

A `Plan` says in integers which cell of the data goes where, and the device then gathers from the
data that it already holds. A cell is a flat index into the [N, T] grid of examples by
positions. Shapes: M chunks of R rows of L cells, S scored cells in a chunk, F features of a token.

An example may have a trunk, which is a shared prefix, and branches that each continue it: an
Alchemy support and its queries, say. A unit is what a batch draws: a whole example, or one branch
with its own copy of the trunk. A segment is the part of a row that one unit fills.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees

# Rows this long leave little room unused, and attention within them is still cheap.
MIN_PACKED_LENGTH = 16
# Attention scores of one head in a chunk. Bounds memory where sequences are long.
MAX_CHUNK_SCORES = 2**23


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

    Example:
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


class Plan(NamedTuple):
    cells: np.ndarray  # [..., M, R, L], -1 for padding
    sources: np.ndarray  # [..., M, R, L], the cell whose token is shown, even a padding token
    segments: np.ndarray  # [..., M, R, L]
    readout: np.ndarray  # [..., M, S], flat positions in the chunk, -1 for padding


class Table(NamedTuple):
    """Examples flattened to one entry for each cell. An input without positions stays whole."""

    inputs: Any
    targets: Any
    weights: Any
    positions: Any
    branches: Any


class Units(NamedTuple):
    """What is drawn into a batch: `trunk` cells from `origin`, then the rest from `start`."""

    origin: np.ndarray
    trunk: np.ndarray
    start: np.ndarray
    length: np.ndarray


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

    def gather(self, table: Table, plan: Plan) -> Batch:
        """The batch for one chunk of a plan. `table` is `self.table`, perhaps on a device."""
        real, cells = plan.cells >= 0, plan.cells.clip(0)
        # An unused row shows the first example. A row of nothing but padding could give NaN.
        spare = 0 if self.packed else np.arange(self.row_length)
        sources = (plan.sources >= 0) * (plan.sources - spare) + spare

        def shown(leaf: Any) -> Any:
            if len(leaf) != len(table.weights):
                return leaf[sources[:, 0] // self.width]
            return leaf[sources] if self.per_position else leaf[sources[:, 0]]

        inputs = jax.tree.map(shown, table.inputs)
        if not self.packed:
            rest: Any = table.targets[cells], table.weights[cells] * real, real
            return Batch(inputs, *(part if self.per_position else part[:, 0] for part in rest))
        readout = plan.readout.clip(0)
        scored = cells.reshape(-1)[readout]
        packed = Packed(
            inputs,
            table.positions[cells],
            jnp.asarray(plan.segments),
            table.branches[cells],
            jnp.asarray(readout),
        )
        weights = table.weights[scored] * (plan.readout >= 0)
        return Batch(packed, table.targets[scored], weights, real.reshape(-1))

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


def _best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Starts [K, B] for K batches at once: longest first, into the fullest row it fits."""
    count, size = lengths.shape
    shortfalls = (room - lengths).astype(np.min_scalar_type(room))  # NumPy sorts these by radix
    batches, order = np.arange(count), np.argsort(shortfalls, axis=1, kind="stable")
    # A row's score is `size` times its fill, with ties going to the earlier row. One maximum over
    # small integers then finds both the row and the place in it.
    kind = np.min_scalar_type((room + 1) * size)
    scores = np.repeat(np.arange(size, dtype=kind)[::-1, None], count, axis=1)
    gains = (np.take_along_axis(lengths, order, 1).T * size).astype(kind, order="C")
    best, opened = np.empty_like(gains), 0
    for turn, gain in enumerate(gains):
        candidates = scores[: opened + 1]
        best[turn] = (candidates * (candidates < (room + 1) * size - gain)).max(0)
        row = size - 1 - best[turn] % size
        scores[row, batches] = best[turn] + gain
        opened = max(opened, int(row.max()) + 1)
    offsets, rank = np.divmod(best.T.astype(np.int32), size)
    starts = np.empty(lengths.shape, np.int32)
    np.put_along_axis(starts, order, (size - 1 - rank) * room + offsets, 1)
    return starts


def starts_of(layout: Layout, chosen: np.ndarray) -> np.ndarray:
    """Where each of the units `chosen` [K, B] begins, counting through its batch's rows of L."""
    if layout.packed:
        return _best_fit(np.where(chosen >= 0, layout.units.length[chosen], 0), layout.row_length)
    return np.broadcast_to(np.arange(chosen.shape[1]) * layout.row_length, chosen.shape)


def place(layout: Layout, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A plan's cells, sources and segments [K, rows, L] for the units `chosen` [K, B], or -1."""
    units = layout.units
    lengths = np.where(chosen >= 0, units.length[chosen], 0)
    rows, offsets = np.divmod(starts_of(layout, chosen), layout.row_length)
    batch, item, index = np.nonzero(np.arange(layout.row_length) < lengths[..., None])
    unit = chosen[batch, item]
    trunk = units.trunk[unit]
    cells = np.full((len(chosen), rows.max() + 1, layout.row_length), -1, np.int32)
    segments = cells.copy()
    where = batch, rows[batch, item], offsets[batch, item] + index
    counted = index + np.where(index < trunk, units.origin[unit], units.start[unit] - trunk)
    cells[where] = counted if layout.order is None else layout.order[counted]
    segments[where] = item
    if layout.packed:
        return cells, cells, segments
    padding = layout.table.branches[cells] < 0
    return np.where(padding, -1, cells), cells, np.where(padding, -1, segments)


def into_chunks(rows: np.ndarray, chunks: int, chunk_rows: int) -> np.ndarray:
    """[K, rows, L] to [K, M, R, L], padded with empty rows."""
    padded = np.full((len(rows), chunks * chunk_rows, rows.shape[2]), -1, rows.dtype)
    padded[:, : rows.shape[1]] = rows[:, : chunks * chunk_rows]
    return padded.reshape(len(rows), chunks, chunk_rows, -1)


def scored_mask(layout: Layout, cells: np.ndarray) -> np.ndarray:
    """Which positions of each chunk have a weight: [..., R, L] to [..., R * L]."""
    scored = (cells >= 0) & (layout.table.weights[cells] > 0)
    return scored.reshape(*cells.shape[:-2], -1)


def readout_of(scored: Any, slots: int) -> Any:
    """The first `slots` places of each row that are `scored`, or -1. On the host or a device."""
    xp = scored.__array_namespace__()
    first = xp.argsort(~scored, axis=-1, stable=True)[..., :slots]
    return xp.where(xp.take_along_axis(scored, first, -1), first, -1).astype(np.int32)


def split_evenly(rows: int, most: int) -> tuple[int, int]:
    """The fewest equal chunks of at most `most` rows that hold `rows`, and their size."""
    chunks = -(-rows // most)
    return chunks, -(-rows // chunks)


def _stacked(
    layout: Layout, chosen: np.ndarray, chunk_tokens: int | None
) -> tuple[list[Batch], Plan]:
    """For each row of the units `chosen` [K, B], a stack of M batches; and one plan [K, M, ...]."""
    placed = place(layout, chosen)
    rows = placed[0].shape[1]
    most = rows if chunk_tokens is None else layout.chunk_rows(chunk_tokens)
    count, chunk_rows = split_evenly(rows, most)
    # Best fit puts sequences of like length in neighbouring rows. Dealing the rows out like cards,
    # one to each chunk in turn, gives the chunks about the same number of scored cells.
    cells, sources, segments = (into_chunks(p, chunk_rows, count).swapaxes(1, 2) for p in placed)
    scored = scored_mask(layout, cells)
    plan = Plan(cells, sources, segments, readout_of(scored, max(1, scored.sum(-1).max())))
    stacks = [
        trees.stack([layout.gather(layout.table, Plan(*parts)) for parts in zip(*one, strict=True)])
        for one in zip(*plan, strict=True)
    ]
    return stacks, plan


def fixed_batches(
    layout: Layout, chosen: np.ndarray, chunk_tokens: int | None
) -> tuple[Batch, Plan]:
    """The units `chosen` [B] as a stack of M batches, and the plan that says what is where."""
    (batches,), plan = _stacked(layout, chosen[None], chunk_tokens)
    return batches, trees.take(plan, 0)


def fold_batches(
    layout: Layout, chosen: np.ndarray, folds: int, chunk_tokens: int
) -> tuple[Batch, np.ndarray]:
    """The units `chosen` dealt into F folds, at most `folds`, as batches [F, M, ...].

    With them come the cells behind their weights.
    """
    folds = min(folds, len(chosen))
    dealt = np.pad(chosen, (0, -len(chosen) % folds), constant_values=-1).reshape(-1, folds).T
    stacks, plan = _stacked(layout, dealt, chunk_tokens)
    batches = trees.stack(stacks)
    cells = np.stack([layout.output_cells(Plan(*one)) for one in zip(*plan, strict=True)])
    return batches, cells.reshape(batches.weights.shape)
