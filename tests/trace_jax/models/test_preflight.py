import numpy as np
import pytest

import trace_jax
from helpers import BATCH, KEY, linen, small_model, small_task
from trace_jax import Batch, TraceError
from trace_jax.models.preflight import preflight


def test_the_preflight_says_what_to_change():
    rng, params = np.random.default_rng(0), {"params": np.full((3, 2), 0.1, np.float32)}
    faults = {
        "needs logits of shape": lambda w, x: (x @ w).T,
        "'wrong' has shape": lambda w, x: (x @ w, {"wrong": w}),
        "different outputs": lambda w, x: (x * (rng.random(x.shape) < 0.5)) @ w,
        "cannot be traced": lambda w, x: np.tanh(x @ w),
    }
    for message, function in faults.items():
        with pytest.raises(TraceError, match=message):
            preflight(trace_jax.from_function(function), params, BATCH, 2)
    with pytest.raises(TraceError, match="training mode"):
        preflight(linen(eval_kwargs={}), linen().init(KEY), BATCH, 2)


def test_a_language_model_that_sees_the_future_is_refused():
    split = small_task().splits["train"]
    batch = Batch(split.inputs[:4], split.targets[:4], split.weights[:4], split.weights[:4] > 0)

    def check(mask, **options):
        inner, variables = small_model(small_task(), mask=mask)
        model = trace_jax.from_function(lambda p, x: inner.apply({"params": p}, x), **options)
        return preflight(model, variables, batch, small_task().classes)[1]

    assert check("causal") == []
    with pytest.raises(TraceError, match="sees the future"):
        check("inverted")
