import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from helpers import X, read_rows
from trace_analysis import Monitor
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
