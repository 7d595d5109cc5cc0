"""Running a case: a process for each contender, which take turns."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from trace_jax.host import cores

Reply = dict[str, Any]


class Figures(NamedTuple):
    seconds: float
    ratio: float  # of its time to ours, the median over the rounds
    start_up: float  # seconds that are not counted: imports, data and compilation
    megabytes: float
    gap: float | None  # the largest from our answer, as a share of our largest value
    note: str


@contextlib.contextmanager
def _worker(python: str, contender: str, case: Case) -> Iterator[Callable[[], Reply]]:
    """Yields a function that has the work done once. No worker starts with compiled programs."""
    command = [python, "-m", "benchmarks.worker", contender, json.dumps(case.arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {
            "HF_DATASETS_CACHE": f"{scratch}/datasets",
            "JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache",
            "OMP_NUM_THREADS": str(cores()),  # JAX takes them all, whatever this says
            "TMPDIR": scratch,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=environment, **pipes) as process:

            def reply() -> Reply:
                assert process.stdout
                print(file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise SystemExit(f"{contender} failed; its error is above.")
                return json.loads(line)

            yield reply


def _replies(case: Case, pythons: Mapping[str, str]) -> dict[str, list[Reply]]:
    """Of several rounds, each contender has one more first, in which it compiles."""
    with contextlib.ExitStack() as stack:
        workers, replies = {}, {}
        for name, python in pythons.items():
            workers[name] = stack.enter_context(_worker(python, case.contenders[name], case))
            replies[name] = [workers[name]()]
            if case.rounds == 1:
                stack.close()  # the next may need its memory
        for _ in range(case.rounds if case.rounds > 1 else 0):
            for name, worker in workers.items():
                replies[name].append(worker())
    return replies


def _gap(answer: list[float], ours: list[float]) -> float | None:
    return float(np.abs(np.subtract(answer, ours)).max() / np.abs(ours).max()) if answer else None


def measure(case: Case, pythons: Mapping[str, str]) -> dict[str, Figures]:
    """`pythons` names the contenders to run, with `ours` among them."""
    replies, found = _replies(case, pythons), {}
    times = {name: [x["seconds"] for x in own[-case.rounds :]] for name, own in replies.items()}
    for name, own in replies.items():
        seconds, last = statistics.median(times[name]), own[-1]
        found[name] = Figures(
            seconds / case.per_call,
            float(np.median(np.divide(times[name], times["ours"]))),
            max(0, own[0]["since_start"] - seconds),
            last["megabytes"],
            _gap(last["answer"], replies["ours"][-1]["answer"]),
            last["note"],
        )
    return found


def with_inputs(case: Case, work: Path) -> Case:
    """The case with its `folder` of inputs, which is made unless `work` holds the whole of it."""
    if not case.inputs:
        return case
    folder = work / case.inputs.replace(":", "-")
    if not (whole := folder / "whole").exists():
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir()
        maker = Case("", {}, {"folder": str(folder)})
        with _worker(sys.executable, case.inputs, maker) as make:
            make()
        whole.touch()
    return case._replace(arguments={**case.arguments, "folder": str(folder)})
