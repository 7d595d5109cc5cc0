"""Ties, outliers and extreme scales give the right value or a flagged one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import KEY, planted
from trace_jax.estimators.dimension import gride, participation_ratio
from trace_jax.estimators.probes import fit_linear_probe

RNG = np.random.default_rng(0)
CLOUD = RNG.standard_normal((400, 3)).astype(np.float32)
GRID = np.stack(np.meshgrid(np.arange(20.0), np.arange(20.0), [0.0]), -1).reshape(-1, 3)


def test_eigenvalues_and_traces_scale_with_the_loss_or_say_that_they_underflow():
    matrix = planted([6, 2, -1, *np.linspace(0, 0.1, 37)]).astype(np.float32)

    @jax.jit
    def measure(scale):
        def loss(w):
            return scale * (w @ matrix @ w) / 2

        top = trace_jax.top_eigenvalues(loss, jnp.ones(40), 3, key=KEY)
        return top, trace_jax.hessian_trace(loss, jnp.ones(40), key=KEY, samples=8)

    _, plain = measure(1.0)
    for scale in 10.0 ** RNG.uniform(-28, 28, 12):
        top, trace = measure(scale)
        assert top.converged
        np.testing.assert_allclose(np.array(top.values, float) / scale, [6, 2, -1], rtol=2e-3)
        np.testing.assert_allclose(np.array(trace, float) / scale, plain, rtol=1e-4)
    assert not measure(1e-37)[0].converged


def test_a_dominant_eigenvalue_does_not_end_the_search_for_the_rest():
    values = np.array([1e5, 3, 2, *[0.1] * 27], np.float32)
    top = trace_jax.top_eigenvalues(lambda w: jnp.sum(values * w**2) / 2, jnp.ones(30), 3, key=KEY)
    np.testing.assert_allclose(top.values, values[:3], rtol=0.02)


def test_masks_and_counters_are_fixed_and_a_complex_weight_is_two():
    def loss(p):
        squares = jnp.abs(p["z"]) ** 2 + p["z"].real ** 2
        return jnp.sum((p["w"] * p["keep"]) ** 2) / 2 + p["count"] * squares

    params = {
        "w": jnp.array([3.0, 3.0]),
        "keep": jnp.array([True, False]),
        "count": jnp.array(2),
        "z": jnp.array(1 + 2j),
    }
    top = trace_jax.top_eigenvalues(loss, params, 4, key=KEY)
    np.testing.assert_allclose(top.values, [8, 4, 1, 0], atol=1e-4)
    assert trace_jax.hessian_trace(loss, params, key=KEY).value == pytest.approx(13)
    product = trace_jax.hvp(loss, params, params)
    assert (product["w"].tolist(), product["count"]) == ([3, 0], 0)
    assert product["z"] == pytest.approx(8 + 8j)
    assert trace_jax.hvp(lambda w: jnp.sum(w**3), jnp.array([2]), jnp.ones(1)) == 12


def test_equal_draws_have_no_error_of_zero():
    def trace(key):
        def loss(w):
            return 4 * w[0] * w[1] - (w[0] ** 2 + w[1] ** 2) / 2

        return trace_jax.hessian_trace(loss, jnp.ones(300), key=key, samples=2)

    values, errors = jax.vmap(trace)(jax.random.split(KEY, 16))
    assert set(values.tolist()) == {-10, -2, 6}
    np.testing.assert_array_equal(np.isnan(errors), values != -2)


def test_a_kink_at_the_very_weights_is_not_blamed_on_a_custom_rule():
    def loss(w):
        return jnp.sum((jax.nn.relu(CLOUD @ w).astype(jnp.float32) - 1) ** 2)

    assert not trace_jax.hvp(loss, jnp.zeros(3), jnp.ones(3)).any()


@pytest.mark.parametrize("seed", range(4))
def test_a_grid_has_no_dimension_at_any_spacing_angle_or_place(seed):
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.standard_normal((3, 3)))[0]
    for grid in (
        GRID,
        GRID[rng.permutation(400)] * [1, 20, 0],
        np.arange(400.0)[:, None] * turn[0],
    ):
        points = ((grid @ turn + rng.normal(0, 100, 3)) * 10 ** rng.uniform(-3, 3)).astype("f4")
        assert np.isnan(trace_jax.two_nn(points).value)
        assert np.isnan(gride(points, (1,)).value).all()


def test_rounded_points_give_their_dimension_or_none():
    exact = float(trace_jax.two_nn(CLOUD).value)
    found = [
        trace_jax.two_nn(np.round(CLOUD / unit) * unit).value for unit in 0.01 * 2.0 ** np.arange(7)
    ]
    assert found[0] == pytest.approx(exact, rel=0.02) and np.isnan(found[-1])
    assert np.nanmax(np.abs(np.array(found) / exact - 1)) < 0.15


def test_points_that_differ_only_by_rounding_are_duplicates():
    twins = np.nextafter(CLOUD[:100], np.float32(9))
    found = trace_jax.two_nn(np.concatenate([CLOUD, twins, np.nextafter(twins, np.float32(9))]))
    assert (found.value, found.duplicates) == (pytest.approx(trace_jax.two_nn(CLOUD).value), 200)


def exact_cka(x, y):
    """Székely and Rizzo's U-centred distances give the same estimator, here in long floats."""

    def centred(a):
        squares, n = ((a[:, None].astype(np.longdouble) - a) ** 2).sum(-1), len(a)
        edges = squares.sum(0) / (n - 2)
        return (squares - edges - edges[:, None] + edges.sum() / (n - 1)) * (1 - np.eye(n))

    a, b = centred(x), centred(y)
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))


@pytest.mark.parametrize("shape", [(300, 8), (24, 100)])
def test_cka_with_massive_activations(shape):
    rng, cka = np.random.default_rng(1), jax.jit(trace_jax.cka)
    for rows in ([0], [9], [0, 5], [-1], range(0, shape[0], 8)):
        x = rng.standard_normal(shape).astype(np.float32)
        y = x + rng.standard_normal(shape).astype(np.float32)
        x[rows, 3] = 10 ** rng.uniform(3, 7)
        assert cka(x, y) == pytest.approx(exact_cka(x, y), abs=2e-3)
        y[rows, 2] = -x[rows, 3]
        assert cka(x, y) == pytest.approx(exact_cka(x, y), abs=2e-3)


def test_one_massive_point_leaves_the_others_their_digits():
    spiked = CLOUD.astype(float)
    spiked[0, 1] = 1e9
    assert trace_jax.two_nn(spiked).value == pytest.approx(
        float(trace_jax.two_nn(CLOUD).value), rel=0.02
    )
    x, noise = RNG.standard_normal((2, 2000))
    z = 0.8 * x + 0.6 * noise
    x[0] = z[1] = 1e6
    assert trace_jax.mutual_information(x, z, key=KEY, width=32).value == pytest.approx(
        0.51, abs=0.1
    )


def test_states_near_underflow_or_overflow():
    @jax.jit
    def measure(points):
        probe = fit_linear_probe(points, 1 * (CLOUD[:, 0] > 0), 2)
        return participation_ratio(points).value, probe.logits(points)[:5, 0]

    for scale in (1e-25, 1e25):
        for found, plain in zip(measure(CLOUD * scale), measure(CLOUD), strict=True):
            np.testing.assert_allclose(found, plain, rtol=1e-3)
