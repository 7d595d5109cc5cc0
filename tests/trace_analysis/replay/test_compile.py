import re

import jax
import numpy as np
import pytest

from helpers import POINTS, TINY, dense_task, read_rows
from trace_analysis import analyse
from trace_analysis.replay import compile as compiled
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import read_index
from trace_jax import TraceError, Trajectory, from_function


def test_what_does_not_fit_is_refused_or_measured_in_another_way(tmp_path, monkeypatch, undrawn):
    def replay(**settings):
        settings = {f"curvature.{name}": x for name, x in {"k": 2, **settings}.items()}
        saved = Trajectory([0], lambda _: {"params": np.full((6, 2000), 0.1, np.float32)})
        analyse(model, dense_task(), saved, tmp_path, signals=["curvature"], settings=settings)
        return read_rows(tmp_path, metric="eigenvalue")

    # The top eigenvalues of this loss are those of the inputs' second moments.
    model = from_function(lambda w, x: x @ w[:, :1], criterion=lambda y, _: y[:, 0] ** 2 / 2)
    expected = np.linalg.eigvalsh(POINTS[:48].T @ POINTS[:48] / 48)[::-1][:2]
    monkeypatch.setenv("TRACE_JAX_MEMORY_GIB", str(8 / 1024))
    large = {"basis_size": 400, "max_iterations": 20}
    with pytest.raises(
        TraceError, match=r"needs .* MiB of memory, and 8\.0 MiB is free"
    ) as refusal:
        replay(**large, few_vectors=0)
    # 400 vectors of 12,000 parameters are 18.3 MiB.
    assert float(re.search(r"needs ([\d.]+)", str(refusal.value))[1]) > 18.3
    assert not read_index(RunFolder(tmp_path)).latest
    with pytest.warns(UserWarning, match="curvature.few_vectors=2 was chosen"):
        rows = replay(**large)
    assert [float(row["value"]) for row in rows] == pytest.approx(expected, rel=1e-4)
    # With room again, the results that the folder has stand.
    monkeypatch.delenv("TRACE_JAX_MEMORY_GIB")
    monkeypatch.setattr("trace_analysis.replay.meter.Meter.results", None)
    with pytest.warns(UserWarning, match="was chosen"):
        assert replay(**large) == rows


def test_a_setting_that_is_refused_is_not_remembered(cli, tmp_path, monkeypatch, undrawn):
    def check_fits(signal, needed):
        if refusing:
            raise compiled.DoesNotFit("It does not fit.")

    monkeypatch.setattr(compiled, "check_fits", check_fits)
    command = "run", *TINY, "--steps=1", "--signals=performance", f"--out={tmp_path}"
    for refusing, words, examples in (
        (True, (*command, "--set=performance.examples=7"), None),
        (False, ("replay", tmp_path), 2500),
        (True, ("replay", tmp_path, "--set=performance.examples=7"), 2500),
    ):
        assert cli(*words)[0] == 2 * refusing
        latest = read_index(RunFolder(tmp_path)).latest.get("performance")
        assert (latest and latest.settings["examples"]) == examples


def test_the_weights_count_towards_a_forward_pass():
    weights = jax.ShapeDtypeStruct((2**14, 2**14), np.float32)
    program = jax.make_jaxpr(lambda w: np.ones(2**14, np.float32) @ w)(weights)
    assert 2**30 < compiled.rough_bytes(program.jaxpr) < 1.01 * 2**30


def test_running_out_is_a_refusal_and_no_other_error_is():
    with (
        pytest.raises(TraceError, match=r"needs 3\.0 GiB and ran out"),
        compiled.refusing_when_out("x", 3 * 2**30),
    ):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
    with pytest.raises(jax.errors.JaxRuntimeError), compiled.refusing_when_out("x"):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT")
