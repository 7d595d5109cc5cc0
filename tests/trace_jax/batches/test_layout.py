import jax
import numpy as np
import pytest

from helpers import small_model, small_task
from trace_data import alchemy_task, generate_episodes
from trace_jax import trees
from trace_jax.batches.layout import make_layout
from trace_jax.batches.sampling import fixed_batches
from trace_jax.models.model import cross_entropy


@pytest.mark.parametrize("objective", ["next_token", "frame"])
def test_packing_does_not_change_the_loss(objective):
    task = small_task(objective)
    model, variables = small_model(task, layers=2)
    split = task.splits["train"]
    padded = jax.jit(model.apply)(variables, split.inputs)[0]
    batches, _ = fixed_batches(make_layout(split, packed=True), np.arange(len(split)), 256)
    sums, weights = jax.lax.map(lambda batch: model.loss(variables, batch), batches)
    assert batches.inputs.tokens.size < 0.75 * split.inputs.size
    assert weights.sum() == split.weights.sum()
    assert sums.sum() == pytest.approx(
        float(np.sum(cross_entropy(padded, split.targets) * split.weights)), rel=1e-5
    )


@pytest.mark.parametrize("encoding", ["features", "stones", "transitions"])
def test_a_shared_support_gives_the_logits_of_separate_ones(encoding):
    task = alchemy_task(*generate_episodes("withheld"), encoding=encoding)
    model, variables = small_model(task, layers=2)
    shared, _ = fixed_batches(make_layout(task.splits["val"], packed=True), np.arange(2), 10**6)
    separate, _ = fixed_batches(make_layout(task.splits["val"], packed=False), np.arange(16), 10**6)
    apply = jax.jit(model.apply)
    alone = apply(variables, separate.inputs[0])[0][:, -1]
    together = apply(variables, trees.take(shared.inputs, 0))[0]
    assert alone.std(0).min() > 1e-3  # not NaN, and not the same for every query
    np.testing.assert_allclose(together, alone, atol=1e-5)
    np.testing.assert_array_equal(shared.targets[0], separate.targets[0][:, -1])
