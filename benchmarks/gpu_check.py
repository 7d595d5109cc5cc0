"""Ten minutes of checks and timings on this machine's accelerator, written to one small file.

python -m benchmarks.gpu_check RESULTS.txt [--small] [--minutes=10] [--parts=tests,recipe]

The most useful parts come first. Each runs in a process of its own under a time limit, so one that
fails or hangs costs only itself. Nothing is downloaded. --small tries the check out on a CPU.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from absl import app, flags

_SMALL = flags.DEFINE_boolean("small", False, "Toy sizes.")
_MINUTES = flags.DEFINE_float("minutes", 10, "For all the parts together.", lower_bound=0)
_PARTS = flags.DEFINE_list("parts", [], "The parts to run; by default all.")
_MOST_LINES, _MOST_ERROR_LINES, _WIDTH = 40, 8, 200
_ROOT = Path(__file__).parents[1]
_TOY = "--sentences=200 --width=8 --ffn=8 --heads=2 --layers=1 --steps=4 --early_checkpoints=0"


class Part(NamedTuple):
    arguments: str  # for Python
    seconds: float
    environment: str = ""


def parts_for(small: bool) -> dict[str, Part]:
    def sized(full: str, toy: str) -> str:
        return toy if small else full

    tests = sized(
        "--numprocesses=8 tests/trace_jax/estimators tests/trace_jax/training "
        "tests/trace_jax/batches tests/trace_jax/models/test_transformer.py",
        "tests/trace_jax/estimators/test_hessian.py",
    )
    language = sized("", f"{_TOY} --signals=performance,dimension")
    alchemy = sized("--stop_early", f"{_TOY} --encoding=transitions --signals=events")
    cases = sized("step-large eigenvalues-large", "step-small")
    return {
        "machine": Part("-m benchmarks.machine", 30),
        "tests": Part(f"-m pytest --tb=line {tests}", 90, "JAX_DEFAULT_MATMUL_PRECISION=highest"),
        "trace-large": Part(f"-m benchmarks.stages --preset=trace-large {language}", 150),
        "repeatability": Part(f"-m benchmarks.repeatability {sized('large 500', 'small 3')}", 70),
        "alchemy": Part(f"-m benchmarks.stages --preset=alchemy-withheld {alchemy}", 150),
        "recipe": Part(f"-m benchmarks {cases} --contenders=recipe,floor", 200 if small else 100),
        "billion": Part(f"-m benchmarks.large --run --signals=curvature {sized('', '--toy')}", 300),
    }


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its own children, which would go on holding the accelerator."""
    for one in (*psutil.Process(process.pid).children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait()


def _last_lines(path: Path, count: int) -> list[str]:
    lines = [line[:_WIDTH] for line in path.read_text(errors="replace").splitlines() if line]
    return lines[-count:]


def run_part(part: Part, seconds: float) -> tuple[str, list[str]]:
    """How it ended, and what it printed by then. Each starts with no compiled programs."""
    with tempfile.TemporaryDirectory() as folder:
        out, errors = Path(folder, "out"), Path(folder, "errors")
        environment = os.environ | dict(item.split("=") for item in part.environment.split())
        environment |= {
            "HF_HUB_OFFLINE": "1",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": folder,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        with out.open("wb") as stdout, errors.open("wb") as stderr:
            command = [sys.executable, *part.arguments.split()]
            process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=environment, cwd=_ROOT
            )
            try:
                outcome = "FAILED" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "OUT OF TIME"
            finally:
                if process.poll() is None:
                    _end(process)
        causes = _last_lines(errors, _MOST_ERROR_LINES) * (outcome != "passed")
        return outcome, _last_lines(out, _MOST_LINES) + causes


def check(parts: dict[str, Part], results: Path, seconds: float) -> bool:
    """Whether all passed. The file is whole after each part."""
    deadline, passed = time.monotonic() + seconds, True
    with results.open("w", encoding="utf-8") as file:
        for name, part in parts.items():
            start = time.monotonic()
            allowed = min(part.seconds * max(1, seconds / 600), deadline - start)
            outcome, lines = run_part(part, allowed) if allowed > 0 else ("NO TIME LEFT", [])
            text = "\n".join([f"== {name}: {outcome}, {time.monotonic() - start:.0f} s", *lines])
            for stream in (file, sys.stdout):
                print(text, file=stream, flush=True)
            passed &= outcome == "passed"
    return passed


def main(arguments: Sequence[str]) -> int:
    parts = parts_for(_SMALL.value)
    if len(arguments) != 2 or set(_PARTS.value) - parts.keys():
        raise app.UsageError(f"Give one file for the results, and parts among {', '.join(parts)}.")
    if not (results := Path(arguments[1])).parent.is_dir():
        raise app.UsageError(f"The folder {results.parent} does not exist.")
    chosen = {name: parts[name] for name in _PARTS.value or parts}
    return int(not check(chosen, results, 60 * _MINUTES.value))


if __name__ == "__main__":
    app.run(main)
