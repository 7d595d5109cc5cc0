"""Time ours and the peers in turn on the same work, and check that their answers agree.

python -m benchmarks [CASE ...] [--out=results.json] [--dadapy=PYTHON] [--contenders=ours,recipe]
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

from benchmarks.cases import CASES, Case

_OUT = flags.DEFINE_string("out", None, "A JSON file for the results.")
_DADAPY = flags.DEFINE_string(
    "dadapy", None, "A Python that has DADApy, which pins an old JAX. Else it is left out."
)
_CONTENDERS = flags.DEFINE_list("contenders", [], "Those to run beside ours; by default all.")


def _reply(worker: subprocess.Popen[str], *, work: bool = True) -> dict[str, Any]:
    assert worker.stdin
    assert worker.stdout
    if work:
        print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{worker.args!r} failed; its error is above.")
    return json.loads(line)


def measure(case: Case) -> dict[str, dict[str, Any]]:
    """Start-up is imports, data and compilation. A case of one round compiles ahead of its call."""
    workers, start_up = {}, {}
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        for name, contender in case.contenders.items():
            python = _DADAPY.value if name == "DADApy" else sys.executable
            if python and name in ("ours", *(_CONTENDERS.value or [name])):
                command = [python, "-m", "benchmarks.worker", contender, json.dumps(case.arguments)]
                worker = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=environment,
                )
                workers[name] = stack.enter_context(worker)
                start_up[name] = _reply(worker, work=False)["seconds"]
                start_up[name] += _reply(worker)["seconds"] if case.rounds > 1 else 0
        rounds = [
            {name: _reply(worker) for name, worker in workers.items()} for _ in range(case.rounds)
        ]
    ours, results = np.array(rounds[-1]["ours"]["answer"]), {}
    for name, last in rounds[-1].items():
        seconds = statistics.median(replies[name]["seconds"] for replies in rounds)
        gap = float(np.abs(last["answer"] - ours).max() / np.abs(ours).max())
        results[name] = {
            "seconds": seconds / case.per_call,
            "ratio": statistics.median(r[name]["seconds"] / r["ours"]["seconds"] for r in rounds),
            "start_up_seconds": start_up[name] - seconds * (case.rounds > 1),
            "peak_megabytes": last["megabytes"],
            "disagreement": gap,
            "agrees": gap <= case.tolerance,
        }
    return results


def _floor_seconds(size: str) -> float:
    """The operations of a step over the rate of one large matrix product, measured just now."""
    from benchmarks import ours

    product = measure(Case({"ours": "ours:matrix_product"}, {}, 0, rounds=9))["ours"]
    return ours.step_operations(size) * product["seconds"] / (2 * 2048**3)


def main(arguments: Sequence[str]) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    logging.set_verbosity(logging.WARNING)
    from benchmarks.machine import described

    if mistyped := set(arguments[1:]) - set(CASES):
        raise app.UsageError(f"Unknown cases {sorted(mistyped)}. Choose from: {', '.join(CASES)}.")
    machine = described()
    print(machine)
    print(f"{'case':20}{'contender':20}  seconds  × ours  start-up  peak MB  answers")
    results = {}
    for name in arguments[1:] or CASES:
        results[name] = measure(CASES[name])
        for contender, found in results[name].items():
            print(
                f"{name:20}{contender:20}{found['seconds']:9.3g}{found['ratio']:8.2f}"
                f"{found['start_up_seconds']:10.1f}{found['peak_megabytes']:9.0f}  "
                f"{'agree' if found['agrees'] else 'DISAGREE'} ({found['disagreement']:.0e})",
                flush=True,
            )
        if name.startswith("step-"):
            floor = results[name]["ours"]["floor_seconds"] = _floor_seconds(**CASES[name].arguments)
            share = floor / results[name]["ours"]["seconds"]
            print(f"{name:20}{'arithmetic floor':20}{floor:9.3g}{share:8.2f}")
        if _OUT.value:
            Path(_OUT.value).write_text(
                json.dumps({"machine": machine, "cases": results}, indent=1) + "\n"
            )
    held = [r for n in results for who, r in results[n].items() if who not in CASES[n].inexact]
    return int(not all(found["agrees"] for found in held))


if __name__ == "__main__":
    app.run(main)
