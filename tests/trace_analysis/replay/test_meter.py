import jax
import numpy as np
import pytest

import trace_jax
from helpers import QUICKLY, dense_task, two_layers, weights
from trace_analysis import analyse
from trace_analysis.replay.compile import Runner
from trace_analysis.replay.meter import Meter, Meters
from trace_analysis.signals import registry
from trace_analysis.signals.study import Study
from trace_jax import devices, trees


@pytest.mark.parametrize("name", ["dimension", "probes", "information", "curvature"])
def test_vmapped_checkpoints_equal_one_at_a_time(name):
    study = Study(trace_jax.from_function(two_layers), dense_task(), trees.shapes(weights(0)))
    (signal,), _ = registry.resolve([name], study.task, QUICKLY)
    snapshots, single = [weights(0), weights(1)], Meter(signal, study, weights(0), chunk=1)
    together = Meter(signal, study, weights(0), chunk=3).results(snapshots)
    assert together[0] != together[1]
    for (rows, *_), snapshot in zip(together, snapshots, strict=True):
        np.testing.assert_allclose(
            [r.value for r in rows],
            [r.value for r in single.results([snapshot])[0].rows],
            atol=1e-3,
        )


def dense_study():
    return Study(trace_jax.from_function(two_layers), dense_task(), trees.shapes(weights(0)))


def test_signals_that_read_the_same_points_share_a_forward_pass(tmp_path, monkeypatch, undrawn):
    def counted(runner, inputs, real=Runner.__call__):
        passes.extend(one for one in inputs if isinstance(one, dict))
        return real(runner, inputs)

    passes, names = [], ["dimension", "scales", "information", "probes", "paper_probes"]
    monkeypatch.setattr(Runner, "__call__", counted)
    saved = trace_jax.Trajectory(range(3), weights)
    analyse(dense_study().model, dense_task(), saved, tmp_path, signals=names, settings=QUICKLY)
    # At each checkpoint: the sentences, and the probes' training and validation tokens.
    assert 3 * 2 <= len(passes) <= 3 * 3


@pytest.mark.parametrize(("count", "chunk"), [(21, 21), (65, 33), (165, 55)])
def test_an_accelerators_chunks_are_even(monkeypatch, count, chunk):
    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    (signal,), _ = registry.resolve(["performance"], dense_task(), {})
    assert Meter(signal, dense_study(), weights(0), count=count).chunk == chunk


def test_a_chunk_that_runs_out_of_memory_goes_one_at_a_time(monkeypatch):
    def put(tree, where, real=jax.device_put):
        if np.ndim(tree) > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(tree, where)

    runner = Runner("sum", lambda x, scale: scale * x.sum(), 2, {})
    runner.chunk = 3
    monkeypatch.setattr(jax, "device_put", put)
    assert runner([np.ones(2, np.float32), np.full(2, 5, np.float32)]) == [4, 20]


def test_a_signal_that_was_compiled_ahead_is_not_compiled_again(monkeypatch):
    study = dense_study()
    (signal,), _ = registry.resolve(["dimension"], study.task, {})
    with Meters(study) as meters:
        meters.compile_ahead([signal], 2)
        meters._pool.shutdown()
        monkeypatch.setattr(Runner, "_compile", None)
        assert meters.of(signal, study, weights(0), 2).results([weights(0)])[0].rows
        (other,), _ = registry.resolve(["dimension"], study.task, {"dimension.max_points": 9})
        assert meters.of(other, study, weights(0), 2).signal == other
