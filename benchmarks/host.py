"""The host's share of a full-size run: its time if the accelerator took none.

The real training and replay run here with an accelerator's settings. Only the compiled programs
are replaced, by ones that do nothing, so what is left is planning, copying, saving and loading.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.inputs import Done, Work
from trace_analysis.replay.meter import Meter
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Result
from trace_experiments import training
from trace_jax.training.loop import Trainer
from trace_launch.planning import Request, plan

_FEW = {"performance.examples": "1", "events.examples": "1"}


@contextlib.contextmanager
def _instant_device() -> Iterator[None]:
    def results(meter: Meter, snapshots: Sequence[Any], *_: Any) -> list[Result]:
        return [Result([], [])] * len(snapshots)

    def advance(state: Any, own: Any, arrays: Any, count: int, capacity: Any) -> Any:
        return state._replace(step=state.step + count), own[0]

    def program(*arguments: Any, compile_: Any = Trainer._compile) -> Any:
        return compile_(*arguments)._replace(advance=advance)

    with (
        mock.patch.object(Trainer, "_compile", program),
        mock.patch.object(Meter, "results", results),
        mock.patch.object(Meter, "compile"),
        contextlib.redirect_stderr(io.StringIO()),  # it warns that the weights never move
    ):
        yield


def share(preset: str, **changes: Any) -> Work:
    os.environ["TRACE_JAX_HARDWARE"] = "accelerator"
    folder = RunFolder(Path(tempfile.mkdtemp(), "run"))
    experiment = plan(folder, Request(preset, changes, ["performance"], _FEW))

    def work() -> Done:
        with _instant_device():
            training.train([experiment])
            trained = time.perf_counter()
            training.measure(experiment)
        return Done(note=f"{time.perf_counter() - trained:.0f} s of it loading")

    return work
