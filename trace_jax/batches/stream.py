"""The draws of training steps, cut into dispatches that each have one static shape."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import Layout
from trace_jax.batches.sampling import Capacity, Draw

_MAX_DISPATCH_STEPS = 256
# NumPy draws many steps at once in little more time than a few.
_DISPATCHES_IN_A_BLOCK = 8


class Dispatch(NamedTuple):
    draws: list[Draw]  # for each seed, padded to the steps that its program holds
    steps: int
    capacity: Capacity


class Stream:
    """A dispatch covers about `tokens` tokens."""

    def __init__(self, layout: Layout, batch_size: int, tokens: int) -> None:
        self._layout, self._batch_size = layout, batch_size
        self._tight, self._roomy = sampling.capacities(layout, batch_size)
        in_a_step = self._tight.chunks * self._tight.rows * layout.row_length
        self.dispatch_steps = int(np.clip(tokens // in_a_step, 1, _MAX_DISPATCH_STEPS))
        self._draw = functools.partial(sampling.draw_steps, layout, batch_size)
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
            last_of_epoch = start + -(start + 1) % sampling.steps_per_epoch(layout, size)
            if start == last_of_epoch:
                return self._alone(seeds, start, sampling.capacities(layout, short)[1])
            stop = min(stop, last_of_epoch)
        steps = range(start, min(stop, start + self.dispatch_steps))
        drawn = {seed: self._drawn(seed, steps) for seed in set(seeds)}
        fits = np.all([fit[: len(steps)] for _, fit in drawn.values()], axis=0)
        if not fits[0]:
            return self._alone(seeds, start, self._roomy)
        return Dispatch([drawn[s][0] for s in seeds], int(fits.cumprod().sum()), self._tight)
