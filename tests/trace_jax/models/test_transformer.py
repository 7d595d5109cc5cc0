import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import small_model, small_task
from trace_analysis.signals.study import Study, sample_of
from trace_jax import trees
from trace_jax.models import layers
from trace_jax.models.layers import dropout
from trace_jax.models.model import cross_entropy
from trace_jax.models.transformer import transformer
from trace_launch.config import PRESETS, make_config


def influence(model, variables, inputs):
    """[outputs, tokens]: whether the gradient of each output in each token's embedding is not 0."""

    def outputs(table):
        return model.apply({"params": variables["params"] | {"embedding": table}}, inputs, None)[0][
            ..., 0
        ].reshape(-1)

    return np.abs(jax.jit(jax.jacrev(outputs))(variables["params"]["embedding"])).sum(-1) > 0


def test_no_position_sees_a_later_one_or_another_packed_sentence():
    task = small_task()
    model, variables = small_model(task, layers=2)
    sample = sample_of(Study(model, task, variables), "train", 7)
    inputs, cells = trees.take(sample.batches, 0).inputs, sample.cells[0]
    assert len(inputs.tokens) < 7
    count = inputs.tokens.size
    model, variables = small_model(dataclasses.replace(task, vocabulary=count), layers=2)
    own_tokens = inputs._replace(tokens=np.arange(count).reshape(inputs.tokens.shape))
    sentence, position = np.divmod(cells, task.splits["train"].inputs.shape[1])
    allowed = (sentence[:, None] == sentence) & (position[:, None] >= position)
    np.testing.assert_array_equal(influence(model, variables, own_tokens), allowed[inputs.readout])


def test_the_inverted_control_sees_only_the_future():
    model, variables = small_model(small_task(), mask="inverted")
    np.testing.assert_array_equal(
        influence(model, variables, np.arange(6)[None])[:, :6], np.tri(6).T
    )


@pytest.mark.parametrize(
    ("preset", "vocabulary", "classes", "papers"),
    [
        ("trace-small", 600, 600, 110e3),
        ("trace-medium", 600, 600, 339e3),
        ("trace-large", 600, 600, 749e3),
        ("alchemy-withheld", 22, 108, 2.14e6),
    ],
)
def test_parameter_counts_are_the_papers(preset, vocabulary, classes, papers):
    model = transformer(make_config(PRESETS[preset].config, {}).transformer, vocabulary, classes)
    assert trees.count(jax.eval_shape(model.init, jax.random.key(0))) == pytest.approx(
        papers, rel=0.01
    )


def test_the_tiled_head_has_the_plain_loss_gradient_and_curvature(monkeypatch):
    monkeypatch.setattr(layers, "TILE_LOGITS", 250)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((101, 8), (8, 50), (50,))]
    targets, weights = rng.integers(50, size=101), rng.integers(3, size=101).astype(np.float32)
    direction = [rng.standard_normal(array.shape, np.float32) for array in arrays]

    def derivatives(loss):
        return jax.jit(lambda a: jax.jvp(jax.value_and_grad(loss), (a,), (direction,)))(arrays)

    ours = derivatives(lambda a: 2 * layers.head_loss(*a, targets, weights))
    plain = derivatives(lambda a: 2 * cross_entropy(a[0] @ a[1] + a[2], targets) @ weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, plain)


def test_dropout_masks_have_the_rate_and_are_independent():
    ones, key = jnp.ones((500, 400)), jax.random.key(0)
    first = dropout(ones, 0.1, key)
    others = [
        dropout(ones, 0.1, key, 1),
        dropout(ones, 0.1, jax.random.key(1)),
        jnp.roll(first, 1, 0),
        jnp.roll(first, 1, 1),
    ]
    assert np.mean(first == 0) == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.004)
    assert np.abs(np.corrcoef([x.ravel() for x in (first, *others)]) - np.eye(5)).max() < 0.01
    np.testing.assert_array_equal(dropout(ones[:100], 0.1, key), first[:100])
