"""Which units a batch holds and where each starts, which the host decides.

A training step's batch is a function of the seed and the step alone. A measurement's batches hold
the units that it names. `layout.py` defines the words and the shapes; K counts batches here.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.batches.layout import Batch, Capacity, Draw, Layout, Plan, arrays_of, plan_of
from trace_jax.devices import split_evenly

TRAINING_CHUNK_TOKENS = 2**15
_SIMULATED_BATCHES = 1024
_MAX_DISPATCH_STEPS = 256
# NumPy draws many steps at once in little more time than a few.
_DISPATCHES_IN_A_BLOCK = 8


def starts_of(layout: Layout, chosen: np.ndarray) -> np.ndarray:
    """Where each of the units `chosen` [K, B] begins, counting through its batch's rows of L."""
    if layout.packed:
        return _best_fit(np.where(chosen >= 0, layout.units.length[chosen], 0), layout.row_length)
    return np.broadcast_to(np.arange(chosen.shape[1]) * layout.row_length, chosen.shape)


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


def _scored_by_chunk(
    layout: Layout, chosen: np.ndarray, starts: np.ndarray, chunks: int, rows: int
) -> np.ndarray:
    """[K, M]: how many scored cells each chunk gets. Any beyond the last chunk count in that."""
    chunk = (starts // (rows * layout.row_length)).clip(max=chunks - 1)
    places = np.arange(len(chosen))[:, None] * chunks + chunk
    scored = np.where(chosen >= 0, layout.scored[chosen], 0)
    counts = np.bincount(places.ravel(), scored.ravel(), minlength=len(chosen) * chunks)
    return counts.reshape(len(chosen), chunks).astype(int)


# For training


def steps_per_epoch(layout: Layout, batch_size: int) -> int:
    return -(-len(layout) // batch_size)


def units_at(layout: Layout, batch_size: int, seed: int, step: int) -> np.ndarray:
    epoch, index = divmod(step, steps_per_epoch(layout, batch_size))
    return _epoch_order(len(layout), batch_size, seed, epoch)[index]


@functools.lru_cache(maxsize=64)
def _epoch_order(units: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    order = np.random.default_rng([seed, epoch, 0]).permutation(units)
    return np.pad(order, (0, -units % batch_size), constant_values=-1).reshape(-1, batch_size)


def capacities(layout: Layout, batch_size: int) -> tuple[Capacity, Capacity]:
    """A tight shape that holds nearly every batch, and a roomy one that holds any."""
    # Packing saves rows only where lengths differ, so long uniform examples need few draws.
    draws, spare_rows = (_SIMULATED_BATCHES, 1) if np.ptp(layout.units.length) else (8, 0)
    chosen = np.random.default_rng(0).integers(len(layout), size=(draws, batch_size))
    starts = starts_of(layout, chosen)
    needed = min(batch_size, int(starts.max()) // layout.row_length + 1 + spare_rows)
    chunks, rows = split_evenly(needed, layout.chunk_rows(TRAINING_CHUNK_TOKENS))
    scored = _scored_by_chunk(layout, chosen, starts, chunks, rows).max(1)
    slots = min(int(np.ceil(scored.max() + scored.std())), rows * layout.row_length)
    roomy = Capacity(-(-batch_size // rows), rows, rows * layout.row_length)
    return Capacity(chunks, rows, max(1, slots)), roomy


def draw_steps(
    layout: Layout, batch_size: int, seed: int, steps: range, capacity: Capacity
) -> tuple[Draw, np.ndarray]:
    """The draws of K `steps`, stacked, and whether each step fits `capacity` [K]."""
    chosen = np.stack([units_at(layout, batch_size, seed, step) for step in steps])
    starts, (chunks, rows, slots) = starts_of(layout, chosen), capacity
    fits = np.all((chosen < 0) | (starts < chunks * rows * layout.row_length), axis=1)
    fits &= _scored_by_chunk(layout, chosen, starts, chunks, rows).max(1) <= slots
    orders = _block_orders(layout, batch_size, seed, steps)
    return Draw(chosen.astype(np.int32), starts.astype(np.int32), orders), fits


def _block_orders(layout: Layout, batch_size: int, seed: int, steps: range) -> np.ndarray:
    shape = batch_size, layout.exchangeable[0]
    if not layout.exchangeable[0]:
        return np.zeros((len(steps), *shape), np.int32)
    draws = [np.random.default_rng([seed, step, 1]).random(shape) for step in steps]
    return np.argsort(draws, axis=2).astype(np.int32)


class Dispatch(NamedTuple):
    """The steps of one call of the training program, which have one static shape."""

    draws: list[Draw]  # for each seed, padded to the steps that its program holds
    steps: int
    capacity: Capacity


class Stream:
    """The draws of training steps, cut into dispatches of about `tokens` tokens."""

    def __init__(self, layout: Layout, batch_size: int, tokens: int) -> None:
        self._layout, self._batch_size = layout, batch_size
        self._tight, self._roomy = capacities(layout, batch_size)
        in_a_step = self._tight.chunks * self._tight.rows * layout.row_length
        self.dispatch_steps = int(np.clip(tokens // in_a_step, 1, _MAX_DISPATCH_STEPS))
        self._draw = functools.partial(draw_steps, layout, batch_size)
        self._blocks: dict[int, tuple[range, Draw, np.ndarray]] = {}  # the latest of each seed

    def _drawn(self, seed: int, steps: range) -> tuple[Draw, np.ndarray]:
        held = self._blocks[seed][0] if seed in self._blocks else range(0)
        if steps[0] not in held or steps[-1] not in held:
            held = range(steps[0], steps[0] + _DISPATCHES_IN_A_BLOCK * self.dispatch_steps)
            self._blocks[seed] = held, *self._draw(seed, held, self._tight)
        padded = np.arange(self.dispatch_steps).clip(max=len(steps) - 1)
        return trees.take(self._blocks[seed][1:], steps[0] - held.start + padded)

    def _alone(self, seeds: Sequence[int], step: int, capacity: Capacity) -> Dispatch:
        draws = [self._draw(seed, range(step, step + 1), capacity)[0] for seed in seeds]
        return Dispatch(draws, 1, capacity)

    def next_dispatch(self, seeds: Sequence[int], start: int, stop: int, exact: bool) -> Dispatch:
        """A rare oversized batch goes by itself, in a program of its own size.

        So does an epoch's short last batch, if it must be `exact` and have no padding rows.
        """
        layout, size = self._layout, self._batch_size
        if exact and (short := len(layout) % size):
            last_of_epoch = start + -(start + 1) % steps_per_epoch(layout, size)
            if start == last_of_epoch:
                return self._alone(seeds, start, capacities(layout, short)[1])
            stop = min(stop, last_of_epoch)
        steps = range(start, min(stop, start + self.dispatch_steps))
        drawn = {seed: self._drawn(seed, steps) for seed in set(seeds)}
        fits = np.all([fit[: len(steps)] for _, fit in drawn.values()], axis=0)
        if not fits[0]:
            return self._alone(seeds, start, self._roomy)
        return Dispatch([drawn[s][0] for s in seeds], int(fits.cumprod().sum()), self._tight)


# For measuring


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


def _stacked(
    layout: Layout, chosen: np.ndarray, chunk_tokens: int | None
) -> tuple[list[Batch], Plan]:
    """For each row of the units `chosen` [K, B], a stack of M batches; and one plan [K, M, ...]."""
    row, offset = np.divmod(starts_of(layout, chosen), layout.row_length)
    needed = int(row.max()) + 1
    most = needed if chunk_tokens is None else layout.chunk_rows(chunk_tokens)
    chunks, rows = split_evenly(needed, most)
    # Best fit puts sequences of like length in neighbouring rows. Dealing the rows out like cards,
    # one to each chunk in turn, gives the chunks about the same number of scored cells.
    starts = (row % chunks * rows + row // chunks) * layout.row_length + offset
    slots = max(1, _scored_by_chunk(layout, chosen, starts, chunks, rows).max())
    capacity, unshuffled = Capacity(chunks, rows, slots), np.zeros((chosen.shape[1], 0), np.int32)
    plans = [
        plan_of(layout, capacity, arrays_of(layout), Draw(units, own_starts, unshuffled))
        for units, own_starts in zip(chosen, starts, strict=True)
    ]
    stacks = [
        trees.stack([layout.gather(layout.table, trees.take(plan, m)) for m in range(chunks)])
        for plan in plans
    ]
    return stacks, trees.stack(plans)
