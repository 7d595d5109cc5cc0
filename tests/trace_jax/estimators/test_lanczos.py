import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import trace_jax
from helpers import planted, quadratic
from trace_jax.estimators.lanczos import (
    effective_rank,
    histogram,
    lanczos,
    lanczos_step,
    quadrature,
    spectrum_summary,
)

KEY = jax.random.key(0)


def true_residuals(matrix, found):
    vectors, values = np.asarray(found.vectors, float), np.asarray(found.values, float)
    return np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)


def top(matrix, k, **options):
    return trace_jax.top_eigenvalues(*quadratic(matrix), k=k, key=KEY, check=False, **options)


def test_the_recurrence_on_a_pytree_is_householders_reduction():
    matrix = planted(np.linspace(-2, 3, 20))

    def operator(v):
        return jnp.split(matrix @ jnp.concatenate(v), [7])

    reduced = scipy.linalg.hessenberg(matrix)  # which starts from the first axis
    vector = previous = jnp.split(jnp.eye(20)[0], [7])
    coupling = 0.0
    for row in range(6):
        step = lanczos_step(operator, vector, previous, coupling)
        vector, previous, coupling = step.following, vector, step.coupling
        expected = reduced[row, row], abs(reduced[row + 1, row])
        np.testing.assert_allclose([step.diagonal, step.coupling], expected, atol=1e-5)


def test_a_product_near_overflow_does_not_pass_for_convergence():
    diagonal = jnp.asarray(np.linspace(-2e38, 3e38, 50))
    found = lanczos(lambda v: diagonal * v, diagonal, k=1, key=KEY, check_repeats=False)
    assert not found.converged or found.values[0] == pytest.approx(3e38, rel=1e-3)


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
    # Only rounding is allowed for: at the solver's own tolerance, residuals of 0 would pass.
    np.testing.assert_allclose(
        found.residuals, true_residuals(matrix, found), atol=4e-6 * leading[0]
    )


def over_keys(spectrum, k, **options):
    diagonal = jnp.asarray(spectrum, jnp.float32)

    def solve(key):
        return lanczos(lambda v: diagonal * v, diagonal, k=k, key=key, **options)

    return jax.lax.map(solve, jax.random.split(KEY, 20))


@pytest.mark.parametrize(
    ("leading", "rest", "options"),
    [
        ([1.5, 1.05, 1.05, 1.05], np.linspace(0, 1, 996), {}),
        ([1.5, -1.05, -1.05, -1.05], np.linspace(-1, 0.5, 996), {"basis_size": 10}),
        ([1.1, 1.1, 1.1], np.linspace(0.99, 1, 997), {"tolerance": 0.01}),
        ([1.03], [1, *np.linspace(0, 0.3, 298)], {"tolerance": 0.01}),
    ],
    ids=["narrow gap", "negative, with restarts", "the rest settles at once", "no copy"],
)
def test_values_just_above_the_rest_are_all_found(leading, rest, options):
    found = over_keys([*leading, *rest], len(leading), **options)
    assert found.converged.all()
    np.testing.assert_allclose(found.values, np.tile(leading, (20, 1)), rtol=0.01)


def test_the_check_takes_what_the_gap_needs_and_is_marked_if_cut_short():
    rest = np.linspace(-1, 1, 998)

    def checking(spectrum, k):
        unchecked = over_keys(spectrum, k, check_repeats=False)
        return over_keys(spectrum, k).products - unchecked.products, unchecked.products

    assert checking([20, 15, *rest], 2)[0].max() <= 5
    # Chebyshev's polynomials grow by 1.33 a step at 1.04, so 36 steps reach 1,000 sqrt(P).
    check, search = checking([1.05, 1.04, *rest], 2)
    assert 30 <= check.min() <= check.max() <= 42
    cut = over_keys([1.05, 1.04, *rest], 2, max_iterations=int(search.min()) + 20)
    assert not cut.converged.any()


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
    matrix = np.diag(np.arange(1, 101))
    found = top(matrix, 3, max_iterations=4)
    assert not found.converged
    assert found.products == 4
    assert found.residuals.min() > 1
    assert found.residuals.tolist() == pytest.approx(true_residuals(matrix, found), rel=1e-3)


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


def test_under_vmap_members_finish_apart_and_no_product_copies_the_basis():
    def top(diagonal):
        return lanczos(lambda v: diagonal * v, diagonal, k=3, key=jax.random.key(0))

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "while":
                yield equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from loops(inner)

    spectra = np.float32([0.5 ** np.arange(301), np.linspace(-1, 2, 301), np.r_[9, 9, [1] * 299]])
    together, apart = jax.jit(jax.vmap(top))(spectra), list(map(jax.jit(top), spectra))
    assert len({int(one.products) for one in apart}) == 3 and together.converged.all()
    np.testing.assert_allclose(together.values, [one.values for one in apart], rtol=1e-4)
    images = spectra[:, None] * together.vectors - together.values[..., None] * together.vectors
    assert np.linalg.norm(images, axis=-1).max() < 1e-2
    # JAX selects among the whole carry where the condition has one value for each member.
    *_, innermost = (
        condition
        for condition, body in loops(jax.make_jaxpr(jax.vmap(top))(spectra).jaxpr)
        if (3, 13, 301) in [aval.shape for aval in body.out_avals]
    )
    assert innermost.out_avals[0].shape == ()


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


@pytest.mark.parametrize(("used", "power"), [(2000, 1.0), (500, 0.8), (20_000, 1.5)])
def test_the_errors_cover_what_the_rule_cannot_resolve_near_zero(used, power):
    """Signs are exact for a diagonal matrix, so all that is left is the rule's own bias."""
    rng, values = np.random.default_rng(0), np.zeros(20_000)
    values[:used] = rng.choice([-0.2, 1], used) / np.arange(1, used + 1) ** power
    diagonal = jnp.asarray(values, jnp.float32)
    rule = quadrature(lambda v: diagonal * v, diagonal, key=KEY, probes=2, steps=64)
    shares = abs(values[:used]) / abs(values).sum()
    truths = np.exp(-shares @ np.log(shares)), shares[values[:used] < 0].sum()
    for found, truth in zip(spectrum_summary(rule), truths, strict=True):
        assert 0.3 < abs(found.value - truth) / found.stderr < 2.5
