import dataclasses

import pytest

from trace_jax.training.optimiser import OptimiserConfig, learning_rate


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
