"""The first and the previous checkpoint, for a signal that compares a checkpoint with them.

A record names the two by their digests, as `start:previous`, with nothing for one that was missing.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from trace_analysis.signals.signal import Earlier
from trace_analysis.store.index import LIVE
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Result
from trace_analysis.store.results import Record
from trace_jax import devices, trees
from trace_jax.models.model import Variables

_MOST_OF_MEMORY = 1 / 8  # for each of the two copies
_METRICS = ("distance", "movement")  # how those that read the start and the previous one begin


def _compared(record: Record) -> list[str]:
    return (record.compared or ":").split(":")


class Past:
    """It holds the parameters that it last saw, so that a replay in order loads none twice."""

    def __init__(self, journal: Journal, like: Variables, signal: str) -> None:
        self._signal = signal
        self._journal, self._is_fork = journal, bool(journal.folder.manifest().parent)
        self._fits = trees.size_in_bytes(like) < _MOST_OF_MEMORY * devices.free_memory()
        self._held: dict[str, Any] = {}  # by digest

    def _steps(self, step: int, at_hand: Sequence[int]) -> tuple[int | None, int | None]:
        """The start is the folder's first step, though its weights may be gone.

        A later step is no start of its own: the weights had already moved by then.
        """
        start, before = min(self._journal.index.weights), [s for s in at_hand if s < step]
        if not self._fits:
            return None, None
        has_start = (start in before or step == 0) and not self._is_fork
        return start if has_start else None, self._previous(step, max(before, default=None))

    def _previous(self, step: int, nearest: int | None) -> int | None:
        """None if the checkpoint before has been deleted, since it is still on the curve."""
        index = self._journal.index
        saved = {s for s, stamp in index.stamps.items() if stamp != LIVE} - index.damaged.keys()
        return None if nearest is None or any(nearest < s < step for s in saved) else nearest

    def _digest(self, step: int | None) -> str:
        return "" if step is None else self._journal.index.weights[step]

    def _standing(self, record: Record, previous: int | None) -> list[str]:
        """Those of its two that are still the start, and at least as near as `previous`."""
        weights, (start, nearest) = self._journal.index.weights, _compared(record)
        is_start = start == weights[min(weights)] and (record.step == 0 or start != record.weights)
        nearer = [weights[step] for step in weights if (previous or 0) <= step < record.step]
        return [start if is_start else "", nearest if nearest in nearer else ""]

    def outdates(self, record: Record, at_hand: Sequence[int]) -> bool:
        """Whether another start or a nearer previous checkpoint is at hand."""
        steps = self._steps(record.step, at_hand)
        standing = self._standing(record, steps[1])
        return any(step is not None and not old for step, old in zip(steps, standing, strict=True))

    def completed(self, result: Result, compared: str, old: Record | None) -> tuple[Result, str]:
        """With what the step's `old` record measured against checkpoints that have gone since."""
        if old is None:
            return result, compared
        weights, new = self._journal.index.weights, compared.split(":")
        previous = max((s for s in weights if s < old.step and weights[s] == new[1]), default=None)
        both = [kept or now for kept, now in zip(self._standing(old, previous), new, strict=True)]
        lost = tuple(name for name, x, now in zip(_METRICS, both, new, strict=True) if x != now)
        kept = {row.key(""): row for row in old.rows() if row.metric.startswith(lost)}
        rows = [kept.get(row.key(""), row) for row in result.rows]
        return result._replace(rows=rows), ":".join(both)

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
