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


def knows_more(record: Record, compared: str) -> bool:
    """Whether it was compared with a checkpoint that is missing now."""
    pairs = zip((record.compared or ":").split(":"), compared.split(":"), strict=True)
    return any(was and not now for was, now in pairs)


class Past:
    """It holds the parameters that it last saw, so that a replay in order loads none twice."""

    def __init__(self, journal: Journal, like: Variables, signal: str) -> None:
        self._signal = signal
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
        """Whether there is another start or a nearer previous checkpoint, and none is missing."""
        start, previous = self._steps(record.step, at_hand)
        new, weights = (
            f"{self._digest(start)}:{self._digest(previous)}",
            self._journal.index.weights,
        )
        old_start, old_previous = (record.compared or ":").split(":")
        nearer = [weights[step] for step in weights if (previous or 0) <= step < record.step]
        stands = old_start == self._digest(start) and old_previous in nearer
        return not (stands or new == record.compared or knows_more(record, new))

    def _gaps(self, step: int, previous: int | None, at_hand: Sequence[int]) -> tuple[int, ...]:
        """Its own, and the last two in the series, which may have steps that are not at hand."""
        weights, records = self._journal.index.weights, self._journal.results(self._signal)
        shown = {r.step for r in records if weights.get(r.step) == r.weights}.union(at_hand)
        last = [*sorted(other for other in shown if other < step)[-2:], step]
        own = () if previous is None else (step - previous,)
        return (*own, *(later - sooner for sooner, later in itertools.pairwise(last)))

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
        gaps = self._gaps(step, steps[1], at_hand)
        return Earlier(held.get(digests[0]), held.get(digests[1]), gaps), ":".join(digests)
