import jax
import numpy as np
import pytest

from helpers import small_task
from trace_data import Split, alchemy_task, generate_episodes
from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.layout import arrays_of, make_layout, plan_of


def plan_steps(layout, size, seed, steps, capacity):
    draws, fits = sampling.draw_steps(layout, size, seed, steps, capacity)
    arrays = jax.device_put(arrays_of(layout))
    plans = jax.jit(jax.vmap(lambda draw: plan_of(layout, capacity, arrays, draw)))(draws)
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


def placed_one_by_one(layout, chosen, capacity):
    """Cells, sources and segments [K, M, R, L], by a plain loop over the units."""
    shape = 3, len(chosen), capacity.chunks, capacity.rows, layout.row_length
    cells, sources, segments = placed = np.full(shape, -1).reshape(3, len(chosen), -1)
    for (step, item), at in np.ndenumerate(sampling.starts_of(layout, chosen)):
        if (unit := chosen[step, item]) >= 0:
            origin, trunk, start, length = (part[unit] for part in layout.units)
            own = np.r_[origin : origin + trunk, start : start + length - trunk]
            own = own if layout.order is None else layout.order[own]
            real, span = layout.table.branches[own] >= 0, np.s_[step, at : at + length]
            sources[span] = own
            cells[span], segments[span] = np.where(real, own, -1), np.where(real, item, -1)
    return placed.reshape(shape)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("split", [ragged_split, alchemy_split])
def test_the_device_lays_a_batch_out_as_the_host_does(split, packed, monkeypatch):
    monkeypatch.setattr(sampling, "TRAINING_CHUNK_TOKENS", 64)
    layout, steps = make_layout(split(), packed=packed, share=False), range(40)
    tight, roomy = sampling.capacities(layout, 16)
    chosen = np.stack([sampling.units_at(layout, 16, 5, step) for step in steps])
    plans, fits = plan_steps(layout, 16, 5, steps, roomy)
    cells, sources, segments = placed_one_by_one(layout, chosen, roomy)
    assert fits.all()
    np.testing.assert_array_equal(plans.cells, cells)
    np.testing.assert_array_equal(plans.segments, segments)
    np.testing.assert_array_equal(np.sort(plans.sources.ravel()), np.sort(sources.ravel()))
    scored = ((cells >= 0) & (layout.table.weights[cells] > 0)).reshape(*cells.shape[:2], -1)
    for chunk in np.ndindex(scored.shape[:2]):
        places = np.flatnonzero(scored[chunk]).tolist()
        assert plans.readout[chunk].tolist() == places + [-1] * (roomy.slots - len(places))
    draws, _ = sampling.draw_steps(layout, 16, 5, steps, roomy)
    on_host = [plan_of(layout, roomy, arrays_of(layout), trees.take(draws, k)) for k in steps]
    assert trees.digest(trees.stack(on_host)) == trees.digest(plans)
    slots = int(np.median(scored.sum(-1).max(-1)))
    _, fits = sampling.draw_steps(layout, 16, 5, steps, roomy._replace(slots=slots))
    np.testing.assert_array_equal(fits, scored.sum(-1).max(-1) <= slots)
    _, fits = sampling.draw_steps(layout, 16, 5, steps, tight._replace(chunks=1, rows=7, slots=999))
    np.testing.assert_array_equal(
        fits, (sources.reshape(40, -1)[:, 7 * layout.row_length :] < 0).all(1)
    )


def test_a_unit_goes_into_the_fullest_row_that_has_room():
    layout = make_layout(ragged_split(), packed=True)
    chosen = np.random.default_rng(1).integers(70, size=(5, 40))
    for units, starts in zip(chosen, sampling.starts_of(layout, chosen), strict=True):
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
