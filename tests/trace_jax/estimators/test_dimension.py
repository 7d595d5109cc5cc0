import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.spatial
import scipy.stats

import trace_jax
from trace_jax.estimators.dimension import gride, neighbour_distances, participation_ratio


def torus(dimension, seed=0, count=1500, width=24):
    """Uniform on a flat torus, which has no edge to bias an estimate, turned into `width` axes."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, (count, dimension))
    rotation, _ = np.linalg.qr(rng.standard_normal((width, width)))
    return np.hstack([np.cos(angles), np.sin(angles)]) @ rotation[: 2 * dimension]


def tree_distances(points, k):
    return scipy.spatial.KDTree(points).query(points, k + 1)[0][:, 1:]


@pytest.mark.parametrize("near_copies", [0, 30])
def test_errors_are_the_spread_over_samples_even_where_some_points_nearly_repeat(near_copies):
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((60, 400, 5)).astype(np.float32)
    for points in draws:
        count = rng.poisson(near_copies)
        points[:count] = points[count : 2 * count] + 1e-3 * rng.standard_normal((count, 5))
    plain, scaled = jax.lax.map(lambda x: (trace_jax.two_nn(x), gride(x, (1, 4, 16))), draws)
    assert plain.stderr.mean() == pytest.approx(float(plain.value.std()), rel=0.3)
    np.testing.assert_allclose(scaled.stderr[:, 0], plain.stderr, rtol=1e-3)
    assert np.all(abs(np.log2(scaled.stderr.mean(0) / scaled.value.std(0))) < 1)


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_two_nn_on_manifolds_of_known_dimension(dimension):
    points = torus(dimension)
    found, distances = trace_jax.two_nn(points), tree_distances(points, 2)
    assert abs(found.value - dimension) < 3.5 * found.stderr
    assert found.value == pytest.approx(
        1 / np.log(distances[:, 1] / distances[:, 0]).mean(), rel=2e-3
    )


def test_two_nn_ignores_repeats_scale_and_offset():
    line = np.array([[0.0], [1], [3], [7]])
    variants = [
        line,
        line * 1e-25,
        line * 1e25,
        line + 1e12,
        jnp.asarray(line + 1e6),
        np.repeat(line, 3, 0),
    ]
    for points in variants:
        assert trace_jax.two_nn(points).value == pytest.approx(4 / np.log(13.5), rel=1e-5)
    assert trace_jax.two_nn(variants[-1]).duplicates == 8


def test_two_nn_is_exact_in_tight_distant_clusters():
    rng = np.random.default_rng(0)
    points = (torus(2) + 3e3 * rng.integers(2, size=(1500, 1))).astype(np.float32)
    distances = tree_distances(points.astype(float), 2)
    assert trace_jax.two_nn(points).value == pytest.approx(
        1 / np.log(distances[:, 1] / distances[:, 0]).mean(), rel=1e-4
    )


@pytest.mark.parametrize(
    "points", [np.ones((4, 1)), [[0], [0], [1], [1]], [[0], [1], [3], [np.nan]]]
)
def test_two_nn_is_undefined_not_zero(points):
    assert np.isnan(trace_jax.two_nn(np.asarray(points)).value)


@pytest.mark.parametrize("seed", range(4))
def test_estimators_ignore_rotation_order_scale_and_shift(seed):
    rng = np.random.default_rng(seed)
    x, other = torus(3, seed), torus(3, seed + 9)
    order, rotation = rng.permutation(len(x)), np.linalg.qr(rng.standard_normal((24, 24)))[0]
    moved = (x @ rotation + rng.normal(0, 100, 24))[order] * 10 ** rng.uniform(-6, 6)
    assert trace_jax.two_nn(moved).value == pytest.approx(
        float(trace_jax.two_nn(x).value), rel=1e-3
    )
    assert trace_jax.cka(moved, x[order]) == pytest.approx(1, abs=1e-4)
    assert trace_jax.cka(moved, (x + other)[order]) == pytest.approx(
        float(trace_jax.cka(x + other, x)), abs=1e-4
    )


def test_neighbours_among_groups_of_groups_are_those_of_a_tree():
    points = np.random.default_rng(0).random((3001, 6), np.float32)
    found = jax.jit(neighbour_distances, static_argnums=2)(points, np.ones(3001, bool), 2)
    np.testing.assert_allclose(found, tree_distances(points, 2), rtol=1e-5)


def test_two_nn_memory_is_linear():
    def memory(count):
        points = jax.ShapeDtypeStruct((count, 16), jnp.float32)
        return (
            jax.jit(trace_jax.two_nn).lower(points).compile().memory_analysis().temp_size_in_bytes
        )

    assert memory(80_000) < 5 * memory(20_000) < 20_000**2


def test_gride_is_the_maximum_of_the_beta_prime_likelihood_and_sees_past_noise():
    points = torus(2) + np.random.default_rng(1).normal(0, 0.03, (1500, 24))
    ranks, distances = (1, 4, 32), tree_distances(points, 64)
    found = gride(jnp.asarray(points), ranks).value
    for n, value in zip(ranks, found, strict=True):
        u = distances[:, 2 * n - 1] / distances[:, n - 1]

        def deviance(d, u=u, n=n):
            return -np.sum(
                scipy.stats.betaprime.logpdf(u**d - 1, n, n) + np.log(d) + (d - 1) * np.log(u)
            )

        best = scipy.optimize.minimize_scalar(deviance, bounds=(0.5, 40), method="bounded").x
        assert value == pytest.approx(best, rel=1e-3)
    assert found[0] > 5 > 2.5 > found[-1]


def test_participation_ratio_and_its_error():
    variances = np.array([4.0, 2, 1, 1, 0.5])
    draws = np.random.default_rng(0).standard_normal((200, 1000, 5)) * variances**0.5
    found = jax.vmap(participation_ratio)(draws)
    assert found.value.mean() == pytest.approx(
        variances.sum() ** 2 / np.sum(variances**2), rel=0.01
    )
    assert found.stderr.mean() == pytest.approx(float(found.value.std()), rel=0.2)
