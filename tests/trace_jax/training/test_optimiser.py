import dataclasses

import jax
import numpy as np
import optax
import pytest

from trace_jax.training.optimiser import learning_rate, named_optimiser
from trace_jax.training.recipe import OptimiserConfig


def test_schedules():
    cosine = OptimiserConfig("adamw", 1.0, 0, "cosine", 100, 0.2)
    assert [learning_rate(cosine, s) for s in (0, 50, 100, 150)] == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )
    restarts = dataclasses.replace(cosine, schedule="cosine_restarts")
    assert [learning_rate(restarts, s) for s in (50, 100, 150)] == pytest.approx([0.6, 1, 0.6])
    assert [learning_rate(OptimiserConfig(), s) for s in (499, 999, 5000)] == pytest.approx(
        [5e-4, 1e-3, 1e-3]
    )


def with_decay(optimiser):
    return optax.chain(optax.add_decayed_weights(0.1), optimiser)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"beta_1": 0.5, "beta_2": 0.7}, optax.adamw(0.1, 0.5, 0.7, weight_decay=0.1)),
        ({"optimiser": "adam"}, with_decay(optax.adam(0.1))),
        ({"optimiser": "sgd", "momentum": 0.5}, with_decay(optax.sgd(0.1, 0.5))),
        (
            {"optimiser": "muon", "beta_2": 0.7},
            optax.contrib.muon(0.1, beta=0.9, weight_decay=0.1, adam_b2=0.7),
        ),
    ],
)
def test_a_named_optimiser_is_optaxs_with_every_setting_applied(settings, expected):
    config = OptimiserConfig(
        learning_rate=0.1, warmup_steps=0, weight_decay=0.1, clip_norm=2.0, **settings
    )
    ends = []
    for optimiser in (
        named_optimiser(config),
        optax.chain(optax.clip_by_global_norm(2.0), expected),
    ):
        params = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}
        state, update = optimiser.init(params), jax.jit(optimiser.update)
        for step in range(4):
            gradient = jax.tree.map(lambda w, step=step: np.sin(step + 3 * w), params)
            change, state = update(gradient, state, params)
            params = optax.apply_updates(params, change)
        ends.append(np.concatenate([np.ravel(leaf) for leaf in params.values()]))
    np.testing.assert_allclose(*ends, atol=1e-5, equal_nan=False)
