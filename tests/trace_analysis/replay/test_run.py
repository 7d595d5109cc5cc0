import concurrent.futures
import dataclasses
import os
import threading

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
    # A user's signal also has up to three of its stored results checked.
    assert replay([0, 1, 2], "ab") == "aa" + "abbb"
    assert replay([0, 1, 2], "ab", settings={"b.times": 2}) == "aaa" + "bbb"
    assert value(tmp_path, step="2", signal="b") == 2 * value(tmp_path, step="2", signal="a") != 0
    stored[1] = stored[3]
    with pytest.warns(UserWarning, match="Steps 1 and 3 hold the same|set aside"):
        assert replay([0, 1, 2, 3], "ab", continues=True) == "aaaabbbb"  # 0 and 2 are checked
    with pytest.raises(TraceError, match="Did you mean 'times'"):
        replay([0], "a", settings={"a.tims": 2})


def test_the_callers_double_precision_reaches_the_workers(tmp_path, undrawn, float64):
    def tiny(model, variables, batch, context, key):
        return {"kept": (jnp.ones(()) + 1e-12) - 1}

    model, signal = trace_jax.from_function(two_layers), Signal("tiny", tiny, jit=False)
    analyse(model, dense_task(), Trajectory([0], weights), tmp_path, signals=[signal])
    assert value(tmp_path, metric="kept") == pytest.approx(1e-12, rel=1e-3, abs=0)


@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_a_second_replay_says_who_has_the_folder_and_measures_nothing_twice(
    tmp_path, undrawn, capsys, shard
):
    begun, may_go_on, said = threading.Event(), threading.Event(), ""

    def replay(steps, **options):
        signal = Signal("size", lambda model, variables, *_: {"size": 1.0}, jit=False)
        model = trace_jax.from_function(two_layers)
        analyse(model, dense_task(), steps, tmp_path, signals=[signal], **options)

    def held_up(step):
        if step == 1:
            begun.set()
            may_go_on.wait(60)
        return weights(step)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first = pool.submit(replay, Trajectory(range(4), held_up))
        assert begun.wait(60)
        second = pool.submit(replay, Trajectory(range(4), weights), shard=shard)
        while "Waiting" not in said and not concurrent.futures.wait([second], 0.05).done:
            said += capsys.readouterr().err
        may_go_on.set()
    first.result(), second.result()
    assert sum(log.read_text().count("\n") for log in tmp_path.glob("results/size/*")) == 4
    assert f"Process {os.getpid()} on" in said
