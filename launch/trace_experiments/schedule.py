"""How long a run trains, and the steps at which it measures and saves."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class Schedule(Settings):
    seed: int = setting(0, "Seed of the weights, the batches and dropout.", least=0, below=2**31)
    steps: int = setting(0, "Steps to train. Raise it to extend a run.", least=0, below=2**31)
    batch_size: int = setting(128, "Examples in a step.", least=1)
    share_support: bool = setting(
        False, "Train a chemistry's queries behind one support; batch_size then counts chemistries."
    )
    time_unit: str = setting(
        "step", "What the cadences and the report count in.", choices=("step", "epoch")
    )
    checkpoint_every: int = setting(500, "Time between checkpoints.", least=1)
    early_checkpoints: int = setting(
        8, "Log-spaced checkpoints before the first regular one.", least=0, below=1000
    )
    state_every: int = setting(
        10, "Keep the optimiser's state at every n-th checkpoint; 0 for none.", least=0
    )
    measure_every: int = setting(
        0, "Time between measurements of the stages; 0 is at checkpoints.", least=0
    )
    stop_early: bool = setting(False, "Stop once every stage is complete.")
    repeatable: bool = setting(
        False, "On a GPU, train with slower kernels that give the same bits each time."
    )


class Cadence(NamedTuple):
    """In steps."""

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


def cadence_of(schedule: Schedule, unit: int) -> Cadence:
    """No step but the last depends on the run's length, so extending a run moves none.

    `unit` is the number of steps in the schedule's unit of time.
    """
    every, last, count = (
        schedule.checkpoint_every * unit,
        schedule.steps,
        schedule.early_checkpoints,
    )
    # Halving from the first regular checkpoint, or faster where that would leave the start unseen.
    ratio = max(2, 32 ** (1 / max(1, count)))
    early = np.round(every / ratio ** np.arange(1, count + 1)).astype(int).tolist()
    regular = sorted({*range(0, last + 1, every), *(step for step in early if step <= last)})
    checkpoints = frozenset([*regular, last])
    measured = range(0, last + 1, schedule.measure_every * unit) if schedule.measure_every else ()
    kept = regular[:: schedule.state_every] if schedule.state_every else ()
    return Cadence(last, checkpoints.union(measured), checkpoints, frozenset(kept))
