import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import planted
from trace_jax import Batch, TraceError
from trace_jax.estimators.hessian import Curvature
from trace_jax.estimators.lanczos import lanczos
from trace_jax.estimators.operators import curvature_influences

KEY = jax.random.key(0)


def test_trace_errors_are_calibrated_and_known_pairs_shrink_them():
    matrix = jnp.asarray(planted([50, 30, *np.linspace(0, 1, 198)]), jnp.float32)
    known = lanczos(matrix.__matmul__, matrix[0], k=2, key=KEY)
    # Two folds of unequal weight, whose own matrices average to that one.
    folds = Batch(jnp.array([[2.5], [0.5]]), None, jnp.array([[1.0], [3.0]]), None)

    def plain(key):
        return trace_jax.hessian_trace(lambda w: w @ matrix @ w / 2, matrix[0], key=key, samples=32)

    def of_fold(fold):
        return Curvature(matrix[0], lambda v: fold.inputs[0] * matrix @ v)

    def with_pairs(key):
        return curvature_influences(of_fold, folds, matrix[0], known, key=key, samples=32).diagonal

    spreads = []
    for estimate in (plain, with_pairs):
        draws = jax.vmap(estimate)(jax.random.split(KEY, 200))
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
