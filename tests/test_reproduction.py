import jax
import numpy as np
import pytest

from reproduction import lean
from trace_analysis.signals.study import Study
from trace_data import alchemy_task, generate_episodes


@pytest.mark.parametrize(("kind", "queries"), [("composition", 48), ("decomposition", 24)])
def test_the_lean_step_has_the_loss_and_the_gradient_of_the_built_in_model(kind, queries):
    task = alchemy_task(*generate_episodes(kind, 2))
    model, key = lean.model(task, drawn=queries), jax.random.key(0)
    variables = jax.jit(model.init)(key)
    batch = Study(model, task, variables).batch("train", 2)
    weights = batch.weights * np.linspace(0, 2, len(batch.weights), dtype=np.float32)
    batch = jax.device_put(batch._replace(weights=weights))
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda v, loss=loss: loss(v, batch, key)[0]))(variables)
        for loss in (model.learner, model.loss)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-3), ours, theirs)
    some = lean.model(task).learner
    sums = jax.lax.map(lambda key: some(variables, batch, key)[0], jax.random.split(key, 30))
    assert 0 < abs(sums.mean() - theirs[0]) < 4 * sums.std() / 30**0.5
