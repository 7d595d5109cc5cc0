import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training.train_state import TrainState

import trace_jax
from helpers import KEY, linen, save, small_model, small_task
from trace_jax import TraceError, trees
from trace_jax.checkpoints.optimisers import adam_in
from trace_jax.checkpoints.read import stamp
from trace_jax.errors import DamagedCheckpoint


def test_a_train_state_in_bfloat16_opens_read_only_by_a_relative_path(tmp_path, monkeypatch):
    variables = linen().init(KEY)
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables["params"])
    state = TrainState.create(apply_fn=None, params=half, tx=optax.adam(0.1))
    options = ocp.CheckpointManagerOptions(step_prefix="run2_ckpt")
    with ocp.CheckpointManager(tmp_path / "mes poids é", options=options) as manager:
        for step in (5, 40):
            items = {
                "state": ocp.args.StandardSave(state),
                "batch_stats": ocp.args.StandardSave(variables["batch_stats"]),
            }
            manager.save(step, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
    (tmp_path / "mes poids é" / "run2_ckpt_7").mkdir()
    monkeypatch.chdir(tmp_path)
    before = stamp(tmp_path)
    trajectory = trace_jax.open_checkpoints("mes poids é", like=variables)
    assert trajectory.steps == [5, 7, 40]
    widened = jax.tree.map(lambda x: np.asarray(x, np.float32), half)
    assert trees.digest(trajectory.load(40)) == trees.digest({**variables, "params": widened})
    assert trees.digest(
        trace_jax.open_checkpoints("mes poids é", subtree="state/params").load(5)
    ) == trees.digest({"params": widened})
    moment = adam_in(trajectory.optimiser_state(5), half).second_moment
    assert trees.digest(moment) == trees.digest(jax.tree.map(np.zeros_like, widened))
    with pytest.raises(DamagedCheckpoint, match="run2_ckpt_7"):
        trajectory.load(7)
    with pytest.raises(TraceError, match="holds no checkpoints"):
        trace_jax.open_checkpoints("absent")
    assert stamp(tmp_path) == before
    assert not (tmp_path / "absent").exists()


def test_safetensors_and_npz_files(tmp_path):
    kernel = np.arange(6, dtype=np.float32).reshape(3, 2)
    safetensors.numpy.save_file(
        {"dense.kernel": kernel.astype(jnp.bfloat16)}, tmp_path / "model-10.safetensors"
    )
    np.savez(tmp_path / "9.npz", **{"params/dense/kernel": kernel})
    trajectory = trace_jax.open_checkpoints(tmp_path)
    assert trajectory.steps == [9, 10]
    for step in trajectory.steps:
        assert trees.digest(trajectory.load(step)) == trees.digest(
            {"params": {"dense": {"kernel": kernel}}}
        )


def test_a_checkpoint_of_another_model_is_refused_by_its_leaves(tmp_path):
    def variables(**sizes):
        return small_model(small_task(), **sizes)[1]

    saved = variables(layers=3)
    save(tmp_path / "0", {"online": saved["params"], "ema": saved["params"]})
    faults = {
        "has, beyond the model's, ema/layer_2/": {"layers": 2},
        "lacks params/layer_3/": {"layers": 4},
        "another shape.*feed_forward": {"layers": 3, "ffn": 4},
    }
    for message, sizes in faults.items():
        with pytest.raises(TraceError, match=message):
            trace_jax.open_checkpoints(tmp_path, like=variables(**sizes), subtree="ema").load(0)
    with pytest.raises(TraceError, match="at ema, online"):
        trace_jax.open_checkpoints(tmp_path, like=saved).load(0)
