import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trace_jax.estimators.learning_coefficient import (
    MAX_R_HAT,
    calibrate_step,
    learning_coefficient,
)

KEY = jax.random.key(0)


def coefficient(constants, steps=4000, step_size=None):
    def loss(w, batch):
        return 0.5 * w @ w + batch.mean()

    problem = loss, jnp.zeros(4), jnp.asarray(constants)
    how = {"key": KEY, "n_beta": 100.0, "localisation": 1.0}
    step_size = step_size or calibrate_step(*problem, **how)
    return learning_coefficient(*problem, **how, chains=16, steps=steps, step_size=step_size)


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
    assert np.isfinite(recovered.value)
    assert recovered.step_size == pytest.approx(0.02)
    lost = coefficient(zeros, steps=200, step_size=100.0)
    assert np.isnan(lost.value)
