"""The steps at which a run measures its stages, saves a checkpoint and keeps a resumable state."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trace_launch.config import RunConfig


class Cadence(NamedTuple):
    last: int
    measured: frozenset[int]
    checkpoints: frozenset[int] = frozenset()
    kept_states: frozenset[int] = frozenset()

    def stops(self, start: int, longest: int) -> Iterator[int]:
        """Every step with something to do from `start` on, never more than `longest` apart."""
        yield start
        for stop in sorted(self.measured | self.checkpoints | {self.last}):
            if start < stop <= self.last:
                yield from range(start + longest, stop, longest)
                yield (start := stop)


def cadence_of(run: RunConfig, epoch_steps: int) -> Cadence:
    """No step but the last depends on the run's length, so extending a run moves none."""
    unit = epoch_steps if run.time_unit == "epoch" else 1
    every = run.checkpoint_every * unit
    # Halving from the first regular checkpoint, or faster where that would leave the start unseen.
    ratio = max(2, 32 ** (1 / max(1, run.early_checkpoints)))
    early = np.round(every / ratio ** np.arange(1, run.early_checkpoints + 1)).astype(int).tolist()
    regular = sorted(
        {*range(0, run.steps + 1, every), *(step for step in early if step <= run.steps)}
    )
    checkpoints = frozenset([*regular, run.steps])
    measured = range(0, run.steps + 1, run.measure_every * unit) if run.measure_every else ()
    kept = regular[:: run.state_every] if run.state_every else ()
    return Cadence(run.steps, checkpoints.union(measured), checkpoints, frozenset(kept))
