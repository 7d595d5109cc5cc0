import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu
import scipy.optimize
import scipy.spatial
import scipy.stats
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import trace_jax
from trace_jax.estimators import ratio
from trace_jax.estimators.bleu import bleu
from trace_jax.estimators.dimension import gride, participation_ratio
from trace_jax.estimators.mlp import apply_mlp
from trace_jax.estimators.probes import fit_linear_probe, fit_presence_probe
from trace_jax.estimators.similarity import cka_with_error

KEY = jax.random.key(0)


def torus(dimension, seed=0, count=1500, width=24):
    """Uniform on a flat torus, which has no edge to bias an estimate, turned into `width` axes."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, (count, dimension))
    rotation, _ = np.linalg.qr(rng.standard_normal((width, width)))
    return np.hstack([np.cos(angles), np.sin(angles)]) @ rotation[: 2 * dimension]


def tree_distances(points, k):
    return scipy.spatial.KDTree(points).query(points, k + 1)[0][:, 1:]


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


@pytest.mark.parametrize("width", [5, 80])
def test_cka_equals_the_u_statistic(width):
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (40, width))
    y = np.tanh(x - 3) @ rng.standard_normal((width, 7))

    def hsic(a, b):
        k, m, n = a @ a.T * (1 - np.eye(40)), b @ b.T * (1 - np.eye(40)), 40
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 / (n - 2) * (k @ m).sum()

    assert trace_jax.cka(x, y) == pytest.approx(
        hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)), abs=1e-4
    )


def test_cka_is_unbiased_on_wide_features_and_undefined_on_constant_ones():
    draws = np.random.default_rng(0).standard_normal((2, 30, 20, 2000))
    values = jax.vmap(trace_jax.cka)(*draws)
    assert abs(values.mean()) < 0.05
    assert abs(values).max() < 0.3
    assert np.isnan(trace_jax.cka(np.full((20, 3), 0.1), draws[0, 0]))


def test_cka_error_matches_its_spread():
    x, noise = np.random.default_rng(0).standard_normal((2, 200, 128, 4))
    found = jax.vmap(cka_with_error)(x, x + noise)
    assert found.stderr.mean() == pytest.approx(float(found.value.std()), rel=0.25)


def test_mine_on_gaussians_in_any_units():
    x, noise = np.random.default_rng(0).standard_normal((2, 4000))
    for correlation in (0.4, 0.8):
        z = correlation * x + (1 - correlation**2) ** 0.5 * noise
        found = trace_jax.mutual_information(x, z, key=KEY)
        assert found.value == pytest.approx(-0.5 * np.log(1 - correlation**2), abs=0.05)
        assert 0 < found.stderr < 0.03
        assert not found.at_ceiling
    rescaled = trace_jax.mutual_information(1e6 * x + 1e9, 1e-6 * z, key=KEY)
    assert rescaled.value == pytest.approx(float(found.value), abs=0.01)


def test_mine_finds_nothing_in_independent_pairs_and_flags_its_ceiling():
    x, z = np.random.default_rng(0).standard_normal((2, 200, 64))
    assert abs(trace_jax.mutual_information(x, z, key=KEY).value) < 0.1
    low = np.tile(x[:, :4], 16)
    copied = trace_jax.mutual_information(low, low, key=KEY)
    assert copied.at_ceiling
    assert copied.value <= copied.ceiling


def test_linear_probe_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=600)
    features = (
        rng.standard_normal((4, 10))[labels] * 0.6 + rng.standard_normal((600, 10))
    ) * np.logspace(-2, 2, 10)
    scaled = StandardScaler().fit_transform(features[:500])
    theirs = LogisticRegression(C=1 / (500 * 1e-2), tol=1e-8).fit(scaled, labels[:500])
    known = np.where(np.arange(600) < 500, labels, -1)
    ours = fit_linear_probe(jnp.asarray(features), known, 4, ridge=1e-2, tolerance=1e-5)
    assert ours.converged
    np.testing.assert_allclose(
        jax.nn.softmax(ours.logits(features[:500])), theirs.predict_proba(scaled), atol=1e-3
    )
    assert not fit_linear_probe(jnp.asarray(features), known, 4, max_iterations=2).converged


def test_presence_probe_learns_what_no_line_can():
    x = np.random.default_rng(0).standard_normal((1200, 2)).astype(np.float32)
    present = np.stack([x[:, 0] * x[:, 1] > 0, x[:, 0] > 0], 1)
    probe = fit_presence_probe(
        jnp.asarray(x[:1000]),
        jnp.asarray(present[:1000], float),
        key=KEY,
        width=64,
        learning_rate=3e-3,
    )
    assert np.all(((apply_mlp(probe, x[1000:]) > 0) == present[1000:]).mean(0) > 0.93)


def test_bleu_matches_sacrebleu():
    rng = np.random.default_rng(0)
    reference, lengths = rng.integers(4, size=(50, 12)), rng.integers(1, 13, 50)
    predicted = np.where(rng.random((50, 12)) < 0.7, reference, rng.integers(4, size=(50, 12)))
    texts = [
        [" ".join(map(str, row[:n])) for row, n in zip(x, lengths, strict=True)]
        for x in (predicted, reference)
    ]
    theirs = sacrebleu.corpus_bleu(
        texts[0], [texts[1]], tokenize="none", smooth_method="none"
    ).score
    assert 100 * bleu(predicted, reference, np.arange(12) < lengths[:, None]) == pytest.approx(
        theirs, rel=1e-5
    )


def test_ratio_counts_examples_not_their_correlated_tokens():
    right = np.random.default_rng(0).random(100) < 0.3
    assert ratio(10.0 * right, np.full(100, 10.0)).stderr == pytest.approx(
        scipy.stats.sem(right), rel=1e-5
    )
