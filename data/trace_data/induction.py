"""Sequences that repeat themselves, which only an induction head can predict."""

import numpy as np

from trace_data.task import Task
from trace_data.token_ids import next_token_split

_VOCABULARY, _LENGTH = 64, 32
# With one period, a head that always looks so many places back would solve the task.
_PERIODS = (6, 14)
_VALIDATION_SHARE = 0.1


def induction_task(sequences: int, seed: int) -> Task:
    """Each sequence is a block of distinct random tokens, said over and over."""
    rng = np.random.default_rng([seed, 4])
    blocks = rng.permuted(np.tile(np.arange(_VOCABULARY, dtype=np.int8), (sequences, 1)), axis=1)
    periods = rng.integers(*_PERIODS, (sequences, 1), endpoint=True)
    ids = np.take_along_axis(blocks, np.arange(_LENGTH + 1) % periods, 1).astype(np.int32)
    held_out = round(_VALIDATION_SHARE * sequences)
    note = (
        f"Each sequence repeats a block of {_PERIODS[0]} to {_PERIODS[1]} distinct random tokens, "
        f"out of {_VOCABULARY}."
    )
    return Task(
        {"train": next_token_split(ids[held_out:]), "val": next_token_split(ids[:held_out])},
        name="Repeated blocks, next_token",
        vocabulary=_VOCABULARY,
        classes=_VOCABULARY,
        notes=[note],
    )
