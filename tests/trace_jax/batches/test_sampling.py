import numpy as np

from helpers import small_task
from trace_data import alchemy_task, generate_episodes
from trace_jax.batches import sampling
from trace_jax.batches.packing import make_layout


def test_an_epoch_shows_every_example_once():
    layout = make_layout(small_task().splits["train"], packed=True)
    steps = range(sampling.steps_per_epoch(layout, 48))
    plan, fits = sampling.plan_steps(layout, 48, 0, steps, sampling.capacities(layout, 48)[1])
    assert fits.all()
    np.testing.assert_array_equal(
        np.sort(plan.cells[plan.cells >= 0]), np.flatnonzero(layout.table.branches == 0)
    )


def test_reshuffling_moves_whole_supports_and_no_query():
    task = alchemy_task(*generate_episodes("withheld"), support_order="reshuffled")
    layout = make_layout(task.splits["train"], packed=True)
    plan, _ = sampling.plan_steps(layout, 1, 0, range(1), sampling.capacities(layout, 1)[0])
    shown, stored = (layout.table.inputs[cells.ravel()] for cells in (plan.sources, plan.cells))
    assert not np.array_equal(shown, stored)
    assert sorted(shown[:176].reshape(16, 11).tolist()) == sorted(
        stored[:176].reshape(16, 11).tolist()
    )
    np.testing.assert_array_equal(shown[176:], stored[176:])
