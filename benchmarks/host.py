"""The host's share of the full-size runs: their time if the accelerator took none.

python -m benchmarks.host [CASE ...]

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
from typing import Any, NamedTuple
from unittest import mock

from absl import app

from trace_launch.process import configure_process


class Case(NamedTuple):
    preset: str
    changes: dict[str, Any]
    seeds: int = 1


CASES = {
    "trace-large": Case("trace-large", {}),
    "alchemy-withheld": Case("alchemy-withheld", {"epochs": 320}),
    "sweep": Case("trace-small", {}, seeds=5),
}
_FEW = {"performance.examples": "1", "events.examples": "1"}


@contextlib.contextmanager
def _instant_device() -> Iterator[None]:
    from trace_analysis.replay.meter import Meter
    from trace_analysis.store.results import Result
    from trace_jax.training.loop import Trainer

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


def host_seconds(case: Case, out: Path) -> tuple[float, float, float]:
    """Of the training, of loading its checkpoints for a replay, and of CPU time in user mode."""
    from trace_analysis.store.folder import RunFolder
    from trace_experiments import training
    from trace_launch.planning import Request, plan

    requests = [
        Request(case.preset, case.changes | {"seed": seed}, ["performance"], _FEW)
        for seed in range(case.seeds)
    ]
    experiments = [plan(RunFolder(out / str(n)), request) for n, request in enumerate(requests)]
    with _instant_device():
        start, user = time.perf_counter(), os.times().user
        training.train(experiments)
        trained = time.perf_counter()
        for experiment in experiments:
            training.measure(experiment)
    return trained - start, time.perf_counter() - trained, os.times().user - user


def main(arguments: Sequence[str]) -> None:
    if mistyped := set(arguments[1:]) - set(CASES):
        raise app.UsageError(f"Unknown cases {sorted(mistyped)}. Choose from: {', '.join(CASES)}.")
    os.environ["TRACE_JAX_HARDWARE"] = "accelerator"
    configure_process()
    print(f"{'case':20}{'training':>10}{'loading':>10}{'seconds':>10}{'of CPU':>10}")
    for name in arguments[1:] or CASES:
        with tempfile.TemporaryDirectory() as out:
            training, loading, processor = host_seconds(CASES[name], Path(out))
        print(
            f"{name:20}{training:10.1f}{loading:10.1f}{training + loading:10.1f}{processor:10.1f}",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
