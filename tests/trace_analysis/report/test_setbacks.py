"""Runs that go wrong must not be told as runs that learned."""

import jax.numpy as jnp
import numpy as np
import pytest

from helpers import task_of
from trace_analysis import analyse, open_run
from trace_jax import Trajectory, from_function

pytestmark = pytest.mark.usefixtures("undrawn")
STEPS = np.arange(0, 800, 10)
POINTS = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
MODEL = from_function(lambda p, x: x * p[0] + jnp.sqrt(p[1]))


def analysed(folder, scales, steps=STEPS, offsets=1, **options):
    """A positive scale gets every point right, and a negative offset makes the outputs NaN."""
    noise = 0.002 * np.random.default_rng(0).standard_normal(len(steps))
    params = np.stack(np.broadcast_arrays(scales + noise, offsets), 1).astype(np.float32)
    by_step = dict(zip(steps.tolist(), params, strict=True))
    saved = Trajectory(list(by_step), lambda step: {"params": by_step[step]})
    task = task_of(POINTS, POINTS.argmax(1))
    analyse(MODEL, task, saved, folder, signals=["performance"], **options)
    return open_run(folder)


def test_outputs_that_become_nan_have_no_accuracy_and_the_rest_is_measured(tmp_path):
    with pytest.warns(UserWarning, match="training diverged"):
        run = analysed(tmp_path, -1, offsets=np.where(STEPS < 400, 1, -1))
    accuracy = run.metrics.query("metric == 'token_accuracy' and split == 'val'")
    np.testing.assert_array_equal(accuracy.value, np.where(STEPS < 400, 0, np.nan))
    assert accuracy.note.iloc[-1] == "undefined: the model's outputs are not finite"
    assert "not finite at 40 of the 80 steps measured, first at step 400" in run._repr_html_()
    assert not run.findings.phases


def test_a_gain_is_told_as_learning(tmp_path):
    run = analysed(tmp_path, np.where(STEPS < 400, -2, 2))
    assert [(phase.before, phase.after) for phase in run.findings.phases] == [(390, 400)]
    assert "<dt>Learned</dt>" in run._repr_html_()


def test_a_collapse_is_not_learning_and_a_lost_stage_is_a_caution(tmp_path):
    stages = [f"performance/token_accuracy{sign}0.5" for sign in (">=", "<=")]
    run = analysed(tmp_path, np.where(STEPS < 400, 2, -2), 12_000_000 + STEPS, stages=stages)
    (caution,) = run.findings.cautions
    assert f"{stages[0]} was complete, but holds at none of the last 3" in caution
    text = run._repr_html_()
    assert "Steps 12,000,390 to 12,000,400" in text
    assert ("<dt>Performance</dt>" in text, "Learned" in text) == (True, False)


def test_a_recovery_that_ends_worse_than_the_start_is_not_learning(tmp_path):
    text = analysed(tmp_path, np.select([STEPS < 200, STEPS < 600], [4, 0.1], 1))._repr_html_()
    assert ("Validation loss falls back" in text, "Learned" in text) == (True, False)
