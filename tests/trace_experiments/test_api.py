import itertools
import logging
import os
import signal
import subprocess
import sys
import warnings

import jax
import matplotlib
import numpy as np
import optax
import pytest

import trace_jax
from helpers import (
    POINTS,
    Network,
    X,
    curve,
    dense_model,
    dense_task,
    digests,
    linen,
    two_layers,
    value,
)
from trace_analysis import Signal
from trace_data import Split, Task
from trace_experiments import batches, freeze, train
from trace_jax import TraceError, trees
from trace_jax.checkpoints.read import read_tree

pytestmark = pytest.mark.usefixtures("undrawn")
STAGE = "performance/loss<=0.68"
LOSSES = optax.softmax_cross_entropy_with_integer_labels
OPTIMISERS = {
    "momentum": optax.sgd(0.3, momentum=0.9),
    "muon": optax.contrib.muon(0.05, weight_decay=0.1),
    "schedule": optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 3, 30), weight_decay=0.1),
    "multi_transform": optax.multi_transform(
        {"a": optax.adam(0.1, mu_dtype="bfloat16"), "b": optax.sgd(0.5)},
        {"head": "a", "layer_0": "b"},
    ),
    "random key in its state": optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.sgd(1.0)),
    "accumulation": optax.MultiSteps(optax.lion(0.05), 2),
    "reads the loss": optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(patience=2)),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(4)),
}


def last_weights(run):
    trajectory = trace_jax.open_checkpoints(run.path / "checkpoints")
    return trajectory.load(trajectory.steps[-1])


def assert_close(ours, theirs):
    ours, theirs = trees.named_leaves(ours), trees.named_leaves(theirs)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_any_optimiser_matches_plain_optax_resumes_and_freezes(optimiser, tmp_path):
    model, task = dense_model(), dense_task()
    how = {"optimiser": optimiser, "batch_size": 20, "checkpoint_every": 4, "state_every": 0}
    how |= {"seed": 3, "signals": [], "stages": [STAGE]}
    train(model, task, tmp_path / "resumed", 7, **how)
    resumed, whole = (train(model, task, tmp_path / n, 24, **how) for n in ("resumed", "whole"))
    assert digests(resumed.path / "states") == digests(whole.path / "states")

    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return LOSSES(two_layers(params, x)[0], y).mean()

        found, gradient = jax.value_and_grad(loss)(params)
        extra = {"value": found, "grad": gradient, "value_fn": loss}
        change, state = optax.with_extra_args_support(optimiser).update(
            gradient, state, params, **extra
        )
        return optax.apply_updates(params, change), state

    params = model.init(jax.random.key(3))["params"]
    state = optimiser.init(params)
    for batch in itertools.islice(batches(task, batch_size=20, seed=3), 24):
        params, state = step(params, state, batch.inputs, batch.targets)
    assert_close(last_weights(resumed)["params"], params)

    # The run was measured at step 7, off its grid, and the forks must be too.
    how = {"optimiser": optimiser, "at": [2], "frozen": ["none", "head"], "replicates": 1}
    run = freeze(model, task, resumed, **how)
    delays = {fork.layer: fork.stages[STAGE] for fork in run.findings.plasticity.forks}
    assert (delays["none"].delay, delays["none"].censored) == (0, False)
    (state,) = (run.path / "forks" / "head@2" / "states").iterdir()
    moved = trees.named_leaves(read_tree(state)["variables"])
    assert list(moved) == ["params/layer_0"]


def test_batch_statistics_see_no_padding_in_an_epochs_short_last_batch(tmp_path):
    split = Split(X, (X[:, 0] > 2).astype(int))
    task, sgd, model = Task({"train": split, "val": split}), optax.sgd(0.1, 0.9), linen(dropout=0.0)
    run = train(
        model, task, tmp_path, 8, optimiser=sgd, batch_size=6, checkpoint_every=8, signals=[]
    )

    @jax.jit
    def step(variables, state, x, y):
        def loss(params):
            outputs, updated = Network(0.0).apply(
                {**variables, "params": params}, x, mutable="batch_stats"
            )
            return LOSSES(outputs, y).mean(), updated

        gradient, updated = jax.grad(loss, has_aux=True)(variables["params"])
        change, state = sgd.update(gradient, state)
        return {"params": optax.apply_updates(variables["params"], change), **updated}, state

    variables = model.init(jax.random.key(0))
    state = sgd.init(variables["params"])
    for batch in itertools.islice(batches(task, batch_size=6), 8):
        variables, state = step(variables, state, batch.inputs, batch.targets)
    assert_close(last_weights(run), variables)


