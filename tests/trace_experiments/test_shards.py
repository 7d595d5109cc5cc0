"""Workers that share a study, when something changes or fails between them."""

import jax
import optax
import pytest

from helpers import dense_model, dense_task, digests, findings, weights
from trace_analysis import analyse
from trace_experiments import freeze, sweep, train
from trace_jax import TraceError, Trajectory, devices

pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_diverged_run_does_not_hold_up_the_comparison(tmp_path):
    def work(index):
        grid = {"optimiser": {"wild": optax.sgd(float("inf")), "tame": optax.sgd(0.1)}}
        how = {"seeds": [0], "steps": 2, "signals": ["performance"], "shard": (index, 2)}
        return sweep(dense_model(), dense_task(), tmp_path, grid=grid, **how)

    with pytest.raises(TraceError, match="finite"):
        work(0)
    with pytest.warns(UserWarning, match="wild-seed0 diverged, and is left out"):
        assert work(1).exists()


def test_the_comparison_waits_for_every_shard_to_take_up_an_edit(tmp_path):
    def work(factor, shard):
        def size(model, variables, batch, context, key):
            return {"size": factor * variables["params"]["head"].sum()}

        how = {"seeds": [0, 1], "steps": 1, "signals": [size], "shard": shard}
        return sweep(dense_model(), dense_task(), tmp_path, **how)

    assert work(1.0, (0, 1)).exists()
    assert work(2.0, (0, 2)) is None
    assert work(2.0, (1, 2)).exists()


def test_a_seed_that_goes_on_alone_keeps_the_program_that_it_began_in(tmp_path):
    def work(name):
        how = {"optimiser": optax.adam(0.1), "signals": ["weights"], "together": 3}
        sweep(dense_model(), dense_task(), tmp_path / name, seeds=[0, 1, 2], steps=20, **how)

    work("whole")
    how = {"optimiser": optax.adam(0.1), "signals": ["weights"], "steps": 20}
    sweep(dense_model(), dense_task(), tmp_path / "late", seeds=[0, 1], together=2, **how)
    work("late")
    assert digests(tmp_path / "late/seed2/states") == digests(tmp_path / "whole/seed2/states")


def test_forks_that_were_given_up_too_soon_for_a_longer_wait_are_left_out(tmp_path):
    def work(max_delay, shard):
        how = {"at": [0], "frozen": ["layer_0", "head"], "max_delay": max_delay, "shard": shard}
        return freeze(model, task, tmp_path, optimiser=sgd, replicates=1, **how).findings

    model, task, sgd = dense_model(), dense_task(), optax.sgd(0.1)
    stages = ["performance/loss/train<=0.5"]
    train(model, task, tmp_path, 200, optimiser=sgd, checkpoint_every=5, signals=[], stages=stages)
    assert [bool(effect.censored) for effect in work(5, (0, 1)).plasticity.effects] == [True, False]
    halfway = work(100, (0, 2))
    assert [effect.layer for effect in halfway.plasticity.effects] == ["layer_0"]
    assert any("such as head@0" in text for text in halfway.cautions)
    assert len(work(100, (1, 2)).plasticity.effects) == 2


def test_a_shard_with_no_checkpoints_has_nothing_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    how = {"signals": ["performance"], "shard": (3, 4)}
    with pytest.warns(UserWarning, match="3 checkpoints still lack performance"):
        analyse(dense_model(), dense_task(), Trajectory(range(3), weights), tmp_path, **how)


def test_a_signal_that_failed_in_a_shard_and_was_dropped_is_not_awaited(tmp_path):
    def typo(model, variables, batch, context, key):
        return {"size": jax.numpy.sum(variables["params"]["haed"])}

    given = dense_model(), dense_task(), Trajectory(range(3), weights), tmp_path
    with pytest.raises(Exception, match="haed"):
        analyse(*given, signals=["performance", typo], shard=(0, 2))
    analyse(*given, signals=["performance"])
    assert findings(tmp_path)["cautions"] == []
