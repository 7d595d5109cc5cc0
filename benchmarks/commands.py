"""Whole commands, as a user runs them."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.inputs import Done, Work

_LOGGED_STEPS, _EPOCHS, _EVALUATIONS = 200_000, 3, 100


def trace_jax(*words: str | Path) -> None:
    command = [sys.executable, "-m", "trace_launch", *words]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def _reporting(*words: str | Path, out: Path) -> Work:
    def work() -> Done:
        trace_jax(*words)
        return Done(note=f"a page of {(out / 'report.html').stat().st_size / 1e6:.1f} MB")

    return work


def _afresh(*words: str | Path) -> Work:
    out = Path(tempfile.mkdtemp(), "out")
    return _reporting(*words, f"--out={out}", out=out)


def _on_a_copy(command: str, run: Path, *words: str) -> Work:
    out = shutil.copytree(run, Path(tempfile.mkdtemp(), "run"))
    return _reporting(command, out, *words, out=out)


def quick() -> Work:
    return _afresh("run", "--preset=quick")


def habit(folder: Path) -> Work:
    return _afresh(
        "run",
        f"--checkpoints={folder}/trainer",
        f"--skill={folder}/habit.jsonl",
        "--signals=skills",
    )


def explain(folder: Path) -> Work:
    return _on_a_copy("explain", folder / "run", f"--data={folder}/train.jsonl")


def report(folder: Path) -> Work:
    return _on_a_copy("report", folder / "run")


def logs(folder: Path) -> Work:
    return _afresh("logs", folder / "trainer_state.json")


def write_log(folder: Path) -> None:
    """A Trainer's: a power law with noise, a stair at each epoch and two spikes."""
    count = _LOGGED_STEPS
    random, steps = np.random.default_rng(0), np.arange(1, count + 1)
    trend, epoch = 1.5 + 6 * steps**-0.3, _EPOCHS * steps / count
    columns = {
        "loss": trend - 0.1 * (np.ceil(epoch) - 1) + random.normal(0, 0.05, count),
        "grad_norm": random.lognormal(0, 0.3, count),
        "learning_rate": 1e-4 * np.interp(steps, [0, count // 20, count], [0, 1, 0]),
        "epoch": epoch,
    }
    columns["loss"][[count // 4, count // 2]] += 2
    history = []
    for index, step in enumerate(steps.tolist()):
        history.append({name: float(x[index]) for name, x in columns.items()} | {"step": step})
        if step % (count // _EVALUATIONS) == 0:
            held_out = trend[index] + random.normal(0, 0.005)
            history.append({"eval_loss": held_out, "epoch": epoch[index], "step": step})
    state = {"global_step": count, "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
