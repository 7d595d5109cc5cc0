import re

import jax
import pytest

from helpers import TINY, read_rows
from trace_analysis.replay import memory
from trace_jax import TraceError


def test_a_setting_that_does_not_fit_is_refused_and_not_remembered(
    cli, tmp_path, monkeypatch, undrawn
):
    monkeypatch.setattr("trace_jax.devices.free_memory", lambda: 8 * 2**20)
    small, large = "--set=curvature.k=2,curvature.examples=2", "--set=curvature.k=400"
    status, _, message = cli(
        "run", *TINY, "--steps=1", "--signals=curvature", large, f"--out={tmp_path}"
    )
    # 808 vectors of 4,408 parameters are 13.6 MiB.
    assert status == 2
    assert float(re.search(r"needs ([\d.]+) MiB of memory, and 8.0 MiB is free", message)[1]) > 13.6
    assert cli("replay", tmp_path, "--set=curvature.examples=2")[0] == 0
    assert len(read_rows(tmp_path, step="1", metric="eigenvalue")) == 10
    assert cli("replay", tmp_path, small)[0] == 0
    assert cli("replay", tmp_path, large)[0] == 2
    for command in ("report", "replay"):
        assert cli(command, tmp_path)[0] == 0
        assert len(read_rows(tmp_path, step="1", metric="eigenvalue")) == 2


def test_running_out_is_a_refusal_and_no_other_error_is():
    with (
        pytest.raises(TraceError, match=r"needs 3\.0 GiB and ran out"),
        memory.refusing_when_out("x", 3 * 2**30),
    ):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
    with pytest.raises(jax.errors.JaxRuntimeError), memory.refusing_when_out("x"):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT")
