"""The main job with an accelerator's settings, which take other paths than a CPU's."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import trace_jax
from helpers import TINY, dense_task, findings, read_rows
from trace_analysis.replay.compile import Runner
from trace_experiments import freeze, train
from trace_jax import TraceError, devices

pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_run_and_its_forks_agree_with_a_cpus(cli, tmp_path, monkeypatch):
    signals = "--signals=performance,curvature,dimension,probes,weights"
    small = "--set=curvature.k=2,curvature.examples=16,curvature.trace_samples=2"
    for name in ("cpu", "accelerator"):
        monkeypatch.setenv(devices.HARDWARE_VARIABLE, name)
        how = "--steps=40", "--stages=performance/loss<=5.5", f"--out={tmp_path / name}"
        assert cli("run", *TINY, signals, small, *how)[0] == 0
        assert cli("freeze", tmp_path / name, "--at=5", "--replicates=1")[0] == 0
    for metric in ("loss", "eigenvalue", "trace", "two_nn", "pos/accuracy", "movement_by_layer"):
        cpu, accelerator = (
            [float(row["value"]) for row in read_rows(tmp_path / name, metric=metric)]
            for name in ("cpu", "accelerator")
        )
        assert np.isfinite(cpu).any(), metric
        assert accelerator == pytest.approx(cpu, rel=2e-2, nan_ok=True), metric
    cpu, accelerator = (findings(tmp_path / name)["plasticity"] for name in ("cpu", "accelerator"))
    assert cpu["effects"] and accelerator == cpu


def test_forks_are_repeatable_and_a_run_is_if_asked(cli, tmp_path, monkeypatch):
    def jit(function, compiler_options=None, real=jax.jit, **rest):
        if getattr(function, "__name__", "") == "advance":
            seen.append(compiler_options)
        return real(function, compiler_options=compiler_options, **rest)

    def noting(runner, *arguments, real=Runner.__init__):
        seen.append(arguments[-1])
        real(runner, *arguments)

    def recorded(folder):
        return json.loads((folder / "run.json").read_text())["config"]["repeatable"]

    seen, options = [], devices.ACCELERATOR.repeatable
    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    monkeypatch.setattr(jax, "jit", jit)
    command = "train", *TINY, "--steps=40", "--stages=performance/loss<=5.5"
    assert cli(*command, f"--out={tmp_path / 'fast'}")[0] == 0
    assert cli(*command, "--repeatable", f"--out={tmp_path / 'same'}")[0] == 0
    assert seen == [{}, options]
    monkeypatch.setattr(Runner, "__init__", noting)
    assert cli("freeze", tmp_path / "fast", "--at=5", "--frozen=none", "--replicates=1")[0] == 0
    assert seen[-2:] == [options, options]  # the stage's signal, and the training
    folders = "fast", "same", "fast/forks/none@5"
    assert [recorded(tmp_path / name) for name in folders] == [False, True, True]


def test_max_pooling_cannot_repeat_and_says_so(tmp_path, monkeypatch):
    def pooled(w, x):
        return nn.max_pool((x @ w)[..., None], (2,), (2,))[..., 0]

    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    model = trace_jax.from_function(pooled, lambda key: np.eye(6, 4, dtype=np.float32))
    how = {"optimiser": optax.sgd(0.1), "signals": [], "stages": ["performance/loss<=9"]}
    with pytest.raises(TraceError, match="max pooling"):
        train(model, dense_task(), tmp_path, 4, repeatable=True, **how)
    train(model, dense_task(), tmp_path, 4, **how)
    with pytest.warns(UserWarning, match="differ by rounding too"):
        freeze(model, dense_task(), tmp_path, at=[0], frozen=["none"], replicates=1, **how)
