import dataclasses

import jax.numpy as jnp
import pytest

import trace_jax
from helpers import (
    dense_task,
    two_layers,
    value,
    weights,
)
from trace_analysis import Reading, Signal, analyse
from trace_jax import TraceError, Trajectory


def test_replay_computes_only_what_is_missing(tmp_path, unrendered):
    @dataclasses.dataclass(frozen=True)
    class Factor:
        times: int = 1

    calls, stored = [], {step: weights(step) for step in range(4)}

    def counting(name):
        def measure(model, variables, batch, settings, key):
            calls.append(name)
            return [Reading("sum", settings.times * variables["params"]["head"].sum())]

        return Signal(name, measure, settings=Factor(), jit=False)

    def replay(steps, names, **options):
        calls.clear()
        analyse(
            trace_jax.from_function(two_layers),
            dense_task(),
            Trajectory(steps, stored.get),
            tmp_path,
            signals=[counting(n) for n in names],
            **options,
        )
        return "".join(sorted(calls))

    assert replay([0, 1], "a") == "aa"
    assert replay([0, 1, 2], "ab") == "abbb"
    assert replay([0, 1, 2], "ab", settings={"b.times": 2}) == "bbb"
    assert value(tmp_path, step="2", signal="b") == 2 * value(tmp_path, step="2", signal="a") != 0
    stored[1] = stored[3]
    with pytest.warns(UserWarning, match="Steps 1 and 3 hold the same|of two trainings"):
        assert replay([0, 1, 2, 3], "ab") == "aabb"
    with pytest.raises(TraceError, match="Did you mean 'times'"):
        replay([0], "a", settings={"a.tims": 2})


def test_the_callers_double_precision_reaches_the_workers(tmp_path, undrawn, float64):
    def tiny(model, variables, batch, context, key):
        return {"kept": (jnp.ones(()) + 1e-12) - 1}

    model, signal = trace_jax.from_function(two_layers), Signal("tiny", tiny, jit=False)
    analyse(model, dense_task(), Trajectory([0], weights), tmp_path, signals=[signal])
    assert value(tmp_path, metric="kept") == pytest.approx(1e-12, rel=1e-3, abs=0)
