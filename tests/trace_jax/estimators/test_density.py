import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import planted
from trace_jax.estimators.density import histogram, quadrature, spectrum_summary

KEY = jax.random.key(0)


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
