"""The files are laid out as the kernel's documentation of each version describes them."""

import pytest

from trace_jax import devices

MIB = 2**20
# The limit is on the job, above the process's own group. A third of its usage is files once read.
JOB_1 = {
    "memory/slurm/job/step/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job/step/memory.usage_in_bytes": 10 * MIB,
    "memory/slurm/job/memory.limit_in_bytes": 100 * MIB,
    "memory/slurm/job/memory.usage_in_bytes": 60 * MIB,
    "memory/slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}",
}
JOB_2 = {
    "slurm/job/step/memory.max": "max",
    "slurm/job/memory.max": 100 * MIB,
    "slurm/job/memory.current": 60 * MIB,
    "slurm/job/memory.stat": f"anon {40 * MIB}\nactive_file {5 * MIB}\ninactive_file {15 * MIB}",
}
# A container sees its own group at the top, whatever path the host has for it.
CONTAINER_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 40 * MIB,
}
CONTAINER_2 = {"memory.max": 100 * MIB, "memory.current": 40 * MIB}


@pytest.fixture
def limited(tmp_path, monkeypatch):
    def free_memory(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr("trace_jax.host._MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr("trace_jax.host._MOUNT", tmp_path)
        return devices.free_memory()

    return free_memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/", JOB_1),
        ("0::/slurm/job/step", JOB_2),
        ("4:memory:/docker/0123", CONTAINER_1),
        ("0::/", CONTAINER_2),
    ],
)
def test_the_limit_of_a_job_or_a_container_is_the_free_memory(limited, membership, files):
    assert limited(membership, files) == 60 * MIB


def test_without_a_limit_it_is_the_machines(limited):
    assert 100 * MIB < limited("0::/user", {"user/memory.max": "max"}) < 2**50
