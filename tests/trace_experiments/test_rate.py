"""Forks that scale the learning rate."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import curve, dense_model, dense_task, findings
from trace_experiments import fork, train
from trace_jax import TraceError

pytestmark = pytest.mark.usefixtures("undrawn")
STAGE = "performance/loss<=0.5"


def trained(out, optimiser, steps=120):
    how = {"checkpoint_every": 10, "measure_every": 2, "signals": [], "stages": [STAGE]}
    return train(dense_model(), dense_task(), out, steps, optimiser=optimiser, **how)


def test_a_fork_is_the_run_whose_schedule_drops_at_that_step(tmp_path):
    adamw = optax.adamw(2e-3, weight_decay=0.3)
    dropping = optax.adamw(lambda step: jnp.where(step < 6, 2e-3, 5e-4), weight_decay=0.3)
    run, other = trained(tmp_path / "run", adamw, 400), trained(tmp_path / "other", dropping, 60)
    fork(dense_model(), dense_task(), run, optimiser=adamw, at=[6], rate=[0.25], replicates=1)
    ours, theirs = curve(run.path / "forks" / "rate-0.25@6"), curve(other.path)
    steps = range(8, 61, 2)
    np.testing.assert_allclose([ours[s] for s in steps], [theirs[s] for s in steps], rtol=1e-4)


def test_plain_descent_takes_twice_as_long_at_half_the_rate(tmp_path):
    sgd = optax.sgd(0.04)
    time = trained(tmp_path, sgd).findings.stages[STAGE]
    how = {"at": [0], "rate": [0.5, 1, 2], "frozen": ["none"], "replicates": 2, "together": 2}
    run = fork(dense_model(), dense_task(), tmp_path, optimiser=sgd, **how)
    found = {e.layer: (e.delay, e.verdict) for e in run.findings.plasticity.effects}
    assert found == {
        "none": (0, "no_effect"),
        "rate-1": (0, "no_effect"),
        "rate-0.5": (pytest.approx(time, abs=2), "delayed"),
        "rate-2": (pytest.approx(-time / 2, abs=2), "hastened"),
    }
    assert "the learning rate × 0.5" in run.report.read_text()


def test_the_flag(cli, tmp_path):
    flags = "--sentences=200", "--steps=6", "--checkpoint_every=1", "--signals=performance"
    assert cli("run", *flags, "--stages=performance/loss<=99", f"--out={tmp_path}")[0] == 0
    status, _, said = cli("fork", tmp_path, "--at=0")
    assert (status, "--frozen or --rate" in said) == (2, True)
    assert cli("fork", tmp_path, "--at=0", "--rate=0.5,3", "--replicates=1")[0] == 0
    assert [x["layer"] for x in findings(tmp_path)["plasticity"]["forks"]] == ["rate-0.5", "rate-3"]


@pytest.mark.parametrize(
    ("optimiser", "factor", "cause"),
    [
        (optax.sgd(0.04), -1, "0 or more"),
        (optax.sgd(0.04), np.nan, "0 or more"),
        (optax.contrib.schedule_free_sgd(0.1), 0.5, "second copy"),
    ],
)
def test_what_cannot_be_scaled_is_refused(tmp_path, optimiser, factor, cause):
    trained(tmp_path, optimiser, 2)
    with pytest.raises(TraceError, match=cause):
        fork(dense_model(), dense_task(), tmp_path, optimiser=optimiser, rate=[factor])
    assert not (tmp_path / "forks").exists()
