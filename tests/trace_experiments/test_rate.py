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


def test_adams_threshold_of_stability_follows_the_scaled_rate(tmp_path):
    adam, stage = optax.adam(0.02), "sharpness/threshold>=0"
    how = {"optimiser": adam, "settings": {"sharpness.k": 1}, "stages": [stage]}
    train(
        dense_model(),
        dense_task(),
        tmp_path,
        5,
        checkpoint_every=1,
        state_every=1,
        signals=[],
        **how,
    )
    fork(dense_model(), dense_task(), tmp_path, at=[1], rate=[4], replicates=1, **how)
    found = curve(tmp_path / "forks" / "rate-4@1", signal="sharpness", metric="threshold")
    assert (found[1], found[2]) == pytest.approx((38 / 0.02, 38 / 0.08), rel=0.01)


def test_a_fork_that_diverges_is_named_and_not_trained_again(tmp_path, capsys):
    sgd = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.04))
    how = {"optimiser": sgd, "at": [2], "rate": [3e38], "replicates": 1}
    trained(tmp_path, sgd)
    with pytest.warns(UserWarning, match="diverged"):
        fork(dense_model(), dense_task(), tmp_path, **how)
    capsys.readouterr()
    run = fork(dense_model(), dense_task(), tmp_path, **how)
    assert "Forks to train" not in capsys.readouterr().err
    assert any("rate-3e+38@2 diverged" in text for text in run.findings.cautions)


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
        (optax.contrib.cocob(), 0.5, "second copy"),
        (optax.sgd(0.04), "half", "give a number"),
    ],
)
def test_what_cannot_be_scaled_is_refused(tmp_path, optimiser, factor, cause):
    trained(tmp_path, optimiser, 2)
    with pytest.raises(TraceError, match=cause):
        fork(dense_model(), dense_task(), tmp_path, optimiser=optimiser, rate=[factor])
    assert not (tmp_path / "forks").exists()
