import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import trace_jax
from helpers import small_model, small_task
from trace_analysis.signals.study import Study
from trace_jax import Batch, Model
from trace_jax.estimators import operators

KEY = jax.random.key(0)


def test_products_of_a_transformer_match_differences_and_dense_matrices(float64):
    task = small_task()
    model, variables = small_model(task, width=4, ffn=4)
    params = jax.tree.map(lambda x: np.asarray(x, np.float64), variables["params"])
    study = Study(model, task, variables)
    batch = study.batch("train", 6)
    flat, unravel = ravel_pytree(params)
    direction = np.random.default_rng(0).standard_normal(flat.size)

    def logits(w):
        return model.apply({"params": unravel(w)}, batch.inputs, None)[0]

    def loss(w):
        picked = jax.nn.log_softmax(logits(w))[np.arange(len(batch.targets)), batch.targets]
        return -picked @ batch.weights / batch.weights.sum()

    gradient = jax.jit(jax.grad(loss))
    dense = np.asarray(jax.jit(jax.jacrev(gradient))(flat))
    differences = (gradient(flat + 1e-6 * direction) - gradient(flat - 1e-6 * direction)) / 2e-6
    product = trace_jax.hvp(jax.jit(loss), flat, direction, check=False)
    np.testing.assert_allclose(product, differences, atol=1e-6)
    np.testing.assert_allclose(product, dense @ direction, atol=1e-10)

    exact = np.linalg.eigvalsh(dense)
    found = trace_jax.top_eigenvalues(loss, flat, k=5, key=KEY, tolerance=1e-7, check=False)
    np.testing.assert_allclose(found.values, exact[np.argsort(-abs(exact))][:5], rtol=1e-8)

    jacobian, p = (
        np.asarray(jax.jit(jax.jacfwd(logits))(flat)),
        np.asarray(jax.nn.softmax(logits(flat))),
    )
    bend = (p[:, :, None] * np.eye(p.shape[1]) - p[:, :, None] * p[:, None]) * batch.weights[
        :, None, None
    ]
    gauss_newton = (
        np.einsum("sap,sab,sbq->pq", jacobian, bend, jacobian, optimize=True) / batch.weights.sum()
    )
    for operator, matrix, chunk_tokens in (
        ("hessian", dense, 16),
        ("gauss_newton", gauss_newton, 999),
    ):
        batches = study.batches("train", 6, tokens=chunk_tokens)
        ours = jax.jit(
            lambda v, b, o=operator: operators.curvature(model, {"params": params}, b, o).matvec(v)
        )
        np.testing.assert_allclose(ours(direction, batches), matrix @ direction, atol=1e-9)


def test_batches_combine_by_their_tokens_and_padding_changes_nothing():
    model = Model(lambda v, a, key: (a * v["params"] ** 2 / 2, {}), criterion=lambda y, _: y)
    a = np.array([[9.0, 7, 7], [1, 1, 1], [5, 5, 5]], np.float32)
    weights = np.array([[1.0, 0, 0], [1, 1, 1], [0, 0, 0]], np.float32)
    for count in (2, 3):
        batches = Batch(a[:count], a[:count], weights[:count], weights[:count] > 0)
        curvature = operators.curvature(model, {"params": jnp.ones(())}, batches, "hessian")
        assert curvature.matvec(jnp.ones(1)).tolist() == pytest.approx([3])
