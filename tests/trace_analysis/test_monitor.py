import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from helpers import X, dense_model, dense_task, findings, read_rows, weights
from trace_analysis import Monitor, Reading, analyse
from trace_data import Split, Task
from trace_jax import trees


def test_live_measurement_never_alters_training(tmp_path, unrendered):
    model = trace_jax.from_function(
        lambda w, x: x @ w["w"], criterion=lambda y, t: jnp.sum((y - t) ** 2, -1) / 2
    )
    split, optimiser = Split(X, X[:, :2]), optax.adam(0.1)

    def step(params, moments):
        change, moments = optimiser.update(
            jax.grad(lambda w: jnp.mean((X @ w["w"] - X[:, :2]) ** 2))(params), moments
        )
        return optax.apply_updates(params, change), moments

    def train(measure):
        params = {"w": jnp.zeros((3, 2))}
        moments, donating = optimiser.init(params), jax.jit(step, donate_argnums=(0, 1))
        for number in range(1, 4):
            params, moments = donating(params, moments)
            last = measure(number, {"params": params}, moments)
        return trees.digest(params), last

    with Monitor(
        model,
        Task({"train": split, "val": split}),
        tmp_path,
        signals=["performance", "curvature", "sharpness"],
        settings={"sharpness.adam": True},
    ) as monitor:
        weights, last = train(monitor.measure)
    assert weights == train(lambda *_: None)[0]
    assert last["curvature/eigenvalue/train/1"] == pytest.approx(
        np.linalg.eigvalsh(X.T @ X / 16)[-1], rel=1e-4
    )
    assert last["sharpness/preconditioned/train"] > 0
    assert [row["step"] for row in read_rows(tmp_path, metric="loss", split="val")] == [
        "1",
        "2",
        "3",
    ]
    assert (tmp_path / "report.html").exists()


def test_live_and_replayed_stages_are_timed_on_the_split_that_they_name(tmp_path, undrawn):
    def levels(model, variables, batch, context, key):
        step = variables["params"]["head"][0, 0]
        return [Reading("level", step, split="train"), Reading("level", step - 2, split="val")]

    def at(step):
        return jax.tree.map(lambda w: 0 * w + step, weights(0))

    how = {"signals": [levels], "stages": ["levels/level/train>=1", "levels/level>=1"]}
    with Monitor(dense_model(), dense_task(), tmp_path / "live", **how) as monitor:
        for step in range(1, 7):
            monitor.measure(step, at(step))
    analyse(
        dense_model(),
        dense_task(),
        trace_jax.Trajectory(range(1, 7), at),
        tmp_path / "saved",
        **how,
    )
    for name in ("live", "saved"):
        assert findings(tmp_path / name)["stages"] == dict(zip(how["stages"], [1, 3], strict=True))
