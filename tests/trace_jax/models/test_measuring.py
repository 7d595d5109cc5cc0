"""A hidden state's axes are known by where they come from, even where their lengths are equal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import task_of
from trace_analysis.signals.checking import checked_study
from trace_analysis.signals.points import PointSettings, choose_points, hidden_points
from trace_jax import TraceError

RNG = np.random.default_rng(0)
N, SIZE = 12, 4  # positions, features, heads and the preflight's examples are all as many
IDS = RNG.integers(9, size=(N, SIZE))
MASK = np.arange(SIZE) < RNG.integers(2, SIZE + 1, N)[:, None]
IMAGES = RNG.standard_normal((N, SIZE, SIZE, SIZE), np.float32)
PARAMS = {
    "table": RNG.standard_normal((9, SIZE), np.float32),
    "square": RNG.standard_normal((SIZE, SIZE), np.float32),
    "filters": RNG.standard_normal((SIZE, SIZE, 3, 3), np.float32),
}


def points_of(function, task, kind="sentence"):
    """[points, features] for each state, in the order of the task's examples."""
    variables = {"params": PARAMS}
    study, _ = checked_study(trace_jax.from_function(function), task, variables, [])
    points, _, _ = choose_points(study, PointSettings(points=kind))
    found = jax.jit(lambda v: hidden_points(study.model, v, points))(variables)
    order = np.argsort(np.random.default_rng(0).permutation(N))
    return {name: np.asarray(x)[order] for name, x in found.items()}


@pytest.mark.parametrize("task", ["tagging", "classifying", "classifying with a mask"])
def test_a_sequence_with_channels_first(task):
    def network(params, ids):
        h = params["table"][ids] @ params["square"]
        logits = h if task == "tagging" else h[:, 0]
        return logits, {"last": h, "first": h.swapaxes(1, 2), "time": h.transpose(1, 0, 2)}

    real = MASK if "mask" in task else np.ones_like(MASK)
    targets = IDS % 2 if task == "tagging" else IDS[:, 0] % 2
    found = points_of(network, task_of(IDS, targets, mask=real))
    states = PARAMS["table"][IDS] @ PARAMS["square"]
    expected = (states * real[..., None]).sum(1) / real.sum(1, keepdims=True)
    assert set(found) == {"last", "first", "time"}
    for points in found.values():
        np.testing.assert_allclose(points, expected, atol=1e-5)


def convolution(params, images):
    h = jax.lax.conv(images, params["filters"], (1, 1), "SAME")
    grouped = h.reshape(len(h), 2, -1)
    normed = (grouped / grouped.std(2, keepdims=True)).reshape(h.shape)
    pooled = normed.mean((2, 3), keepdims=True)
    states = {"input": images, "conv": h, "normed": normed, "pooled": pooled}
    return h.reshape(len(h), -1)[:, :2], states


def test_an_image_with_channels_first():
    found = points_of(convolution, task_of(IMAGES, IDS[:, 0] % 2))
    for name, state in convolution(PARAMS, IMAGES)[1].items():
        np.testing.assert_allclose(found[name], state.mean((2, 3)), atol=1e-4)


def test_stacked_layers_as_many_as_the_positions_stay_layers():
    def network(params, ids):
        def layer(h, row):
            return (jnp.tanh(h + row),) * 2

        last, states = jax.lax.scan(layer, params["table"][ids].mean(1), params["square"])
        return last, {"h": states}

    assert list(points_of(network, task_of(IDS, IDS[:, 0] % 2))) == [f"h/{i}" for i in range(SIZE)]


def flattened(params, images):
    return images.reshape(len(images), -1)[:, :SIZE] @ params["square"], {"h": images}


def shortened(params, ids):
    return params["table"][ids[:, 0]], {"h": params["table"][ids][:, ::2]}


def merged_by_position(params, ids):
    return params["table"][ids], {"h": params["table"][ids.T].reshape(-1, SIZE)}


@pytest.mark.parametrize(
    ("network", "task", "message"),
    [
        (flattened, task_of(IMAGES, IDS[:, 0] % 2), "which axis has its features"),
        (shortened, task_of(IDS, IDS[:, 0] % 2, mask=MASK), "padding cannot be left out"),
        (merged_by_position, task_of(IDS, IDS % 2), "needs that batch's axes"),
    ],
)
def test_a_state_that_cannot_be_read_rightly_is_refused(network, task, message):
    with pytest.raises(TraceError, match=message):
        points_of(network, task)
