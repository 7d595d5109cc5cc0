"""The final scores of forks of our own runs, and forks without some of their examples."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from helpers import curve, dense_model, dense_task, two_layer_init
from trace_data import Split, Task
from trace_experiments import batches, fork, freeze, recording, train
from trace_jax import TraceError

pytestmark = pytest.mark.usefixtures("undrawn")
SGD = optax.sgd(0.04)


def trained(out, task=None, model=None, steps=60, **how):
    how = {"optimiser": SGD, "checkpoint_every": 5, "signals": ["performance"]} | how
    return train(model or dense_model(), task or dense_task(), out, steps, **how)


def forked(out, task=None, model=None, **how):
    how = {"optimiser": SGD, "at": [0], "replicates": 2} | how
    return fork(model or dense_model(), task or dense_task(), out, **how)


def test_a_run_without_stages_is_timed_by_its_loss_and_scored_at_its_end(tmp_path):
    loss = curve(trained(tmp_path).path)
    run = forked(tmp_path, rate=[0.5], frozen=["none"])
    (stage, half), *_ = run.findings.plasticity.control.items()
    assert half == min(step for step in loss if loss[step] <= (loss[0] + loss[60]) / 2)
    assert "half-way" in stage
    same, slow = run.findings.fork_outcomes
    # Each batch is all the data, so half the rate is close to half the time.
    assert (slow.until, slow.twin, slow.verdict) == (60, pytest.approx(loss[60]), "worse")
    assert slow.fork == pytest.approx(loss[30], rel=0.02)
    assert (same.change.mean, same.verdict, same.fidelity.faithful) == (0, "no_effect", True)
    assert "The twin is like the run: it made 100%" in run.report.read_text()


def test_a_frozen_study_is_taken_on_to_the_end_and_keeps_no_large_state(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "KEPT_BYTES", 0)
    trained(tmp_path, stages=["performance/loss<=0.65"])
    how = {"optimiser": SGD, "at": [0], "frozen": ["head"], "replicates": 2}
    first = freeze(dense_model(), dense_task(), tmp_path, **how).findings
    assert not first.fork_outcomes and max(curve(tmp_path / "forks" / "head@0-r1")) < 60
    assert [x.until for x in forked(tmp_path, until=52, **how).findings.fork_outcomes] == [52]
    last = forked(tmp_path, **how).findings
    assert ([x.until for x in last.fork_outcomes], last.plasticity) == ([60], first.plasticity)
    assert freeze(dense_model(), dense_task(), tmp_path, **how).findings == last
    assert not list((tmp_path / "forks").rglob("states"))


def regression(targets):
    """Each example has a weight of its own, so what one teaches is known."""
    train_split = Split(np.eye(8), np.asarray(targets, np.float32))
    model = trace_jax.from_function(
        lambda p, x: x @ p["w"],
        lambda key: {"w": jnp.zeros(8)},
        criterion=lambda outputs, targets: (outputs - targets) ** 2,
    )
    return Task({"train": train_split, "val": Split(np.eye(8), np.ones(8, np.float32))}), model


def test_examples_are_named_in_any_of_these_ways(tmp_path):
    task, model, out = *regression(np.ones(8)), tmp_path / "run"
    how = {"optimiser": optax.sgd(0.5)}
    trained(out, task, model, **how)
    (tmp_path / "a.txt").write_text("1\n\n2\n5\n")
    (tmp_path / "a.csv").write_text('text,index\n"a,\nb",5\nc,1\n')
    for without in ([1, 2, 5], ["1:2", "5", "2"], [tmp_path / "a.txt"], [tmp_path / "a.csv", 2]):
        (found,) = forked(out, task, model, without=without, **how).findings.fork_outcomes
        assert (found.fork, found.twin) == pytest.approx((3 / 8, 0), abs=1e-4)
    for wrong, cause in [
        ({"without": [8]}, "the last is 7"),
        ({"without": ["5:2"]}, "names no example"),
        ({"without": [-1]}, "is no file"),
        ({"without": ["source=web"]}, "column"),
        ({"without": ["batch:60"]}, "0 to 59"),
        ({"without": ["0:7"]}, "no example to train on"),
        ({"without": [out / "run.json"]}, "one place to a line"),
        ({"rate": [2], "weight": 2}, "Name the examples"),
        ({"rate": [2], "until": 61}, "past the run's end"),
        ({"rate": [2], "until": 10, "at": [10]}, "before they end"),
    ]:
        with pytest.raises(TraceError, match=cause):
            forked(out, task, model, **how | wrong)


def test_leaving_out_a_corrupt_batch_cures_the_run(tmp_path):
    order = batches(regression(np.ones(8))[0], batch_size=2)
    (_, corrupt) = next(order), next(order).inputs.sum(0)
    task, model = regression(1 + 9 * corrupt)
    how = {"optimiser": optax.sgd(1.0)}
    trained(tmp_path, task, model, steps=4, batch_size=2, checkpoint_every=1, **how)
    run = forked(tmp_path, task, model, without=["batch:1"], replicates=1, **how)
    (found,) = run.findings.fork_outcomes
    assert (found.twin, found.fork) == pytest.approx((2 * 81 / 8, 2 / 8))
    assert "the batch of step 1 left out" in run.report.read_text()


def test_a_fork_is_measured_under_its_clamp(tmp_path):
    def marked(params, x):
        return trace_jax.site(jnp.tanh(x @ params["layer_0"]), "feed_forward") @ params["head"]

    model = trace_jax.from_function(marked, two_layer_init)
    loss = curve(trained(tmp_path, model=model).path)
    (found,) = forked(
        tmp_path, model=model, at=[30], clamp=["feed_forward_0:zero"]
    ).findings.fork_outcomes
    assert (found.twin, found.fork) == pytest.approx((loss[60], np.log(2)))
