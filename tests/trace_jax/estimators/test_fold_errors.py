import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from helpers import LABELS, POINTS, dense_model, two_layers, weights
from trace_jax import Batch
from trace_jax.estimators import operators
from trace_jax.estimators.fold_errors import by_rank, curvature_influences, over_folds
from trace_jax.estimators.lanczos import lanczos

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
