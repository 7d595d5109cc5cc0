import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import read_rows
from trace_analysis import analyse
from trace_data import Split, Task


@pytest.mark.parametrize("scored", [0, slice(None)])
def test_reordered_words_are_duplicates_and_the_mean_has_no_embedding(scored, tmp_path, unrendered):
    rng = np.random.default_rng(0)
    tokens, table = rng.integers(8, size=(256, 6)), rng.standard_normal((8, 16)).astype(np.float32)

    def network(params, x):
        states = params[x]
        return states[:, scored], {"wte": states, "block": jnp.cumsum(states, 1)}

    split = Split(tokens, tokens[:, scored])
    task, model = Task({"train": split, "val": split}), trace_jax.from_function(network)
    trajectory = trace_jax.Trajectory([0], lambda _: {"params": table})
    analyse(model, task, trajectory, tmp_path, signals=["dimension"])
    found = {r["layer"]: float(r["value"]) for r in read_rows(tmp_path, metric="two_nn")}
    bags = np.unique(np.sort(tokens, axis=1), axis=0)
    expected = float(trace_jax.two_nn(table[bags].astype(float).mean(1)).value)
    assert len(bags) < 250
    assert found["wte"] == pytest.approx(expected, rel=1e-3)
    assert found["mean"] == found["block"] != found["wte"]
