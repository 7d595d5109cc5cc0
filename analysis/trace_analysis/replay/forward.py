"""Forward passes for hidden states. Signals that read the same points share one."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from trace_analysis.replay.runner import Runner
from trace_analysis.signals.points import Points, States, hidden_points
from trace_jax import Model, trees
from trace_jax.models.model import Variables

# One checkpoint's states so far. It travels with the checkpoint, and is dropped with it.
Shared = dict["Forward", States]


class Forward:
    def __init__(self, runner: Runner) -> None:
        self.runner, self._lock = runner, threading.Lock()

    def states(self, snapshots: Sequence[Variables], shared: Sequence[Shared]) -> list[States]:
        with self._lock:
            if lacking := [at for at, known in enumerate(shared) if self not in known]:
                found = self.runner([snapshots[at] for at in lacking])
                for at, states in zip(lacking, found, strict=True):
                    shared[at][self] = states
        return [known[self] for known in shared]


class Forwards:
    """Those of one model. `chunk` fixes how many checkpoints run at once."""

    def __init__(
        self, model: Model, chunk: int | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._model, self._chunk, self._options = model, chunk, options or {}
        self._known: dict[str, Forward] = {}
        self._lock = threading.Lock()

    def of(self, points: Points, signal: str, example: Variables, count: int) -> Forward:
        """`signal` is named if it does not fit. It is to run on `count` checkpoints."""
        with self._lock:
            if (digest := trees.digest(points)) not in self._known:
                runner = Runner(
                    signal, lambda v, p: hidden_points(self._model, v, p), points, self._options
                )
                runner.chunk = self._chunk or runner.affordable_chunk(example, count, False)
                self._known[digest] = Forward(runner)
            return self._known[digest]
