"""Optimisers that take their gradients at other weights than those to evaluate."""

import itertools
import json

import jax
import numpy as np
import optax
import pytest
from optax.contrib import schedule_free_eval_params as averaged

import trace_jax
from helpers import curve, dense_model, dense_task, digests, true_loss, two_layers
from trace_analysis.store import weights
from trace_analysis.store.folder import RunFolder
from trace_experiments import batches, freeze, train
from trace_jax import TraceError, trees
from trace_jax.checkpoints.read import stamp

pytestmark = pytest.mark.usefixtures("undrawn")
STAGE = "performance/loss<=0.6"
HOW = {"batch_size": 16, "checkpoint_every": 5, "signals": [], "stages": [STAGE]}
FREE = optax.contrib.schedule_free_sgd(0.5, b1=0.6, weight_decay=0.05)
SAM = optax.contrib.sam(optax.sgd(0.5), optax.chain(optax.contrib.normalize(), optax.sgd(0.3)))
LABELS = {"head": "free", "layer_0": "plain"}


def only_the_head(state, params):
    inner = state[1].inner_states["free"].inner_state
    return params | {"head": averaged(inner._replace(z=inner.z["head"]), params["head"])}


CASES = {
    "schedule-free": (FREE, averaged),
    "nested, for one layer": (
        optax.chain(
            optax.clip(1.0), optax.multi_transform({"free": FREE, "plain": optax.sgd(0.5)}, LABELS)
        ),
        only_the_head,
    ),
    "sam": (
        optax.GradientTransformation(*SAM),
        lambda state, params: state.cache if state.steps_since_sync else params,
    ),
}


def plain_loop(optimiser, steps):
    @jax.jit
    def step(params, state, batch):
        def loss(params):
            logits = two_layers(params, batch.inputs)[0]
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

        change, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, change), state

    params = dense_model().init(jax.random.key(0))["params"]
    state = optimiser.init(params)
    for batch in itertools.islice(batches(dense_task(), batch_size=16), steps):
        params, state = step(params, state, batch)
    return jax.device_get((state, params))


def trained(out, steps, optimiser=FREE, **options):
    return train(dense_model(), dense_task(), out, steps, optimiser=optimiser, **HOW | options)


@pytest.mark.parametrize("name", CASES)
def test_the_weights_to_evaluate_are_saved_and_measured_across_a_resume(tmp_path, name):
    optimiser, to_evaluate = CASES[name]
    for steps in (7, 13):
        trained(tmp_path, steps, optimiser, measure_every=1)
    for step in (11, 13):  # measured live only, and a checkpoint
        state, params = plain_loop(optimiser, step)
        wanted = jax.device_get({"params": to_evaluate(state, params)})
        assert true_loss(wanted) != pytest.approx(true_loss({"params": params}), rel=1e-3)
        assert curve(tmp_path)[step] == pytest.approx(true_loss(wanted), rel=1e-4)
    found = trace_jax.open_checkpoints(tmp_path / "checkpoints").load(13)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


@pytest.mark.parametrize("together", [1, 2])
def test_a_fork_is_timed_on_the_average_and_its_frozen_part_stays_there(tmp_path, together):
    run = trained(tmp_path, 30, state_every=1)
    how = {"at": [5], "frozen": ["none", "head"], "replicates": 1, "together": together}
    freeze(dense_model(), dense_task(), run, optimiser=FREE, **how)
    unfrozen = curve(tmp_path / "forks" / "none@5")
    assert len(unfrozen) > 1
    assert unfrozen == pytest.approx({step: curve(tmp_path)[step] for step in unfrozen}, rel=1e-5)

    fork = RunFolder(tmp_path).fork("head", 5)
    last = weights.state_steps(fork)[-1]
    state = weights.state_tree(
        weights.read_state(RunFolder(tmp_path), 5) | weights.read_state(fork, last)
    )
    y, z = state["variables"]["params"], state["optimiser_state"]["z"]
    at_fork = trace_jax.open_checkpoints(tmp_path / "checkpoints").load(5)["params"]
    for iterate in (y, z):
        np.testing.assert_array_equal(iterate["head"], at_fork["head"])
    x = {"head": at_fork["head"], "layer_0": (y["layer_0"] - 0.4 * z["layer_0"]) / 0.6}
    assert curve(fork.path)[last] == pytest.approx(true_loss({"params": x}), rel=1e-5)


def test_the_first_checkpoint_is_the_initial_weights_whatever_zs_precision(tmp_path):
    trained(tmp_path, 1, optax.contrib.schedule_free_sgd(0.5, state_dtype="bfloat16"))
    start = jax.jit(dense_model().init)(jax.random.key(0))
    assert digests(tmp_path / "checkpoints")[0] == trees.digest(start)


def test_a_run_that_saved_training_iterates_is_not_taken_further(tmp_path, cli, monkeypatch):
    trained(tmp_path, 20)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["config"].pop("saved_weights", None)  # as an earlier release left it
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    before = stamp(tmp_path)
    with pytest.raises(TraceError, match="not those to evaluate"):
        trained(tmp_path, 30)
    with pytest.raises(TraceError, match="not those to evaluate"):
        freeze(dense_model(), dense_task(), tmp_path, optimiser=FREE)
    monkeypatch.setattr("helpers.for_task", lambda task: dense_model(), raising=False)
    status, _, said = cli("replay", tmp_path, "--model=helpers:for_task")
    assert status == 2 and "not those to evaluate" in said
    assert stamp(tmp_path) == before
    assert cli("report", tmp_path)[0] == 0


def test_an_average_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(TraceError, match="not shaped like the parameters"):
        trained(tmp_path / "new", 5, optax.flatten(FREE))
    assert not (tmp_path / "new").exists()
