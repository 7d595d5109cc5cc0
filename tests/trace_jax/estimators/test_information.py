import jax
import numpy as np
import pytest

import trace_jax

KEY = jax.random.key(0)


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
