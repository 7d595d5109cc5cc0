"""The time of each stage and signal of a run, in a folder that is then deleted.

python -m benchmarks.stages --preset=quick [other flags of `trace-jax run`]

Signals are compiled and measured side by side, so their times add up to more than the replay's.
"""

import collections
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from trace_launch import process


def _timed(owner: Any, name: str, note: Callable[[Any, float], None]) -> Any:
    """`note` is given each call's first argument and its seconds."""
    function = getattr(owner, name)

    def wrapped(first: Any, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(first, *arguments, **options)
        note(first, time.perf_counter() - start)
        return result

    return mock.patch.object(owner, name, wrapped)


def main(words: list[str]) -> int:
    start = time.perf_counter()
    process.configure_process()
    from trace_analysis.replay.meter import Meter
    from trace_experiments import training
    from trace_launch import cli, commands

    def stage(title: str) -> Callable[[Any, float], None]:
        return lambda _, seconds: print(f"{title:24}{seconds:8.1f} s")

    def trained(experiments: Any, seconds: float) -> None:
        if progress := experiments[0].folder.progress():
            stage(f"train, {progress.step:,} steps")(None, seconds)

    def of_signal(part: str) -> Callable[[Meter, float], None]:
        return lambda meter, seconds: signals[meter.signal.name].update({part: seconds})

    signals: dict[str, Any] = collections.defaultdict(collections.Counter)
    parts = {"__init__": "prepare", "compile": "compile", "results": "measure"}
    stage("import")(None, time.perf_counter() - start)
    with contextlib.ExitStack() as stack:
        for patch in (
            _timed(commands, "plan", stage("data and model")),
            _timed(training, "train", trained),
            _timed(training, "measure", stage("replay")),
            _timed(commands, "write_report", stage("report")),
            *(_timed(Meter, name, of_signal(part)) for name, part in parts.items()),
        ):
            stack.enter_context(patch)
        out = stack.enter_context(tempfile.TemporaryDirectory())
        status = cli.execute(["run", *words, f"--out={out}"])
        stage("in all")(None, time.perf_counter() - start)
    print(f"{'':16}" + "".join(f"{part:>9}" for part in parts.values()))
    for name, seconds in signals.items():
        print(f"{name:16}" + "".join(f"{seconds[part]:9.1f}" for part in parts.values()))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
