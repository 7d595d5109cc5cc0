"""A hidden state's axes are known by where they come from, even where their lengths are equal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import task_of
from trace_analysis.signals.checking import checked_study
from trace_analysis.signals.study import PointSettings, choose_points, hidden_points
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


SERIES = RNG.standard_normal((N, SIZE, SIZE), np.float32)


def steps_of(params, x):
    h, steps = jnp.zeros((len(x), SIZE)), []
    for t in range(x.shape[1]):
        h = jnp.tanh(x[:, t] + h @ params["square"])
        steps.append(h)
    return steps


def by_index(params, x):
    def step(h, t):
        return (jnp.tanh(x[:, t] + h @ params["square"]),) * 2

    return jax.lax.scan(step, jnp.zeros((len(x), SIZE)), jnp.arange(SIZE))[1]


def both_ways(params, x):
    pairs = zip(steps_of(params, x), steps_of(params, x[:, ::-1])[::-1], strict=True)
    return jnp.stack([forward + backward for forward, backward in pairs])


def reordered(params, x):
    order = jnp.argsort(x.sum(2) + jnp.arange(SIZE))[:, :1] + jnp.arange(3)
    return jnp.take_along_axis(x @ params["square"], order[..., None] % SIZE, 1).swapaxes(0, 1)


def pooled_by_attention(params, x):
    h = x + x @ params["square"]
    return jnp.einsum("btl,btf->blf", jax.nn.softmax(h @ params["square"], 1), h)


def mixed(params, x):
    h = (x.swapaxes(1, 2) @ params["square"]).swapaxes(1, 2)
    return h + h @ params["square"]


def patches(params, x):
    return x.reshape(-1, 2, 2, 2, 2).transpose(0, 1, 3, 2, 4).reshape(-1, SIZE, SIZE)


def widened(params, images):
    return jnp.concatenate([images, convolution(params, images)[1]["conv"]], 1)


def shuffled(params, images):
    h = jnp.tile(convolution(params, images)[1]["conv"], (1, 2, 1, 1))
    return h.reshape(-1, 2, 2, 2, 4, 4).transpose(0, 1, 4, 2, 5, 3).reshape(-1, 2, 8, 8)


TWICE = np.arange(2 * SIZE) // 2
# The state, its inputs, and its axes of positions.
LAYOUTS = {
    "a loop's steps": (lambda p, x: jnp.stack(steps_of(p, x)), SERIES, 0),
    "all steps but one": (
        lambda p, x: jnp.vstack([h[None] for h in steps_of(p, x)[1:]]),
        SERIES,
        0,
    ),
    "a scan over an index": (by_index, SERIES, 0),
    "a loop in both directions": (both_ways, SERIES, 0),
    "reordered by a constant": (lambda p, x: (x @ p["square"])[:, TWICE].swapaxes(0, 1), SERIES, 0),
    "reordered by the data": (reordered, SERIES, 0),
    "pooled by attention": (pooled_by_attention, SERIES, 1),
    "mixed over time": (mixed, SERIES, 1),
    "mixed, time first": (lambda p, x: jnp.einsum("btf,ts->sbf", x, p["square"]), SERIES, 0),
    "raw patches": (patches, SERIES, 1),
    "upsampled": (lambda p, x: widened(p, x)[:, :, TWICE[:, None], TWICE], IMAGES, (2, 3)),
    "resized": (
        lambda p, x: jax.image.resize(widened(p, x), (len(x), 8, 6, 6), "bilinear"),
        *(IMAGES, (2, 3)),
    ),
    "a pixel shuffle": (shuffled, IMAGES, (2, 3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_positions_are_averaged_however_they_were_made(layout):
    state, inputs, positions = LAYOUTS[layout]

    def network(params, x):
        h = state(params, x)
        pooled = h.mean(positions)
        return pooled @ params["filters"].reshape(16, 9)[: pooled.shape[1]], {"h": h}

    found = points_of(network, task_of(inputs, IDS[:, 0] % 2))
    assert list(found) == ["h"]
    expected = jax.jit(state)(PARAMS, inputs).mean(positions)
    np.testing.assert_allclose(found["h"], expected, atol=1e-4)


def layers_by_hand(params, x):
    first = x @ params["square"]
    second = first + params["table"][0]
    return jnp.stack([h[:, 0] for h in (x, first, second, second * params["filters"].sum())])


def shared_layers(params, x, count=3):
    def layer(h, _):
        return (jnp.tanh(h @ params["square"]),) * 2

    return jax.lax.scan(layer, x.mean(1), length=count)[1]


def last_steps(params, x):
    steps = steps_of(params, x)
    return jnp.stack([steps[-1], steps_of(params, jnp.stack(steps, 1))[-1]])


def poolings(params, x):
    return jnp.stack([x[:, 0], x[:, -1], x.mean(1)])


@pytest.mark.parametrize("state", [layers_by_hand, shared_layers, last_steps, poolings])
def test_layers_stay_layers_however_they_were_stacked(state):
    def network(params, x):
        return (h := state(params, x))[-1], {"h": h}

    found = points_of(network, task_of(SERIES, IDS[:, 0] % 2))
    assert list(found) == [f"h/{i}" for i in range(len(jax.eval_shape(state, PARAMS, SERIES)))]


def test_a_loop_that_could_be_over_depth_or_time_is_refused():
    def network(params, x):
        return (h := shared_layers(params, x, SIZE))[-1], {"h": h}

    with pytest.raises(TraceError, match="layers or positions"):
        points_of(network, task_of(SERIES, IDS[:, 0] % 2))
