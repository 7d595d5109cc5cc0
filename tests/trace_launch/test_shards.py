"""Several workers on one folder, and the script that starts them under Slurm."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from helpers import COMMAND, ROOT, TINY, digests, findings
from trace_analysis.store.folder import RunFolder

STAGE = "--stages=performance/loss<=4.5"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from trace_launch.cli import execute

    folder = tmp_path_factory.mktemp("trained")
    cadence = "--checkpoint_every=4", "--early_checkpoints=2"
    assert execute(["train", *TINY, *cadence, "--steps=60", STAGE, f"--out={folder}"]) == 0
    return folder


def worker(words, index):
    command = [*COMMAND, *map(str, words), f"--shard={index}/3"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def kill_one(words, has_begun):
    with worker(words, 1) as process:
        while process.poll() is None and not has_begun():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def run_three(words):
    ended = [
        (p.communicate(timeout=400), p.returncode) for p in [worker(words, i) for i in range(3)]
    ]
    assert [status for _, status in ended] == [0, 0, 0], ended
    return "".join(printed for (printed, _), _ in ended)


def test_three_replays_with_one_killed_equal_a_single_one(trained, tmp_path, cli, undrawn):
    single, shared = (shutil.copytree(trained, tmp_path / name) for name in ("single", "shared"))
    signals = "--signals=dimension,weights"
    assert cli("replay", single, signals)[0] == cli("report", single)[0] == 0
    kill_one(["replay", shared, signals], lambda: any(shared.glob("results/weights/*.jsonl")))
    assert cli("report", shared)[0] == 0
    assert any("still lack dimension, weights" in text for text in findings(shared)["cautions"])
    run_three(["replay", shared, signals])
    assert (shared / "metrics.csv").read_text() == (single / "metrics.csv").read_text()
    assert cli("report", shared)[0] == 0
    assert findings(shared) == findings(single)
    measured = [log.read_text().count("\n") for log in shared.glob("results/dimension/*.jsonl")]
    assert sum(measured) == len(list(shared.glob("checkpoints/*"))) > max(measured)


def test_three_freezes_with_one_killed_equal_a_single_one(trained, tmp_path, cli, undrawn):
    single, shared = (shutil.copytree(trained, tmp_path / name) for name in ("single", "shared"))
    # Workers 0 and 1 want the first twin, and workers 1 and 2 the second.
    study = "--at=6", "--frozen=embedding,layer_0,head", "--replicates=2", "--max_delay=8"
    assert cli("freeze", single, *study)[0] == 0
    kill_one(["freeze", shared, *study], lambda: any(shared.glob("forks/*@*/results/*/*.jsonl")))
    assert cli("report", shared)[0] == 0
    assert any("forks in forks/ have not finished" in x for x in findings(shared)["cautions"])
    assert "report.html" in run_three(["freeze", shared, *study])
    assert findings(shared) == findings(single)
    forks = list(single.glob("forks/*@*"))
    assert len(forks) == 6
    for fork in forks:
        assert digests(shared / "forks" / fork.name / "states") == digests(fork / "states")


def test_forks_exclude_a_training_and_a_second_worker_of_their_shard(trained, cli):
    with RunFolder(trained).forking(1, 3):
        assert "(forking-1-of-3)" in cli("train", "--steps=70", f"--out={trained}")[2]
        assert "(forking-1-of-3)" in cli("freeze", trained, "--shard=1/3")[2]
    assert "I from 0 to N - 1" in cli("replay", trained, "--shard=3/3")[2]


@pytest.fixture
def task_of_array(tmp_path):
    """Starts the batch script as Slurm would, with commands that only print their arguments."""
    waiting = 'trap \'exit 143\' TERM; echo "$@"; while [ -n "$WAIT" ]; do sleep 0.02; done'
    for name, text in (("trace-jax", waiting), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def start(script, words, task, count, last, **more):
        array = {"TASK_ID": task, "TASK_COUNT": count, "TASK_MAX": last, "JOB_ID": 50}
        environment = {f"SLURM_ARRAY_{name}": str(value) for name, value in array.items()}
        environment |= {"SLURM_JOB_ID": "50", "PATH": f"{tmp_path}:{os.environ['PATH']}", **more}
        command = ["bash", ROOT / "launch" / script, *words.split()]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return start


def test_a_task_that_is_out_of_time_requeues_only_itself(task_of_array):
    with task_of_array("array.sbatch", "--seeds=0", 8, 9, 8, WAIT="1") as process:
        assert process.stdout.readline() == "sweep --seeds=0 --shard=8/9\n"
        process.send_signal(signal.SIGUSR1)
        assert process.communicate(timeout=20)[0] == "requeue 50_8\n"


def test_part_of_an_array_keeps_its_shards_or_is_refused(task_of_array):
    again = task_of_array("array.sbatch", "replay x", 3, 2, 5, SHARDS="9")
    assert again.communicate(timeout=20)[0] == "replay x --shard=3/9\n"
    unknown = task_of_array("array.sbatch", "replay x", 1, 2, 5)
    assert ("SHARDS=9" in unknown.communicate(timeout=20)[0], unknown.returncode) == (True, 2)
