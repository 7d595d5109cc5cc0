import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import trace_jax
from helpers import planted, quadratic, small_model, small_task
from trace_analysis.signals.study import Study
from trace_jax import Batch, Model, TraceError
from trace_jax.estimators import operators
from trace_jax.estimators.density import histogram, quadrature, spectrum_summary
from trace_jax.estimators.hessian import hutchinson
from trace_jax.estimators.lanczos import effective_rank, lanczos
from trace_jax.estimators.learning_coefficient import MAX_R_HAT, learning_coefficient

KEY = jax.random.key(0)


def top(matrix, k, **options):
    return trace_jax.top_eigenvalues(*quadratic(matrix), k=k, key=KEY, check=False, **options)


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
        assert curvature.matvec(jnp.ones(1)) == pytest.approx(3)


@pytest.mark.parametrize(
    "leading",
    [[9, -8, 7, 5, -4], [10, 10, 10, 5, 5], [5.02, 5.01, 5, 3, 2], [1e4, 1e2, 10, 5, 2]],
    ids=["signed", "repeated", "clustered", "spread"],
)
def test_planted_spectra_with_true_residuals(leading):
    matrix = planted([*leading, *np.linspace(-1, 1, 295)])
    found = top(matrix, 5, tolerance=1e-4)
    assert found.converged
    np.testing.assert_allclose(found.values, leading, rtol=1e-3)
    vectors = np.asarray(found.vectors, float)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(5), atol=1e-4)
    true = np.linalg.norm(vectors @ matrix - np.asarray(found.values)[:, None] * vectors, axis=1)
    np.testing.assert_allclose(found.residuals, true, atol=2e-4 * leading[0])


def test_breakdown_keeps_a_repeated_eigenvalue():
    found = top(np.diag([6, 6, 2] + [0] * 47), 3)
    assert found.converged
    np.testing.assert_allclose(found.values, [6, 6, 2], rtol=1e-5)
    assert effective_rank(found.values) == pytest.approx(2.73, abs=0.005)


def test_zero_hessian_gives_zeros():
    found = trace_jax.top_eigenvalues(jnp.sum, jnp.ones(50), k=3, key=KEY)
    assert found.converged
    assert found.values.tolist() == [0, 0, 0]


def test_too_few_iterations_are_marked():
    found = top(np.diag(np.arange(1, 101)), 3, max_iterations=4)
    assert not found.converged
    assert found.products == 4
    assert np.all(found.residuals > 1)


def test_restarts_reach_a_flat_spectrum_at_any_scale():
    for scale in (1e-12, 1e12):
        found = top(scale * np.diag(np.arange(1, 101)), 10)
        assert found.converged
        np.testing.assert_allclose(found.values / scale, np.arange(100, 90, -1), rtol=1e-3)


def test_negative_curvature():
    matrix = [[-1, 4], [4, -1]]
    np.testing.assert_allclose(top(matrix, 2).values, [-5, 3], rtol=1e-5)
    for seed in range(3):
        assert trace_jax.hessian_trace(*quadratic(matrix), key=jax.random.key(seed)).value == -2


def test_trace_errors_are_calibrated_and_known_pairs_shrink_them():
    matrix = jnp.asarray(planted([50, 30, *np.linspace(0, 1, 198)]), jnp.float32)
    known = lanczos(matrix.__matmul__, matrix[0], k=2, key=KEY)
    spreads = []
    for pairs in (None, known):
        draws = jax.vmap(
            lambda key, p=pairs: hutchinson(
                matrix.__matmul__, matrix[0], key=key, samples=32, known=p
            )
        )(jax.random.split(KEY, 200))
        assert abs(draws.value.mean() - 179) < 4 * draws.value.std() / 200**0.5
        assert draws.stderr.mean() == pytest.approx(float(draws.value.std()), rel=0.2)
        spreads.append(draws.value.std())
    assert spreads[1] < spreads[0] / 5


def test_tied_weights():
    assert trace_jax.hvp(lambda p: 0.5 * (p["w"] * p["w"]) ** 2, {"w": 1.0}, {"w": 1.0})["w"] == 6


def test_a_changing_operator_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(TraceError, match="dropout"):
        trace_jax.top_eigenvalues(
            lambda w: jnp.sum((w * (rng.random(40) < 0.5)) ** 2), jnp.arange(40.0), k=1, key=KEY
        )


def test_a_hidden_second_derivative_is_refused_and_a_sound_rule_is_not():
    def cube(wrap):
        function = jax.custom_vjp(lambda w: w**3)
        function.defvjp(lambda w: (w**3, w), lambda w, g: (g * wrap(3 * w**2),))
        return function

    assert trace_jax.hvp(cube(lambda x: x), 2.0, 1.0) == 12
    with pytest.raises(TraceError, match="second derivative"):
        trace_jax.hvp(cube(jax.lax.stop_gradient), 2.0, 1.0)


def test_density_matches_the_dense_spectrum():
    values = np.concatenate(
        [np.linspace(-2, -1, 100), np.linspace(0.5, 1.5, 280), np.linspace(9, 10, 20)]
    )
    matrix = jnp.asarray(planted(values), jnp.float32)
    rule = quadrature(matrix.__matmul__, matrix[0], key=KEY, probes=64, steps=30)
    np.testing.assert_allclose(
        histogram(rule, jnp.array([0, 5])).mean(0), [0.25, 0.7, 0.05], atol=0.01
    )
    rank, negative = spectrum_summary(rule)
    shares = abs(values) / abs(values).sum()
    assert abs(rank.value - np.exp(-shares @ np.log(shares))) < 4 * rank.stderr < 15
    assert abs(negative.value - shares[values < 0].sum()) < 4 * negative.stderr < 0.03


def test_density_survives_breakdown():
    diagonal = jnp.array([3.0] * 10 + [0.0] * 30)
    rule = quadrature(lambda v: diagonal * v, diagonal, key=KEY, probes=2, steps=8)
    assert spectrum_summary(rule)[0].value == pytest.approx(10, rel=1e-3)


def coefficient(constants, **options):
    def loss(w, batch):
        return 0.5 * w @ w + batch.mean()

    options = {"n_beta": 100.0, "localisation": 1.0, "chains": 16, "steps": 4000} | options
    return learning_coefficient(loss, jnp.zeros(4), jnp.asarray(constants), key=KEY, **options)


def test_learning_coefficient_of_a_quadratic_ignores_each_examples_constant():
    plain = coefficient(np.zeros((8, 2)))
    assert abs(plain.value - 1.98) < 3 * plain.stderr < 0.1
    assert plain.r_hat < MAX_R_HAT
    shifted = coefficient(np.random.default_rng(0).normal(0, 5, (8, 2)))
    assert shifted.value == pytest.approx(float(plain.value), abs=1e-3)


def test_learning_coefficient_diagnoses_its_chains():
    zeros = np.zeros((2, 2))
    assert coefficient(zeros, steps=200, step_size=1e-6).r_hat > MAX_R_HAT
    recovered = coefficient(zeros, steps=200, step_size=0.08)
    assert not recovered.diverged
    assert recovered.step_size == pytest.approx(0.02)
    lost = coefficient(zeros, steps=200, step_size=100.0)
    assert lost.diverged
    assert np.isnan(lost.value)
