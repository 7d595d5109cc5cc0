import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from trace_jax.tracing.precision import in_float32, uses_half_precision

W = np.random.default_rng(0).standard_normal((3, 4, 4)).astype(np.float32)


@jax.custom_vjp
def doubled_backwards(x):
    return jnp.sin(x)


doubled_backwards.defvjp(lambda x: (jnp.sin(x), x), lambda x, back: (2 * jnp.cos(x) * back,))

BLOCKS = {
    "plain": lambda w: jax.nn.softmax(w[0] @ w[1]),
    "custom_jvp": lambda w: jax.nn.relu(w[0] @ w[1]) * jax.nn.softplus(w[2]),
    "custom_vjp": lambda w: doubled_backwards(w[0] @ w[1]),
    "scan": lambda w: jax.lax.scan(lambda h, m: (jnp.tanh(h @ m + w[1]), h), w[0], w)[1],
    "remat": jax.checkpoint(lambda w: jnp.tanh(w[0] @ w[1])),
    "cond": lambda w: jax.lax.cond(w[0, 0, 0] > 0, jnp.sin, jnp.cos, w),
    "scatter": lambda w: jnp.zeros_like(w).at[jnp.array([0, 0, 2])].add(w)[jnp.array([2, 0])],
}


@pytest.mark.parametrize("block", BLOCKS)
def test_half_precision_code_gives_float32s_value_and_derivatives(block):
    def loss_in(dtype):
        return lambda w: jnp.sum(BLOCKS[block](w.astype(dtype)) ** 3).astype(jnp.float32)

    def facts(loss):
        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(loss), (w,), (w[::-1],)))(W)

    narrow, wide = loss_in(jnp.bfloat16), loss_in(jnp.float32)
    assert uses_half_precision(narrow, W) and not uses_half_precision(wide, W)
    assert abs(narrow(W) / wide(W) - 1) > 2e-5
    for found, wanted in zip(
        *map(jax.tree.leaves, (facts(in_float32(narrow)), facts(wide))), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_the_estimators_widen_a_loss_themselves():
    def loss(w):
        return jnp.sum(w.astype(jnp.float16) ** 3, dtype=jnp.float32)

    np.testing.assert_allclose(trace_jax.hvp(loss, W, W), 6 * W**2, rtol=1e-5)
