"""A state that is too large for one device is spread over four, in a process of its own."""

import os
import subprocess
import sys

import jax
import numpy as np
import optax

from trace_data import Split
from trace_jax import devices, trees
from trace_jax.models.families import architecture_of
from trace_jax.models.huggingface import model_of
from trace_jax.training.interventions import Freeze
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater

SIZES = {"vocab_size": 101, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}


def forked(out):
    """Saves the weights after 3 steps, and the bytes that the compiler plans for one device."""
    model = model_of(
        architecture_of(SIZES | {"model_type": "llama", "num_attention_heads": 4}, (), "")
    )
    variables = jax.device_get(jax.jit(model.init)(jax.random.key(0)))
    ids = np.random.default_rng(0).integers(101, size=(16, 5))
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2, eps=1e-3))
    updater, plans = Updater(optimiser, variables["params"]), []
    trainer = Trainer(model, Split(ids[:, :-1], ids[:, 1:]), updater, 8)

    def noting(*key):
        def advance(*given):
            compiled = program.advance.lower(*given).compile()
            plans.append(devices.needed_bytes(compiled))
            return compiled(*given[:-1])

        program = trainer._compile(*key)
        return program._replace(advance=advance)

    trainer._program = noting
    lane = Lane(updater.initial_state(variables), 0, Freeze("L1H2"))
    ((reached,),) = trainer.train([lane], [3])
    moved = jax.tree.map(np.subtract, reached.variables, variables)
    np.savez(out, planned=plans[0], **trees.named_leaves(moved))


def test_four_devices_train_as_one_does_in_a_part_of_its_memory(tmp_path):
    def on(count):
        how = {"JAX_NUM_CPU_DEVICES": str(count), devices.MEMORY_VARIABLE: "0.01"}
        out = tmp_path / f"{count}.npz"
        subprocess.run([sys.executable, __file__, out], env=os.environ | how, check=True)
        return dict(np.load(out))

    one, four = on(1), on(4)
    assert four.pop("planned") < 0.45 * one.pop("planned")
    for name, moved in one.items():
        np.testing.assert_allclose(four[name], moved, atol=1e-3 * np.abs(moved).max(), err_msg=name)
    queries = four["params/layers/attention/query/kernel"]
    assert not queries[1, 2].any() and queries[1, 1].all()


def test_large_models_do_not_train_side_by_side(monkeypatch):
    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    sizes = [jax.ShapeDtypeStruct((count,), "float32") for count in (10**6, 10**8, 10**9)]
    assert list(map(devices.lanes_for, sizes)) == [64, 2, 1]


if __name__ == "__main__":
    forked(sys.argv[1])
