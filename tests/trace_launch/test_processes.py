"""Real processes: killed, starved of disk, on several devices and on two hosts."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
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


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def on_two_hosts(words, second_words=None):
    """The status and the messages of each."""
    shared = [f"--coordinator=127.0.0.1:{free_port()}", "--hosts=2"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        hosts = []
        for index, own in enumerate((words, second_words or words)):
            command = [*COMMAND, *own, *shared, f"--host_index={index}"]
            hosts.append(stack.enter_context(subprocess.Popen(command, **quiet)))
            stack.callback(hosts[-1].kill)
        messages = [host.communicate(timeout=400)[1] for host in hosts]
        return [host.returncode for host in hosts], messages


@pytest.mark.parametrize("is_spread", [False, True])
def test_two_hosts_give_the_results_of_one(tmp_path, undisturbed, monkeypatch, is_spread):
    if is_spread:
        monkeypatch.setenv("TRACE_JAX_MEMORY_GIB", "1e-4")
    statuses, messages = on_two_hosts(["train", *TINY, "--steps=20", f"--out={tmp_path}"])
    assert statuses == [0, 0], messages
    assert_weights_close(tmp_path, undisturbed)


def test_two_hosts_give_the_forks_of_one(tmp_path):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    finish([*COMMAND, "run", *TINY, "--steps=30", "--signals=performance", f"--out={alone}"])
    shutil.copytree(alone, shared)
    # No state was kept at step 5, so the hosts must also train up to it together.
    asked = ["--at=5", "--frozen=layer_0", "--rate=0.1", "--replicates=2"]
    finish([*COMMAND, "fork", alone, *asked])
    statuses, messages = on_two_hosts(["fork", shared, *asked], ["fork", shared, *asked[:-1]])
    assert statuses == [2, 2], messages
    assert all("The hosts find different forks" in text for text in messages)
    statuses, messages = on_two_hosts(["fork", shared, *asked])
    assert statuses == [0, 0], messages

    def losses(run):
        forks = sorted(path.parent for path in run.glob("forks/*/metrics.csv"))
        rows = ((fork, row) for fork in forks for row in read_rows(fork, metric="loss"))
        return {(fork.name, row["split"], row["step"]): float(row["value"]) for fork, row in rows}

    assert len({name for name, *_ in losses(alone)}) == 4
    assert losses(shared) == pytest.approx(losses(alone), rel=1e-3)
    assert "layer_0 frozen" in (shared / "report.html").read_text()


def test_a_host_that_fails_alone_ends_them_all(tmp_path):
    """Only the first host makes the folder, and meanwhile the second begins to train."""
    (tmp_path / "file").touch()
    began = time.monotonic()
    statuses, messages = on_two_hosts(["train", *TINY, f"--out={tmp_path / 'file' / 'run'}"])
    assert time.monotonic() - began < 200  # JAX's own wait is 300 s
    assert statuses[0] == 1
    assert "Not a directory" in messages[0]
    assert statuses[1] != 0  # JAX may abort it before it can say why
    assert "Traceback" not in messages[1]


@pytest.mark.parametrize("cause", ["Gloo all-reduce failed", "something else"])
def test_a_lost_host_is_told_in_a_line_and_any_other_error_is_not_hidden(cause):
    script = f"""
from trace_launch import cli
def execute(words):
    raise RuntimeError("UNKNOWN: {cause}: [external/gloo/pair.cc:534] Connection closed by peer")
cli.execute = execute
cli.main()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    is_lost = cause.startswith("Gloo")
    assert (ended.returncode, cause in ended.stderr) == (1, True)
    assert ("Another host" in ended.stderr, "Traceback" in ended.stderr) == (is_lost, not is_lost)


def test_joining_hosts_leaves_sigterm_to_the_command():
    script = f"""
import os, signal, time
from trace_launch import process
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
process.join_hosts({{"coordinator": "127.0.0.1:{free_port()}", "hosts": 1, "host_index": 0}})
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""
    assert subprocess.run([COMMAND[0], "-c", script], timeout=100).returncode == 7
