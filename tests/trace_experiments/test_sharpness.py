"""Adam's sharpness on a quadratic loss, where it has a closed form."""

import itertools

import jax
import numpy as np
import optax
import pytest

import trace_jax
from helpers import curve, read_rows, task_of
from trace_analysis import Monitor
from trace_experiments import train

pytestmark = pytest.mark.usefixtures("undrawn")
X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
Y = X @ np.array([1, -2, 3], np.float32)
TASK, HESSIAN, START = task_of(X, Y), 2 * X.T @ X / 16, np.zeros(3, np.float32)
MODEL = trace_jax.from_function(
    lambda w, x: x @ w, lambda key: START, criterion=optax.squared_error
)
HOW = {"signals": ["performance", "sharpness"], "checkpoint_every": 3, "state_every": 1}


def states(optimiser):
    weights, state = START, optimiser.init(START)
    while True:
        yield weights, state
        change, state = optimiser.update(2 * X.T @ (X @ weights - Y) / 16, state, weights)
        weights = optax.apply_updates(weights, change)


def after(optimiser, steps=3):
    return next(itertools.islice(states(optimiser), steps, None))


def top(state, beta_2=0.999, epsilon=1e-8, kept=slice(None)):
    moment = np.asarray(optax.tree_utils.tree_get(state, "nu"), float)[kept] / (1 - beta_2**3)
    return np.linalg.eigvals(HESSIAN[kept, kept] / (np.sqrt(moment) + epsilon)).real.max()


def monitored(out, weights, state, **settings):
    settings = {f"sharpness.{name}": value for name, value in settings.items()}
    with Monitor(MODEL, TASK, out, signals=HOW["signals"], settings=settings) as monitor:
        return monitor.measure(3, {"params": weights}, state)


def test_train_measures_the_constants_and_a_rate_that_is_scaled_later(tmp_path):
    adam = optax.inject_hyperparams(optax.adam)(0.1, b1=0.5, b2=0.9, eps=0.5)
    optimiser = optax.chain(optax.chain(optax.clip(99.0), adam), optax.scale(0.1))
    stages = ["sharpness/over_threshold/train>=9"]  # so that it is measured live too
    train(MODEL, TASK, tmp_path, 3, optimiser=optimiser, stages=stages, **HOW)
    assert curve(tmp_path, metric="threshold")[3] == pytest.approx(3 / (0.5 * 0.01), rel=1e-3)
    (row,) = read_rows(tmp_path, metric="preconditioned", step="3")
    assert float(row["value"]) == pytest.approx(top(after(optimiser)[1], 0.9, 0.5), rel=1e-3)
    assert not row["note"]


LOOKALIKES = {
    "yogi": optax.yogi(0.1),
    "adamax": optax.adamax(0.1),
    "nadam": optax.inject_hyperparams(optax.nadam)(0.1),
    "radam": optax.inject_hyperparams(optax.radam)(0.1),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_an_optimiser_whose_state_looks_like_adams_is_skipped(tmp_path, name):
    with pytest.warns(UserWarning, match="Skipped sharpness.*were measured and are not"):
        run = train(MODEL, TASK, tmp_path / "trained", 3, optimiser=LOOKALIKES[name], **HOW)
    assert set(run.metrics.signal) == {"performance"}
    with pytest.warns(UserWarning, match="Skipped sharpness.*set sharpness.adam=true"):
        values = monitored(tmp_path / "live", *after(LOOKALIKES[name]))
    assert {path.partition("/")[0] for path in values} == {"performance"}


def test_the_users_word_gives_a_state_its_value(tmp_path):
    weights, state = after(optax.adam(0.1, b2=0.9))
    values = monitored(tmp_path, weights, state, adam=True, beta_2=0.9, learning_rate=0.1)
    assert values["sharpness/over_threshold/train"] == pytest.approx(top(state, 0.9) / 380, 1e-3)


def test_a_weight_that_never_had_a_gradient_is_left_out(tmp_path):
    weights, state = after(optax.adam(0.1))
    state = jax.tree.map(lambda x: x.at[0].set(0) if x.ndim else x, state)
    found = monitored(tmp_path, weights, state, adam=True)["sharpness/preconditioned/train"]
    assert found == pytest.approx(top(state, kept=slice(1, None)), rel=1e-3)
