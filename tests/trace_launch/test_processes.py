"""Real processes: killed, starved of disk, on several devices and on two hosts."""

import os
import random
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

import trace_jax
from helpers import COMMAND, TINY, digests, read_rows
from trace_jax import trees

KILLS = int(os.environ.get("KILLS", 3))
STEPS = max(120, 20 * KILLS)
RUN = [
    *COMMAND,
    "run",
    *TINY,
    f"--steps={STEPS}",
    "--state_every=3",
    "--signals=dimension",
]


def finish(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stderr
    return result


def work_done(folder):
    """Checkpoints saved, results stored and figures drawn."""
    results = sum(log.read_bytes().count(b"\n") for log in folder.glob("results/*/*.jsonl"))
    return (
        len(list(folder.glob("checkpoints/*0"))) + results + len(list(folder.glob("figures/*.pdf")))
    )


def interrupt(folder, number, after, delay=0.0):
    with subprocess.Popen(
        [*RUN, f"--out={folder}"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        deadline = time.monotonic() + 300
        while process.poll() is None and work_done(folder) < after and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(delay)
        process.send_signal(number)
        return process.communicate(timeout=100)[1], process.returncode


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    messages = finish([*RUN, f"--out={folder}"]).stderr.splitlines()
    assert {line.split()[0] for line in messages if line} == {
        "ABSynth,",
        "The",
        "train:",
        "replay:",
    }
    return folder


def assert_same_outcome(folder, undisturbed):
    finish([*RUN, f"--out={folder}"])
    assert digests(folder / "checkpoints") == digests(undisturbed / "checkpoints")
    assert digests(folder / "states") == digests(undisturbed / "states")
    for name in ("metrics.csv", "findings.json"):
        assert (folder / name).read_text() == (undisturbed / name).read_text()


def test_kills_at_random_points_change_nothing(tmp_path, undisturbed):
    rng, total, killed = random.Random(0), work_done(undisturbed), 0
    for kill in range(KILLS):
        after = max(
            rng.uniform(kill, kill + 1) * (total - 3) / KILLS,
            min(work_done(tmp_path) + 1, total - 1),
        )
        killed += (
            interrupt(tmp_path, signal.SIGKILL, after, rng.uniform(0, 0.1))[1] == -signal.SIGKILL
        )
    assert killed == KILLS
    assert_same_outcome(tmp_path, undisturbed)


def test_sigterm_saves_first_and_ctrl_c_and_a_full_disk_lose_nothing(tmp_path, undisturbed):
    messages, status = interrupt(tmp_path, signal.SIGTERM, after=2)
    assert (status, "Repeat the command" in messages) == (143, True)
    assert max(digests(tmp_path / "states")) >= max(digests(tmp_path / "checkpoints")) > 0

    small_files_only = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh"]
    starved = subprocess.run(
        [*small_files_only, *RUN, f"--out={tmp_path}"], capture_output=True, text=True, timeout=300
    )
    assert starved.returncode == 1
    assert "Free some space, then repeat the command" in starved.stderr
    assert "Traceback" not in starved.stderr
    messages, status = interrupt(tmp_path, signal.SIGINT, after=STEPS // 10 + 3)
    assert (status, "Traceback" in messages) == (130, False)
    assert_same_outcome(tmp_path, undisturbed)


def assert_weights_close(folder, reference, step=20):
    ours, theirs = (
        trees.named_leaves(trace_jax.open_checkpoints(f / "checkpoints").load(step))
        for f in (folder, reference)
    )
    assert ours.keys() == theirs.keys() != set()
    for name in ours:
        if not name.endswith(
            "qkv/bias"
        ):  # a key's bias has no gradient but rounding, which Adam scales up
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("lanes", [[], ["--seeds=1,2,3,4,0"]], ids=["batches", "seeds"])
def test_four_devices_give_the_results_of_one(tmp_path, undisturbed, lanes):
    four = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "TRACE_JAX_HARDWARE": "accelerator"}
    finish(
        [
            *COMMAND,
            "sweep" if lanes else "run",
            *TINY,
            *lanes,
            "--steps=20",
            "--signals=dimension",
            f"--out={tmp_path}",
        ],
        env=four,
    )
    run = tmp_path / "seed0" if lanes else tmp_path
    assert_weights_close(run, undisturbed)
    ours, theirs = (
        [float(row["value"]) for row in read_rows(f, metric="two_nn")] for f in (run, undisturbed)
    )
    assert ours == pytest.approx(theirs[:9], rel=1e-2)


@pytest.mark.parametrize("is_spread", [False, True])
def test_two_hosts_give_the_results_of_one(tmp_path, undisturbed, monkeypatch, is_spread):
    if is_spread:
        monkeypatch.setenv("TRACE_JAX_MEMORY_GIB", "1e-4")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [
        *COMMAND,
        "train",
        *TINY,
        "--steps=20",
        f"--coordinator=127.0.0.1:{port}",
        "--hosts=2",
        f"--out={tmp_path}",
    ]
    with subprocess.Popen(
        [*command, "--host_index=1"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as second:
        try:
            finish([*command, "--host_index=0"])
            assert second.wait(60) == 0
        finally:
            second.kill()
    assert_weights_close(tmp_path, undisturbed)


def test_joining_hosts_leaves_sigterm_to_the_command():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    script = f"""
import os, signal, time
from trace_launch import process
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
process.join_hosts({{"coordinator": "127.0.0.1:{port}", "hosts": 1, "host_index": 0}})
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""
    assert subprocess.run([COMMAND[0], "-c", script], timeout=100).returncode == 7
