import jax
import numpy as np
import pytest

import trace_jax
from trace_jax.estimators.similarity import cka_with_error

KEY = jax.random.key(0)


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
    # Each feature shares half its variance. A constant would have no spread, and no error either.
    assert found.value.mean() == pytest.approx(0.5, abs=0.02)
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
