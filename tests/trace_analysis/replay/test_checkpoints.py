"""Checkpoints that diverged or vanish, and the optimiser states beside them."""

import dataclasses
import functools

import flax.serialization
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import trace_analysis
import trace_experiments
from helpers import (
    LABELS,
    POINTS,
    curve,
    dense_model,
    dense_task,
    read_rows,
    save,
    two_layers,
    weights,
)
from trace_analysis.replay.checkpoints import Past
from trace_analysis.replay.meter import adam_for
from trace_analysis.selection import select
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Unavailable
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.schemas import Manifest
from trace_jax import TraceError, Trajectory, open_checkpoints

PARAMS = weights(0)["params"]
pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_diverged_last_checkpoint_is_named_and_the_rest_replayed(tmp_path):
    def load(step):
        return jax.tree.map(lambda leaf: leaf * (np.nan if step == 2 else 1), weights(step))

    with pytest.warns(UserWarning, match="Checkpoint 2 is not measured: params/head holds NaN"):
        trace_analysis.analyse(
            dense_model(),
            dense_task(),
            Trajectory([2, 0, 1], load),
            tmp_path,
            signals=["similarity"],
        )
    found = curve(tmp_path, metric="cka_to_final", layer="hidden")
    assert list(found) == [0, 1] and found[1] == pytest.approx(1)


@pytest.mark.parametrize("reads", [1, 2, 3, 4])
def test_a_checkpoint_deleted_after_any_read_costs_only_itself(tmp_path, reads, recwarn):
    for step in range(3):
        np.savez(tmp_path / f"step_{step}.npz", **weights(step)["params"])
    saved, seen = open_checkpoints(tmp_path), []

    def load(step):
        variables = saved.load(step)
        seen.append(step)
        if seen.count(2) == reads:
            (tmp_path / "step_2.npz").unlink(missing_ok=True)
        return variables

    trajectory, out = dataclasses.replace(saved, load=load), tmp_path / ".run"
    trace_analysis.analyse(dense_model(), dense_task(), trajectory, out, signals=["similarity"])
    found = curve(out, metric="cka_to_final", layer="hidden")
    assert {0, 1} <= set(found) and found[max(found)] == pytest.approx(1)
    assert (2 in found) != any("step_2.npz cannot be read" in str(w.message) for w in recwarn)


def loss(params):
    logits, _ = two_layers(params, POINTS[:48])
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[:48]).mean()


def after(optimiser, updates=3):
    state, gradient = optimiser.init(PARAMS), jax.grad(loss)(PARAMS)
    for _ in range(updates):
        _, state = optimiser.update(gradient, state, PARAMS)
    return state


def dense_sharpness(epsilon):
    """With one gradient throughout, the corrected second moment is its square."""
    flat, unravel = ravel_pytree(PARAMS)
    scale = (np.abs(ravel_pytree(jax.grad(loss)(PARAMS))[0]).astype(float) + epsilon) ** -0.5
    hessian = jax.jit(jax.hessian(lambda w: loss(unravel(w))))(flat)
    return np.linalg.eigvalsh(scale[:, None] * hessian * scale)[-1]


def by_group(first, second):
    return optax.multi_transform({"a": first, "b": second}, {"head": "a", "layer_0": "b"})


def test_sharpness_takes_the_states_own_count_and_constants_or_else_the_settings(tmp_path):
    injected = optax.inject_hyperparams(optax.adamw)(0.01, b1=0.5, b2=0.95, eps=0.01)
    states = {
        1000: after(optax.chain(optax.clip(9.0), injected)),
        2000: after(by_group(optax.adam(0.1), optax.adamw(0.2))),
    }
    for step, state in states.items():
        save(tmp_path / "saved" / str(step), {"params": PARAMS, "opt_state": state})
    with pytest.warns(UserWarning, match="same weights"):
        trace_analysis.analyse(
            dense_model(),
            dense_task(),
            tmp_path / "saved",
            tmp_path / "run",
            signals=["sharpness"],
            settings={"sharpness.adam": True},
        )
    known, assumed = read_rows(tmp_path / "run", metric="preconditioned")
    assert float(known["value"]) == pytest.approx(dense_sharpness(0.01), rel=2e-3)
    assert float(assumed["value"]) == pytest.approx(dense_sharpness(1e-8), rel=2e-3)
    assert curve(tmp_path / "run", metric="threshold")[1000] == pytest.approx(600)


@pytest.mark.parametrize(
    ("optimiser", "reason"),
    [
        (optax.rmsprop(0.1), "state has nu where"),
        (optax.amsgrad(0.1), "nu_max"),
        (optax.inject_hyperparams(optax.adabelief)(0.1), "ScaleByBelief|cannot tell Adam from"),
        (optax.lamb(0.1), "cannot tell Adam from"),
        (by_group(optax.adam(0.1), optax.sgd(0.1)), "none for layer_0"),
    ],
)
def test_another_optimiser_is_not_taken_for_adam(tmp_path, optimiser, reason):
    (signal,), state = select(dense_task(), ["sharpness"], {}).signals, after(optimiser)
    save(tmp_path / "0", {"params": PARAMS, "opt_state": state})
    restored = open_checkpoints(tmp_path).optimiser_state(0)
    for form in (state, restored, flax.serialization.to_state_dict(state)):
        with pytest.raises(Unavailable, match=reason):
            adam_for(signal, form, weights(0))


def test_a_monitor_skips_sharpness_for_another_optimiser_and_goes_on(tmp_path):
    signals = ["performance", "sharpness"]
    with (
        pytest.warns(UserWarning, match="Skipped sharpness.*ScaleByBeliefState"),
        trace_analysis.Monitor(dense_model(), dense_task(), tmp_path, signals=signals) as monitor,
    ):
        values = monitor.measure(3, weights(0), after(optax.adabelief(0.1)))
    assert {name.partition("/")[0] for name in values} == {"performance"}


def test_a_url_is_not_made_a_local_folder(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    train = functools.partial(trace_experiments.train, dense_model(), dense_task(), steps=1)
    for call in (train, trace_analysis.open_run):
        with pytest.raises(TraceError, match="is a URL"):
            call("gs://bucket/x")
    with pytest.raises(TraceError, match="is a URL"):
        open_checkpoints("ftp://host/x")
    for command in ("run", "sweep", "generate"):
        status, _, messages = cli(command, "--out=s3://bucket/x")
        assert status == 2 and "is a URL" in messages
    assert not list(tmp_path.iterdir())


def test_finding_the_earlier_checkpoints_does_not_go_through_all_steps(tmp_path):
    compared = 0

    class Step(int):
        def __lt__(self, other):
            nonlocal compared
            compared += 1
            return int(self) < int(other)

    folder = RunFolder(tmp_path)
    folder.create(Manifest.new(dense_task(), 1, {}))
    reads = {"distance": "start", "movement": "previous"}
    journal, signal = Journal(folder), Signal("mine", print, jit=False, needs_earlier=reads)
    past = Past(journal, signal, weights(0), lambda step: True)
    for step in map(Step, range(1000)):
        journal.index.apply({"kind": "weights", "step": step, "weights": str(step), "stamp": ""})
        earlier, _ = past.of(step, {"params": step}, lambda step: True)
    assert (earlier.start, earlier.previous) == (0, 998)
    assert compared < 50 * 1000
