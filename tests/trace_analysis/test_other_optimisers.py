"""Optimisers' states that come with a user's weights, and that a replay has without their code."""

import jax
import optax
import pytest
import torch

import trace_jax
from helpers import POINTS, curve, dense_model, dense_task, findings, save, true_loss, weights
from trace_analysis import Monitor, analyse
from trace_analysis.replay.meter import adam_for
from trace_analysis.selection import select
from trace_analysis.signals.study import Unavailable
from trace_experiments import train
from trace_jax.checkpoints.trajectory import read_live

pytestmark = pytest.mark.usefixtures("undrawn")
Y = weights(0)["params"]
STATE = optax.contrib.schedule_free_sgd(b1=0.5).init(weights(1)["params"])


def test_a_checkpoint_with_a_schedule_free_state_is_measured_at_its_average(tmp_path):
    save(tmp_path / "saved" / "1", {"params": Y, "opt_state": STATE})
    analyse(
        dense_model(), dense_task(), tmp_path / "saved", tmp_path / "run", signals=["performance"]
    )
    average = jax.device_get(optax.contrib.schedule_free_eval_params(STATE, Y))
    assert curve(tmp_path / "run")[1] == pytest.approx(true_loss({"params": average}), rel=1e-5)
    named = trace_jax.open_checkpoints(tmp_path / "saved", subtree="params").load(1)
    assert true_loss(named) == true_loss({"params": Y})


def test_a_monitor_refuses_a_schedule_free_state(tmp_path):
    with (
        Monitor(dense_model(), dense_task(), tmp_path, signals=["performance"]) as monitor,
        pytest.raises(trace_jax.TraceError, match="schedule_free_eval_params"),
    ):
        monitor.measure(1, {"params": Y}, STATE)


def test_probed_results_stand_in_a_replay_that_has_no_optimiser(tmp_path, cli, monkeypatch):
    how = {"optimiser": optax.adam(0.1), "signals": ["sharpness"], "state_every": 1}
    train(dense_model(), dense_task(), tmp_path, 2, **how)
    monkeypatch.setattr("helpers.for_task", lambda task: dense_model(), raising=False)
    status, _, said = cli("replay", tmp_path, "--model=helpers:for_task")
    assert (status, "Skipped" in said, findings(tmp_path)["skipped"]) == (0, False, {})
    assert curve(tmp_path, metric="threshold")[2] == pytest.approx(380, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RAdam", {}),
        ("NAdam", {}),
        ("Adamax", {}),
        ("Adam", {"amsgrad": True}),
        ("Adam", {"maximize": True}),
    ],
)
def test_pytorchs_relatives_of_adam_are_skipped(kind, options):
    network = torch.nn.Linear(6, 2)
    model = trace_jax.from_torch(network, POINTS[:2])
    optimiser = getattr(torch.optim, kind)(network.named_parameters(), **options)
    network(torch.ones(6)).sum().backward()
    optimiser.step()
    (signal,), like = select(dense_task(), ["sharpness"], {}).signals, model.state_dict.like
    with pytest.raises(Unavailable, match="it is defined for"):
        adam_for(signal, lambda: read_live(optimiser.state_dict(), model), like)
