import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trace_jax.computation import Program
from trace_jax.computation_record import changed_parts

LIKE, X = {"w": np.zeros((3, 3), np.float32)}, np.eye(3, dtype=np.float32)


def computation(function):
    def parts(weights, x):
        outputs, gradient = jax.value_and_grad(lambda w: function(x @ w).sum())(weights["w"])
        return {"outputs": outputs, "gradient": gradient}

    return Program(parts, LIKE, X).sampled


def scanned(table):
    table = jnp.array(table)
    return lambda y: jax.lax.scan(lambda total, row: (total + row * table[:3], None), y[0], y)[0]


def with_rule(slope):
    function = jax.custom_jvp(lambda y: y)
    function.defjvp(lambda y, dy: (y[0], slope * dy[0]))
    return function


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (jnp.tanh, jax.jit(lambda y: (jnp.sin(y), jnp.tanh(y))[1]), []),
        (jnp.tanh, jnp.sin, ["gradient", "outputs"]),
        (lambda y: y * y, lambda y: y * jax.lax.stop_gradient(y), ["gradient", "outputs"]),
        (with_rule(2.0), with_rule(3.0), ["gradient"]),
        # No sample reaches these constants.
        (scanned([1.0, 1, 1, 1]), scanned([1.0, 1, 1, 9]), ["gradient", "outputs"]),
        (lambda y: y.clip(max=50.0), lambda y: y.clip(max=60.0), ["gradient", "outputs"]),
        (lambda y: (2 * y).clip(max=50.0), lambda y: 2 * y.clip(max=50.0), ["gradient", "outputs"]),
    ],
)
def test_unused_code_is_no_change_and_any_other_edit_is(old, new, changed):
    assert changed_parts(computation(old), computation(new)) == changed


def test_after_an_upgrade_the_samples_decide():
    old = dataclasses.replace(computation(lambda y: 2 * y), toolchain="older")
    assert changed_parts(old, computation(lambda y: y / 0.5)) == []
    assert changed_parts(old, computation(lambda y: 2.01 * y)) == ["gradient", "outputs"]


def test_a_program_too_large_to_sample_is_known_by_its_hashes(monkeypatch):
    def program():
        return Program(lambda w, _: {"square": w @ w}, np.ones((512, 512), np.float32))

    assert program().sampled.samples
    monkeypatch.setenv("TRACE_JAX_MEMORY_GIB", str(1 / 1024))
    assert program().sampled == program().traced
