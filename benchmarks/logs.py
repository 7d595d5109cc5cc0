"""The time and memory of `trace-jax logs` on made-up Trainer logs, each in a process of its own.

python -m benchmarks.logs [STEPS...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_EPOCHS, _EVALUATIONS = 3, 100


def write_log(path: Path, count: int) -> None:
    """A power law with noise, a stair at each epoch and two spikes, logged at every step."""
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
    path.write_text(json.dumps({"global_step": count, "log_history": history}, indent=2))


def main(counts: list[int]) -> None:
    print(f"{'steps':>9}{'seconds':>9}{'CPU':>7}{'memory':>10}{'page':>9}")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder, "trainer_state.json"), count)
            command = [sys.executable, "-m", "trace_launch", "logs", folder, f"--out={folder}/out"]
            start = time.perf_counter()
            _, status, used = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
            if status:
                sys.exit("trace-jax logs failed.")
            seconds, cpu = time.perf_counter() - start, used.ru_utime + used.ru_stime
            page = Path(folder, "out", "report.html").stat().st_size / 1e6
            print(f"{count:9,}{seconds:9.1f}{cpu:7.1f}{used.ru_maxrss / 1e3:7.0f} MB{page:6.1f} MB")


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [20_000, 200_000])
