import jax
import numpy as np
import pytest

from helpers import small_task
from trace_data import Split, alchemy_task, generate_episodes
from trace_jax.batches import packing, sampling
from trace_jax.batches.packing import make_layout


def plan_steps(layout, size, seed, steps, capacity):
    draws, fits = sampling.draw_steps(layout, size, seed, steps, capacity)
    arrays = jax.device_put(sampling.arrays_of(layout))
    plans = jax.jit(jax.vmap(lambda draw: sampling.plan_of(layout, capacity, arrays, draw)))(draws)
    return jax.device_get(plans), fits


def ragged_split():
    """With padding before, between and after the real positions, and some without weight."""
    rng = np.random.default_rng(0)
    ids, real = rng.integers(9, size=(70, 12)), rng.random((70, 12)) < 0.5
    real[:, 3] = True
    return Split(ids, ids, weights=real * (ids > 2) * 1.0, branches=real - 1)


def alchemy_split():
    task = alchemy_task(*generate_episodes("withheld"), support_order="reshuffled")
    return task.splits["val"]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("split", [ragged_split, alchemy_split])
def test_the_device_lays_a_batch_out_as_the_host_does(split, packed, monkeypatch):
    monkeypatch.setattr(sampling, "TRAINING_CHUNK_TOKENS", 64)
    layout, steps = make_layout(split(), packed=packed, share=False), range(40)
    tight, roomy = sampling.capacities(layout, 16)
    chosen = np.stack([sampling.units_at(layout, 16, 5, step) for step in steps])
    placed = packing.place(layout, chosen)
    plans, fits = plan_steps(layout, 16, 5, steps, roomy)
    cells, sources, segments = (packing.into_chunks(x, *roomy[:2]) for x in placed)
    assert fits.all()
    np.testing.assert_array_equal(plans.cells, cells)
    np.testing.assert_array_equal(plans.segments, segments)
    np.testing.assert_array_equal(np.sort(plans.sources.ravel()), np.sort(sources.ravel()))
    scored = packing.scored_mask(layout, cells)
    np.testing.assert_array_equal(plans.readout, packing.readout_of(scored, roomy.slots))
    slots = int(np.median(scored.sum(-1).max(-1)))
    _, fits = sampling.draw_steps(layout, 16, 5, steps, roomy._replace(slots=slots))
    np.testing.assert_array_equal(fits, scored.sum(-1).max(-1) <= slots)
    _, fits = sampling.draw_steps(layout, 16, 5, steps, tight._replace(chunks=1, rows=7, slots=999))
    np.testing.assert_array_equal(fits, (placed[1][:, 7:] < 0).all((1, 2)))


def test_a_unit_goes_into_the_fullest_row_that_has_room():
    layout = make_layout(ragged_split(), packed=True)
    chosen = np.random.default_rng(1).integers(70, size=(5, 40))
    for units, starts in zip(chosen, packing.starts_of(layout, chosen), strict=True):
        lengths, fills = layout.units.length[units], [0] * 40
        for item in sorted(range(40), key=lambda item: -lengths[item]):
            row = fills.index(max(fill for fill in fills if fill + lengths[item] <= 16))
            assert starts[item] == 16 * row + fills[row]
            fills[row] += lengths[item]


def test_an_epoch_shows_every_example_once():
    layout = make_layout(small_task().splits["train"], packed=True)
    steps = range(sampling.steps_per_epoch(layout, 48))
    plan, fits = plan_steps(layout, 48, 0, steps, sampling.capacities(layout, 48)[1])
    assert fits.all()
    np.testing.assert_array_equal(
        np.sort(plan.cells[plan.cells >= 0]), np.flatnonzero(layout.table.branches == 0)
    )


def test_reshuffling_moves_whole_supports_and_no_query():
    task = alchemy_task(*generate_episodes("withheld"), support_order="reshuffled")
    layout = make_layout(task.splits["train"], packed=True)
    plan, _ = plan_steps(layout, 1, 0, range(1), sampling.capacities(layout, 1)[0])
    shown, stored = (layout.table.inputs[cells.ravel()] for cells in (plan.sources, plan.cells))
    assert not np.array_equal(shown, stored)
    assert sorted(shown[:176].reshape(16, 11).tolist()) == sorted(
        stored[:176].reshape(16, 11).tolist()
    )
    np.testing.assert_array_equal(shown[176:], stored[176:])