def test_an_epoch_of_batches_holds_each_example_once():
    first, second = (
        np.concatenate(
            [b.inputs for b in itertools.islice(batches(dense_task(), batch_size=20), n, n + 3)]
        )
        for n in (0, 3)
    )
    assert sorted(first.tolist()) == sorted(second.tolist()) == sorted(POINTS[:48].tolist())
    assert first.tolist() != second.tolist()


def process_settings():
    root = logging.getLogger()
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")},
        # A measurement sets the precision, but for its own thread and duration only.
        "jax": jax.config.values | {"jax_default_matmul_precision": None},
        "logging": (root.level, list(root.handlers), logging.getLogger("absl").level),
        "hooks": (sys.unraisablehook, sys.excepthook, list(sys.path), list(warnings.filters)),
        "matplotlib": {k: v for k, v in dict.items(matplotlib.rcParams) if k != "backend"},
    }


def test_it_leaves_the_process_alone_and_saves_on_ctrl_c(tmp_path):
    seen = []

    def spy(model, variables, batch, context, key):
        seen.append(process_settings())
        if len(seen) == 5:
            raise KeyboardInterrupt
        return {"size": np.abs(variables["params"]["head"]).sum()}

    def run(out):
        how = {
            "signals": [Signal("spy", spy, jit=False)],
            "stages": ["spy/size>=9"],
        }
        return train(
            dense_model(), dense_task(), out, 40, checkpoint_every=10, measure_every=5, **how
        )

    before, precision = process_settings(), jax.config.jax_default_matmul_precision
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "stopped")
    assert max(digests(tmp_path / "stopped" / "states")) == 15
    assert seen[-1] == before
    stopped, whole = run(tmp_path / "stopped"), run(tmp_path / "whole")
    assert digests(stopped.path / "checkpoints") == digests(whole.path / "checkpoints")
    assert process_settings() == before
    assert jax.config.jax_default_matmul_precision == precision


def test_sharpness_is_skipped_unless_the_optimiser_is_known_to_be_adam(tmp_path):
    def run(name, optimiser):
        how = {"signals": ["performance", "sharpness"], "state_every": 1, "checkpoint_every": 5}
        return train(
            dense_model(),
            dense_task(),
            tmp_path / name,
            5,
            optimiser=optimiser,
            **how,
        )

    with pytest.warns(UserWarning, match="Skipped sharpness: it is defined for Adam"):
        assert set(run("rmsprop", optax.rmsprop(1e-3)).metrics.signal) == {"performance"}
    ours, theirs = (
        run("ours", None),
        run("theirs", optax.adam(1e-3)),
    )
    assert value(theirs, step="5", metric="over_threshold") == pytest.approx(
        value(ours, step="5", metric="over_threshold"), rel=1e-3
    )
    assert curve(theirs) == pytest.approx(curve(ours))


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        ({"optimiser": optax.sgd}, "Give an optax transformation"),
        ({"optimiser": optax.lookahead(optax.sgd(0.1), 2, 0.5)}, "cannot update this model"),
        ({"steps": 2.5}, "whole number"),
        ({"batch_size": 0}, "at least 1"),
        ({"stages": STAGE}, "as a list"),
        ({"stages": ["mine/size>=1"]}, "give it among the signals"),
        ({"stop_early": True}, "needs stages"),
        ({"model": trace_jax.from_function(two_layers)}, "model with `init`"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(tmp_path, mistake, remedy):
    with pytest.raises(TraceError, match=remedy):
        train(
            **{"model": dense_model(), "task": dense_task(), "steps": 4} | mistake,
            out=tmp_path / "new",
        )
    assert not (tmp_path / "new").exists()


@pytest.mark.filterwarnings("ignore:.*the same weights")
def test_sharpness_under_accumulation_counts_adams_own_updates(tmp_path):
    def last(name, optimiser, steps):
        how = {"signals": ["sharpness"], "settings": {"sharpness.learning_rate": 1e-3}}
        run = train(dense_model(), dense_task(), tmp_path / name, steps, optimiser=optimiser, **how)
        return value(run, step=str(steps), metric="preconditioned")

    # Each batch is the whole split, so four of them accumulate to one.
    accumulated = last("accumulated", optax.MultiSteps(optax.adam(1e-3), 4), 8)
    assert accumulated == pytest.approx(last("plain", optax.adam(1e-3), 2), rel=1e-3)


def test_the_users_logging_is_left_unconfigured(tmp_path):
    script = """
import logging, pathlib, sys, numpy, trace_experiments
from trace_jax.checkpoints import read, write
write.StepWriter(folder := pathlib.Path(sys.argv[1])).save(0, {"w": numpy.ones(1)})
read.read_tree(folder / "0")
print(logging.root.handlers)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"[]\n"
