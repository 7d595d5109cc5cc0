"""One worker's share of the work that several do on one folder."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trace_jax.errors import require, whole

T = TypeVar("T")


class Shard(NamedTuple):
    worker: int
    workers: int

    def stretch(self, items: Sequence[T]) -> Sequence[T]:
        """Neighbours go to one worker, since they share work."""
        start, stop = (-(-len(items) * (self.worker + end) // self.workers) for end in (0, 1))
        return items[start:stop]


ALONE = Shard(0, 1)


def as_shard(pair: Any) -> Shard:
    require(np.shape(pair) == (2,), f"shard is {pair!r}. Give a pair (i, n), such as (0, 4).")
    worker, workers = (whole("A part of shard", number) for number in pair)
    require(
        0 <= worker < workers, f"The shard is {worker}/{workers}. Give I/N with I from 0 to N - 1."
    )
    return Shard(worker, workers)
