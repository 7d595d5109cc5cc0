import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import trace_jax
from helpers import LABELS, POINTS, dense_model, small_model, small_task, two_layers, weights
from trace_analysis.signals.study import Study
from trace_jax import Batch, Model
from trace_jax.estimators import operators
from trace_jax.estimators.lanczos import lanczos
from trace_jax.estimators.operators import by_rank, curvature_influences
from trace_jax.estimators.sampling import over_folds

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


FOLDS, TOP = 8, 3
# Unequal weights, so that a fold's share of them matters.
WEIGHTS = np.random.default_rng(1).uniform(0.2, 2, len(LABELS)).astype(np.float32)
BATCH = Batch(POINTS, LABELS, WEIGHTS, np.ones(len(LABELS), bool))


def summary(gradient, hessian):
    values, vectors = np.linalg.eigh(hessian)
    top = np.argsort(-abs(values))[:TOP]
    along = abs(gradient @ vectors[:, top[0]])
    return np.array([*values[top], np.trace(hessian), np.linalg.norm(gradient), along])


def dense_influences():
    """By giving each fold a little more weight, and solving again in float64."""
    flat, unravel = ravel_pytree(weights(10)["params"])

    def total(w, shares):
        logits = two_layers(unravel(w), POINTS)[0]
        return -shares @ jax.nn.log_softmax(logits)[np.arange(len(LABELS)), LABELS]

    shares = WEIGHTS * np.repeat(np.eye(FOLDS, dtype=np.float32), len(LABELS) // FOLDS, axis=1)
    sums = [
        np.asarray(jax.jit(jax.vmap(derivative(total), (None, 0)))(flat, shares), float)
        for derivative in (jax.grad, jax.hessian)
    ]

    def at(mix):
        return summary(*(np.tensordot(mix, part, 1) / (mix @ shares.sum(1)) for part in sums))

    return np.array([(at(1 + move) - at(1 - move)) / 2e-4 for move in 1e-4 * np.eye(FOLDS)])


def test_influences_are_the_derivatives_in_each_folds_weight():
    def curvature_of(batches):
        return operators.curvature(dense_model(), weights(10), batches, "hessian")

    @jax.jit
    def measure(batch):
        gradient, matvec = curvature_of(jax.tree.map(lambda x: x[None], batch))
        top = lanczos(matvec, gradient, k=10, key=jax.random.key(0), tolerance=1e-5)
        folds = jax.tree.map(lambda x: x.reshape(FOLDS, 1, -1, *x.shape[1:]), batch)
        how = {"key": jax.random.key(1), "samples": 400}
        found = curvature_influences(curvature_of, folds, gradient, top, **how)
        return found, jnp.sign(top.vectors[0] @ gradient)

    (found, sign), true = measure(BATCH), dense_influences()
    np.testing.assert_allclose(found.values[:, :TOP], true[:, :TOP], atol=2e-4)
    np.testing.assert_allclose(found.gradient_norm, true[:, TOP + 1], atol=1e-5)
    # The trace uses random vectors, and the eigenvector's turn leaves out the smallest eigenvalues.
    for ours, theirs in ((found.sums[:, 0], true[:, TOP]), (sign * found.along[:, 0], true[:, -1])):
        assert np.linalg.norm(ours - theirs) < 0.15 * np.linalg.norm(theirs)


def test_a_fold_without_weight_has_no_influence():
    folds = Batch(np.array([[1.0], [3.0], [9.0]]), None, np.array([[1.0], [3.0], [0.0]]), None)
    found = over_folds(lambda f: (f.inputs * f.weights).sum() / f.weights.sum(), folds)
    np.testing.assert_allclose(found, [(1 - 2.5) / 4, 3 * (3 - 2.5) / 4, 0])


def test_ranks_move_less_than_eigenvalues_that_single_examples_own():
    spikes = np.random.default_rng(0).lognormal(size=(300, 128))
    order = np.argsort(-spikes)[:, :10]
    values = np.take_along_axis(spikes, order, 1)
    owned = (order[:, None] % 16 == np.arange(16)[:, None]) - 1 / 16
    influences = values[:, None] * owned

    def over_spread(pulls):
        return np.sqrt(np.mean(np.sum(np.square(pulls), 1), 0)) / values.std(0)

    assert over_spread(influences)[3:].min() > 4
    ratios = over_spread(jax.vmap(by_rank)(values, influences))
    # The last ranks lack their neighbours below, so their errors stay on the large side.
    assert (ratios.min() > 0.8, ratios[:7].max() < 2, ratios.max() < 2.6) == (True, True, True)


def test_eigenvalues_that_are_far_apart_or_move_together_keep_their_influences():
    influences = np.random.default_rng(0).normal(0, 0.01, (16, 3))
    apart = by_rank(np.array([5.0, 2.0, -1.0]), influences)
    np.testing.assert_allclose(apart, influences, atol=1e-7)
    shared = np.repeat(influences[:, :1], 3, 1)
    np.testing.assert_allclose(by_rank(np.ones(3), shared), shared, atol=1e-7)
    assert not by_rank(np.zeros(3), 0 * shared).any()
