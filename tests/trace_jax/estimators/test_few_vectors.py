import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trace_jax.estimators.few_vectors import few_vector_lanczos
from trace_jax.estimators.numerics import norm, sketch
from trace_jax.models.layers import mix

SHAPE = (260, 256)  # so large that its sketch is not exact


@functools.partial(jax.jit, static_argnames="steps")
def solve(diagonal, noise, steps=120):
    def operator(v):
        product = diagonal * v["w"]
        # A network's rounding gathers along its top eigenvectors, and repeats with its input.
        error = mix(jax.lax.bitcast_convert_type(v["w"], jnp.uint32)) / 2.0**31 - 1
        size = noise * norm(product) / norm(diagonal)
        return {"w": product + size * error * diagonal}

    def visit(v):
        return jnp.sum(diagonal * v["w"] ** 2)

    how = {"k": 5, "held": 2, "key": jax.random.key(0), "max_iterations": steps}
    return few_vector_lanczos(operator, {"w": diagonal}, visit, **how)


def spectrum(top):
    rng = np.random.default_rng(0)
    bulk = rng.uniform(-1, 1, np.prod(SHAPE) - len(top))
    return rng.permutation(np.float32([*top, *bulk])).reshape(SHAPE)


@pytest.mark.parametrize("noise", [0, 3e-5])
@pytest.mark.parametrize(
    "top", [[300, 20, 2, 1.5, 1.2], [9, -9, 3, 2.99, -1.5], [3e-22, 2e-22, 1e-22, 5e-23, 4e-23]]
)
def test_no_ghost_is_reported_and_each_vector_is_rebuilt(top, noise):
    """The first converges in 4 steps and the last in 30, so ghosts come again and again."""
    diagonal = spectrum(top) if top[0] > 1 else spectrum(np.divide(top, 2e-23)) * np.float32(2e-23)
    found, quotients = solve(diagonal, noise)
    assert found.converged
    assert sorted(found.values) == pytest.approx(sorted(top), rel=1e-3, abs=0)
    np.testing.assert_allclose(quotients, found.values, rtol=2e-3)


def test_too_few_steps_and_too_few_eigenvalues_are_not_converged():
    assert not solve(spectrum([1.001] * 5), 0)[0].converged
    found, _ = solve(np.zeros(SHAPE, np.float32), 0)
    assert not found.converged
    assert not np.nan_to_num(found.values).any()


def test_a_sketch_keeps_lengths_and_angles_even_of_one_row():
    rng = np.random.default_rng(0)
    rows = np.zeros((20, *SHAPE), np.float32)
    rows[:, 7] = rng.standard_normal((20, SHAPE[1])) / SHAPE[1] ** 0.5
    sketches, flat = np.asarray(jax.jit(jax.vmap(sketch))(rows)), rows.reshape(20, -1)
    assert 0 < np.abs(sketches @ sketches.T - flat @ flat.T).max() < 0.5


@pytest.mark.parametrize(("top", "known"), [([9, 5, 5, 5, 4, 3, 2], 2), ([9, 7, 5, 4, 3, 3], 5)])
def test_a_repeated_eigenvalue_moves_no_other_up_a_rank(top, known):
    found, quotients = solve(spectrum(top), 0)
    defined = np.isfinite(found.values)
    assert defined[:known].all()
    np.testing.assert_allclose(found.values[defined], np.array(top[:5])[defined], rtol=1e-3)
    np.testing.assert_array_equal(np.isfinite(quotients), defined)
