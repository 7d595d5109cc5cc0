import jax
import numpy as np
import optax
import pytest

import trace_jax
from helpers import dense_model, dense_task, small_model, small_task, task_of
from trace_analysis.store import saved
from trace_analysis.store.folder import RunFolder
from trace_experiments import explain, freeze, train
from trace_jax import TraceError, trees
from trace_jax.models.parts import entries_of, part_named

SGD = optax.sgd(0.05)
X = np.random.default_rng(0).standard_normal((64, 2)).astype(np.float32)


@pytest.mark.slow
def test_a_frozen_head_keeps_every_bit_while_its_neighbour_moves(tmp_path, undrawn):
    task, (model, variables) = small_task(), small_model(small_task())
    how = {"optimiser": optax.adamw(0.01, weight_decay=0.1)}
    stages = ["performance/loss<=2.8"]
    train(model, task, tmp_path, 12, checkpoint_every=2, signals=[], stages=stages, **how)
    freeze(model, task, tmp_path, at=[0], frozen=["L0H1+feed_forward"], **how)
    (fork,), params = RunFolder(tmp_path).forks(), variables["params"]
    state = saved.read_state(fork, saved.state_steps(fork)[-1])
    frozen = entries_of(part_named(model.groups, params, "L0H1+feed_forward"), params)
    for name, inside in trees.named_leaves(frozen).items():
        start = trees.named_leaves(params)[name]
        np.testing.assert_array_equal(state.get(f"variables/params/{name}", start) == start, inside)


def four_heads(**options):
    """Only L0H2 reads the feature that matters, through a product that starts near 0."""

    def function(params, x):
        read = jax.numpy.stack([x[:, 1], 0 * x[:, 1], x[:, 0], 0 * x[:, 1]], axis=1)
        outputs = (read * params["w"].prod(1))[:, None, :, None] * np.array([-1, 1])
        return trace_jax.site(outputs, "heads").sum((1, 2))

    return trace_jax.from_function(function, lambda key: {"w": np.full((4, 3), 0.1)}, **options)


def test_the_head_that_a_transition_needed_is_told_from_its_control(tmp_path, unrendered):
    task = task_of(X, (X[:, 0] > 0).astype(int))
    model = four_heads(groups={"head": {f"L0H{head}": [f"w@{head}"] for head in range(4)}})
    how = {"optimiser": SGD, "batch_size": 16, "signals": ["performance"]}
    train(model, task, tmp_path, 600, checkpoint_every=20, **how)
    with pytest.raises(TraceError, match="do not say which parameters"):
        explain(four_heads(), task, tmp_path, optimiser=SGD)
    shared = four_heads(groups={"head": {f"L0H{head}": ["w"] for head in range(4)}})
    with pytest.raises(TraceError, match="weights of their own"):
        explain(shared, task, tmp_path, optimiser=SGD)
    with pytest.raises(TraceError, match="Fork before that"):
        explain(model, task, tmp_path, optimiser=SGD, at=500)
    run = explain(model, task, tmp_path, optimiser=SGD, replicates=3, max_delay=60)
    (test,) = run.findings.fork_tests
    assert (test.candidates, len(test.controls)) == (("L0H2",), 1)
    verdicts = {effect.layer: effect.verdict for effect in test.effects}
    assert verdicts == {"L0H2": "delayed", test.controls[0]: "no_effect"}
    assert test.effects[0].step < test.before
    assert run.findings.plasticity is None
    assert "freezing L0H2 delays it (at least" in run.report.read_text()


def test_a_model_without_sites_is_refused_with_the_remedy(tmp_path, undrawn):
    train(dense_model(), dense_task(), tmp_path, 2, signals=[])
    with pytest.warns(UserWarning, match="Skipped"), pytest.raises(TraceError, match=r"jax\.site"):
        explain(dense_model(), dense_task(), tmp_path)
