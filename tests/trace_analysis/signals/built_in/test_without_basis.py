"""The curvature signals with `few_vectors`, against dense Hessians of the folds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import trace_jax
from helpers import LABELS, POINTS, dense_task, measured
from trace_jax.models.model import cross_entropy

ORDER = np.random.default_rng(0).permutation(48)  # in which the signals deal examples to folds
PARAMS = {"stack": 0.5 * np.random.default_rng(1).standard_normal((2, 6, 6), np.float32)}


def logits(params, x):
    return jnp.tanh(x @ params["stack"][0]) @ params["stack"][1]


def test_values_errors_and_the_layers_of_a_stack():
    groups = {"layer": {"first": ["stack@0"], "second": ["stack@1"]}}
    model = trace_jax.from_function(logits, groups=groups)
    settings = {"curvature__k": 3, "curvature__few_vectors": 2, "curvature__trace_samples": 200}
    rows, _ = measured(model, dense_task(), {"params": PARAMS}, "curvature", **settings)
    flat, unravel = ravel_pytree(PARAMS)

    def loss(flat, x, y):
        return cross_entropy(logits(unravel(flat), x), y).mean()

    dealt = ORDER.reshape(6, 8).T
    with jax.default_matmul_precision("highest"):
        slopes, folds = (
            np.asarray(jax.jit(jax.vmap(f(loss), (None, 0, 0)))(flat, POINTS[dealt], LABELS[dealt]))
            for f in (jax.grad, jax.hessian)
        )
    values, vectors = np.linalg.eigh(folds.mean(0, dtype=float))
    top = np.argsort(-np.abs(values))[:3]
    row = {name.removeprefix("curvature/").replace("/train", ""): x for name, x in rows.items()}
    assert [row[f"eigenvalue/{i}"].value for i in "123"] == pytest.approx(values[top], rel=1e-3)
    sums = np.einsum("pk,fpq,qk->f", vectors[:, top], folds, vectors[:, top])
    assert row["top_sum"].stderr == pytest.approx(sums.std(ddof=1) / 8**0.5, rel=0.01)
    gradient = slopes.mean(0)
    shares = (gradient @ vectors[:, top]) ** 2 / (gradient @ gradient)
    found = [row[f"gradient_in_top_{name}"].value for name in "1k"]
    assert found == pytest.approx([shares[0], shares.sum()], abs=2e-3)
    traces = np.diagonal(folds, axis1=1, axis2=2).reshape(8, 2, -1).sum(-1)
    for name, trace in zip(("first", "second"), traces.T, strict=True):
        found, error = row[f"trace_by_layer/{name}"], trace.std(ddof=1) / 8**0.5
        assert found.value == pytest.approx(trace.mean(), abs=0.5)
        assert 0.7 * error < found.stderr < 1.3 * error + 0.2
    assert abs(np.subtract(*traces.mean(0))) > 2


def test_a_head_of_zeros_has_no_sum_rather_than_a_wrong_one():
    """Its softmax is even, so each eigenvalue occurs once for every class but one."""
    model, variables = trace_jax.from_function(lambda w, x: x @ w), np.zeros((6, 4), np.float32)
    settings = {"curvature__k": 3, "curvature__few_vectors": 2}
    rows, _ = measured(model, dense_task(), {"params": variables}, "curvature", **settings)
    top = np.linalg.eigvalsh(POINTS[:48].T @ POINTS[:48] / 48)[-1] / 4
    assert rows["curvature/eigenvalue/train/1"].value == pytest.approx(top, rel=1e-3)
    assert np.isnan(rows["curvature/top_sum/train"].value)
    assert "repeated" in rows["curvature/top_sum/train"].note
