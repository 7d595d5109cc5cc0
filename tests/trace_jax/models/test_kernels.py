"""A stable rank is that of the linear maps that the model applies, however they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import trace_jax
from helpers import KEY, measured, nnx_network, task_of

RNG = np.random.default_rng(0)


def drawn(*shape):
    return RNG.standard_normal(shape, np.float32)


def rank_of(matrices):
    matrices = [np.asarray(matrix, float) for matrix in matrices]
    return sum(np.sum(m**2) for m in matrices) / sum(np.linalg.norm(m, 2) ** 2 for m in matrices)


def total(outputs, targets):
    return outputs.reshape(len(targets), -1).mean(1)


def row_of(model, params, x):
    task = task_of(x, np.zeros(len(x), np.float32))
    return measured(model, task, {"params": params}, "weights")[0]["weights/stable_rank"]


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_attention_with_heads_wider_than_the_model(library):
    x, options = drawn(4, 5, 8), {"qkv_features": 128, "use_bias": False}
    if library == "linen":
        model = trace_jax.from_linen(nn.MultiHeadAttention(8, **options), x, criterion=total)
    else:
        nnx, _ = nnx_network()
        module = nnx.MultiHeadAttention(8, 8, decode=False, rngs=nnx.Rngs(0), **options)
        model = trace_jax.from_nnx(module, criterion=total)
    params = {
        name: {"kernel": np.outer(drawn(8), drawn(128)).reshape(8, 8, 16) / 8}
        for name in ("query", "key", "value")
    }
    params["out"] = {"kernel": np.outer(drawn(128), drawn(8)).reshape(8, 16, 8) / 8}
    assert row_of(model, params, x).value == pytest.approx(1)


def convolved(layout):
    return lambda w, x: jax.lax.conv_general_dilated(
        x.reshape(-1, 2, 2, 2), w, (1, 1), "SAME", dimension_numbers=("NHWC", layout, "NHWC")
    )


def layer(h, w):
    return jnp.einsum("bd,dhk->bhk", h, w).mean(2), None


def normalised(w, x):
    unit = w / jnp.linalg.norm(w, axis=0)
    return jax.jit(jnp.dot)(x[:, :2].astype(jnp.bfloat16), unit.astype(jnp.bfloat16).reshape(2, -1))


def by_layer(w):
    return w.reshape(-1, 8, 128)


# The kernel's shape, its use on inputs [B, 8], and its matrices.
USES = {
    "inputs in the middle": (
        (5, 8, 6),
        lambda w, x: jnp.einsum("bd,hdk->bhk", x, w),
        lambda w: [w.transpose(1, 0, 2).reshape(8, 30)],
    ),
    "experts": (
        (4, 2, 9),
        lambda w, x: jnp.einsum("bed,edf->bef", x.reshape(-1, 4, 2), w),
        list,
    ),
    "experts that are chosen": (
        (4, 8, 3),
        lambda w, x: jnp.einsum("bkdh,bd->bh", w[jax.lax.top_k(x[:, :4], 2)[1]], x),
        list,
    ),
    "ragged experts": (
        (4, 8, 3),
        lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([len(x), 0, 0, 0])),
        list,
    ),
    "convolution": ((3, 3, 2, 2), convolved("HWIO"), lambda w: [w.reshape(18, 2)]),
    "PyTorch's convolution": ((2, 2, 3, 3), convolved("OIHW"), lambda w: [w.reshape(2, 18)]),
    "normalised, reshaped and rounded": ((2, 5, 6), normalised, lambda w: [w.reshape(2, 30)]),
    "scanned": (
        (2, 8, 8, 16),
        lambda w, x: jax.lax.scan(jax.checkpoint(layer), x, w)[0],
        by_layer,
    ),
    "indexed in a loop": (
        (2, 8, 8, 16),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda i, h: layer(h, w[i])[0], x),
        by_layer,
    ),
    "unpacked": ((3, 8, 5), lambda w, x: sum(x @ one for one in w), list),
    "a table for each field": (
        (2, 7, 5),
        lambda w, x: sum(w[i][(x[:, i] > 0).astype(int)] for i in range(2)),
        list,
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_kernel_is_parted_as_it_is_used(use):
    shape, function, matrices = USES[use]
    kernel, model = drawn(*shape), trace_jax.from_function(function, criterion=total)
    found = row_of(model, kernel, drawn(4, 8)).value
    assert found == pytest.approx(rank_of(matrices(kernel)), rel=1e-5)


@pytest.mark.parametrize("window", [(3,), (3, 3)])
def test_a_convolution_with_one_output_is_a_vector(window):
    x = drawn(4, *window, 2)
    network = nn.Sequential([nn.Conv(5, window), nn.Conv(1, window)])
    model = trace_jax.from_linen(network, x, criterion=total)
    params = jax.tree.map(lambda w: drawn(*w.shape), jax.eval_shape(model.init, KEY)["params"])
    expected = rank_of([params["layers_0"]["kernel"].reshape(-1, 5)])
    assert row_of(model, params, x).value == pytest.approx(expected, rel=1e-5)


def test_a_partitioned_bias_is_no_matrix():
    def function(params, x):
        return (x @ params["w"]).reshape(-1, 2, 3) + params["bias"].value

    params = {"bias": nn.Partitioned(drawn(2, 3), (None, None)), "w": drawn(8, 6)}
    found = row_of(trace_jax.from_function(function, criterion=total), params, drawn(4, 8))
    assert found.value == pytest.approx(rank_of([params["w"]]), rel=1e-5)


def test_stacked_vectors_are_no_matrix():
    def function(params, x):
        return x * params["gains"][0] * params["gains"][1] @ params["w"]

    params = {"gains": drawn(2, 8), "w": drawn(8, 3)}
    found = row_of(trace_jax.from_function(function, criterion=total), params, drawn(4, 8))
    assert found.value == pytest.approx(rank_of([params["w"]]), rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: jnp.sum(x[:, :, None, None] * w, 1),
        lambda w, x: jnp.einsum("bd,dhk->bhk", x, w) + jnp.einsum("bh,dhk->bdk", x, w),
    ],
    ids=["no product", "two products that disagree"],
)
def test_a_kernel_whose_sides_cannot_be_told_has_no_stable_rank(function):
    found = row_of(trace_jax.from_function(function, criterion=total), drawn(8, 8, 3), drawn(4, 8))
    assert np.isnan(found.value)
    assert "cannot be told apart" in found.note


def test_a_scan_of_flax_layers_with_its_stack_on_the_second_axis():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return nn.DenseGeneral((8, 16))(h).mean(2), None

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            scan = nn.scan(
                Block, variable_axes={"params": 1}, split_rngs={"params": True}, length=3
            )
            return scan(name="blocks")(x, None)[0]

    x = drawn(4, 8)
    model = trace_jax.from_linen(Stack(), x, criterion=total)
    params = jax.tree.map(lambda w: drawn(*w.shape), jax.eval_shape(model.init, KEY)["params"])
    kernels = params["blocks"]["DenseGeneral_0"]["kernel"].swapaxes(0, 1)
    assert row_of(model, params, x).value == pytest.approx(rank_of(by_layer(kernels)), rel=1e-5)
