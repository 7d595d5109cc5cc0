"""The loss of a large vocabulary, made a tile at a time, against the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trace_jax.models import layers

TARGETS = np.array([0, 60, 7, 7, 33])


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(layers, "MOST_LOGITS", 0)
    monkeypatch.setattr(layers, "TILE_LOGITS", 70)  # 61 classes then need a padded last tile


@pytest.mark.parametrize("moved", [("states",), ("head",), ("states", "head")])
def test_its_derivatives_are_those_of_a_softmax_whichever_side_is_frozen(moved):
    rng = np.random.default_rng(0)
    point, along = (
        {"states": rng.normal(size=(5, 4)), "head": rng.normal(size=(61, 4))} for _ in range(2)
    )

    def capped(products):
        return 3 * jnp.tanh(products / 3)

    def tiled(states, head):
        return layers.token_losses(states, head, TARGETS, capped)

    def plain(states, head):
        return -jax.nn.log_softmax(capped(states @ head.T))[np.arange(5), TARGETS]

    def derivatives(losses):
        def of(own):
            return losses(**jax.tree.map(jnp.asarray, point | own))

        given = [({name: tree[name] for name in moved},) for tree in (point, along)]
        gradient = jax.grad(lambda own: jnp.sum(of(own) ** 2))
        return jax.tree.leaves(jax.jit(lambda: [jax.jvp(f, *given) for f in (of, gradient)])())

    with jax.default_matmul_precision("highest"):
        for found, expected in zip(derivatives(tiled), derivatives(plain), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_a_loss_near_zero_keeps_its_digits_beside_large_logits():
    head = np.full((61, 1), 1000, np.float32)
    head[7] += 25
    losses = layers.token_losses(np.ones((5, 1), np.float32), head, TARGETS, lambda x: x)
    np.testing.assert_allclose(losses, np.where(TARGETS == 7, 60 * np.exp(-25), 25), rtol=1e-3)
