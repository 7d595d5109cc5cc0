import jax
import numpy as np
import optax
import pytest

import trace_jax
from helpers import BATCH, KEY, Network, X, linen, nnx_network, save
from trace_data import Split
from trace_jax import TraceError, trees
from trace_jax.models.preflight import preflight
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater


def test_linen_states_by_name_and_in_order():
    model = linen(hidden=["norm", "active", "inner"])
    variables = model.init(KEY)
    outputs, hidden = jax.jit(model.apply)(variables, X)
    assert list(hidden) == ["norm", "active", "inner"]
    np.testing.assert_allclose(hidden["active"], np.maximum(hidden["inner"], 0))
    np.testing.assert_allclose(outputs, Network().apply(variables, X, train=False), rtol=1e-5)
    assert preflight(model, variables, BATCH, 2) == (model, [])
    with pytest.raises(TraceError, match="Did you mean 'inner'"):
        linen(hidden=["iner"]).apply(variables, X)


def test_nnx_states_checkpoints_and_an_untouched_module(tmp_path):
    nnx, module = nnx_network()
    model = trace_jax.from_nnx(module, hidden=["layers/1"])
    variables = model.init(KEY)
    _, hidden = jax.jit(model.apply)(variables, X)
    np.testing.assert_allclose(hidden["layers/1"], module.layers[1](X), rtol=1e-4, atol=1e-5)
    assert preflight(model, variables, BATCH, 2) == (model, [])
    assert not module.layers[2].deterministic
    save(tmp_path / "3", nnx.state(module, nnx.Not(nnx.RngState)))
    assert trees.digest(
        trace_jax.open_checkpoints(tmp_path, like=variables).load(3)
    ) == trees.digest(variables)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_training_updates_batch_statistics(kind):
    model = linen() if kind == "linen" else trace_jax.from_nnx(nnx_network()[1])
    variables = model.init(KEY)
    updater = Updater(optax.adam(0.05), variables["params"])
    trainer = Trainer(model, Split(X, BATCH.targets), updater, 16)
    start = updater.initial_state(variables)
    (state,) = next(trainer.train([Lane(start, 0)], [40]))
    (mean,) = (
        leaf for name, leaf in trees.named_leaves(state.variables).items() if name.endswith("mean")
    )
    np.testing.assert_allclose(mean, X.mean(0), rtol=1e-4)
    assert model.loss(state.variables, BATCH)[0] < model.loss(start.variables, BATCH)[0] / 2
