"""The first and the previous checkpoint, for a signal that compares a checkpoint with them.

A record names the two by their digests, as `start:previous`, with nothing for one that was missing.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from trace_analysis.signals.signal import Earlier
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Record
from trace_jax import devices, trees
from trace_jax.models.model import Variables

_MOST_OF_MEMORY = 1 / 8  # for each of the two copies


class Past:
    """It holds the parameters that it last saw, so that a replay in order loads none twice."""

    def __init__(self, journal: Journal, like: Variables) -> None:
        self._journal, self._is_fork = journal, bool(journal.folder.manifest().parent)
        self._fits = trees.size_in_bytes(like) < _MOST_OF_MEMORY * devices.free_memory()
        self._held: dict[str, Any] = {}  # by digest

    def _steps(self, step: int, at_hand: Sequence[int]) -> tuple[int | None, int | None]:
        """The start is the folder's first step, though its weights may be gone."""
        start, before = min(self._journal.index.weights), [s for s in at_hand if s < step]
        if not self._fits:
            return None, None
        has_start = start in (step, *before) and not self._is_fork
        return start if has_start else None, max(before, default=None)

    def _digest(self, step: int | None) -> str:
        return "" if step is None else self._journal.index.weights[step]

    def outdates(self, record: Record, at_hand: Sequence[int]) -> bool:
        """Whether other checkpoints are the ones to compare with now, and none would be missing.

        The previous step of a live record was seldom saved, so that one stands.
        """
        old = (record.compared or ":").split(":")
        new = list(map(self._digest, self._steps(record.step, at_hand)))
        loses = any(was and not now for was, now in zip(old, new, strict=True))
        return old != new and not loses and not (record.live and all(old))

    def of(
        self,
        step: int,
        variables: Variables,
        at_hand: Sequence[int],
        load: Callable[[int], Variables | None] = lambda step: None,
    ) -> tuple[Earlier, str]:
        """What to compare `step` with, and its name for the record."""
        steps, held = self._steps(step, at_hand), self._held
        held[self._digest(step)] = variables["params"]
        for other in steps:
            if other is not None and self._digest(other) not in held and (found := load(other)):
                held[self._digest(other)] = found["params"]
        digests = [digest * (digest in held) for digest in map(self._digest, steps)]
        self._held = {d: held[d] for d in (digests[0], self._digest(step)) if d and self._fits}
        last = [step, *sorted((s for s in at_hand if s < step), reverse=True)[:2]]
        gaps = tuple(later - sooner for later, sooner in itertools.pairwise(last))
        return Earlier(held.get(digests[0]), held.get(digests[1]), gaps), ":".join(digests)
