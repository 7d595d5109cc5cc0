import numpy as np
import pytest

import trace_jax
from helpers import QUICKLY, dense_task, two_layers, weights
from trace_analysis.replay.meter import Meter
from trace_analysis.signals import registry
from trace_analysis.signals.study import Study
from trace_jax import trees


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
