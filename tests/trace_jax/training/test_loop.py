import jax
import numpy as np
import optax
import pytest

from helpers import small_model, small_task
from trace_analysis.signals.study import Study
from trace_jax import devices, trees
from trace_jax.batches import sampling
from trace_jax.models.model import cross_entropy, training_loss
from trace_jax.training.interventions import Freeze
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater, named_optimiser
from trace_jax.training.recipe import OptimiserConfig

RECIPE = OptimiserConfig("adamw", 1e-2, 4, weight_decay=0.1, clip_norm=0.5)


def trainer_of(model, variables, **options):
    updater = Updater(named_optimiser(RECIPE), variables["params"])
    trainer = Trainer(model, small_task().splits["train"], updater, 16, **options)
    return trainer, updater.initial_state(variables)


@pytest.fixture(scope="module")
def setup():
    return trainer_of(*small_model(small_task(), layers=2))


def final(trainer, lanes, stops):
    return [reached.state for reached in list(trainer.train(lanes, stops))[-1]]


def assert_close(first, second, atol=2e-4):
    # A key's bias has no gradient but rounding, which Adam scales up to a full step.
    for (name, a), b in zip(
        trees.named_leaves(first).items(), jax.tree.leaves(second), strict=True
    ):
        if not name.endswith("qkv/bias"):
            np.testing.assert_allclose(a, b, atol=atol, err_msg=name)


@pytest.mark.parametrize("lean", [False, True], ids=["whole", "accumulated"])
def test_steps_equal_plain_optax_on_padded_batches(monkeypatch, lean):
    monkeypatch.setattr("trace_jax.training.loop._LEAN_CHUNK_TOKENS", 32)
    split, (model, variables) = small_task().splits["train"], small_model(small_task(), dropout=0.0)
    trainer, start = trainer_of(model, variables, lean=lean)
    assert (sampling.capacities(trainer.layout, 16)[0].chunks > 1) == lean
    adamw = optax.adamw(lambda step: 1e-2 * jax.numpy.minimum(1, (step + 1) / 4), weight_decay=0.1)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), adamw)

    @jax.jit
    def step(variables, moments, inputs, targets, weights):
        gradient = jax.grad(
            lambda v: (
                (cross_entropy(model.apply(v, inputs)[0], targets) * weights).sum() / weights.sum()
            )
        )
        change, moments = optimiser.update(gradient(variables), moments, variables)
        return optax.apply_updates(variables, change), moments

    plain = variables, optimiser.init(variables)
    for number in range(12):
        rows = sampling.units_at(trainer.layout, 16, 3, number)
        plain = step(*plain, split.inputs[rows], split.targets[rows], split.weights[rows])
    assert_close(final(trainer, [Lane(start, 3)], [12])[0].variables, plain[0])


def test_a_resumed_run_repeats_the_original_bit_for_bit(setup):
    trainer, start = setup
    middle, end = (states[0].state for states in trainer.train([Lane(start, 0)], [7, 30]))
    assert trees.digest(final(trainer, [Lane(middle, 0)], [8, 9, 21, 30])[0]) == trees.digest(end)
    assert trees.digest(final(trainer, [Lane(start, 1)], [30])[0]) != trees.digest(end)


def test_frozen_weights_do_not_move_under_momentum_and_decay(setup):
    trainer, start = setup
    (warm,) = final(trainer, [Lane(start, 0)], [10])
    (after,) = final(trainer, [Lane(warm, 0, Freeze("layer_0"))], [20])
    before, after = (trees.named_leaves(state.variables) for state in (warm, after))
    unmoved = [name for name in after if np.array_equal(after[name], before[name])]
    assert unmoved == [name for name in after if "layer_0" in name] != []


def test_lanes_under_vmap_equal_runs_one_at_a_time(setup):
    trainer, start = setup
    lanes = [Lane(start, 0, Freeze()), Lane(start, 1, Freeze("embedding"))]
    for lane, together in zip(lanes, final(trainer, lanes, [10]), strict=True):
        assert_close(together.variables, final(trainer, [lane], [10])[0].variables)


def test_an_oversized_batch_loses_nothing(setup, monkeypatch):
    trainer, start = setup
    expected = final(trainer, [Lane(start, 0)], [6])[0]
    monkeypatch.setattr(trainer.stream, "_tight", trainer.stream._tight._replace(slots=5))
    monkeypatch.setattr(trainer.stream, "_blocks", {})
    assert_close(final(trainer, [Lane(start, 0)], [6])[0].variables, expected.variables)


def test_bfloat16_trains_close_to_float32_and_measures_in_float32(setup):
    trainer, start = setup
    model, _ = small_model(small_task(), layers=2, precision="bfloat16")
    (half,) = final(trainer_of(model, start.variables)[0], [Lane(start, 0)], [10])
    (full,) = final(trainer, [Lane(start, 0)], [10])
    inputs = small_task().splits["val"].inputs
    ours, theirs = (jax.jit(model.apply)(state.variables, inputs)[0] for state in (half, full))
    assert 0 < np.abs(ours - theirs).mean() < 0.02
    np.testing.assert_array_equal(theirs, jax.jit(trainer.model.apply)(full.variables, inputs)[0])


def test_a_lane_that_diverges_is_named_and_leaves_the_others_alone(setup):
    trainer, start = setup
    broken = start._replace(variables=jax.tree.map(lambda x: np.nan * x, start.variables))
    sound, lost = next(trainer.train([Lane(start, 0), Lane(broken, 0)], [5]))
    assert (sound.diverged_at, lost.diverged_at) == (None, 0)
    assert trees.digest(sound.state) == trees.digest(final(trainer, [Lane(start, 0)] * 2, [5])[1])


@pytest.mark.parametrize("gibibytes", ["", "1e-6"], ids=["kept on the device", "updated in place"])
def test_a_stop_outlasts_the_dispatches_that_run_ahead(setup, monkeypatch, gibibytes):
    trainer, start = setup
    expected = [final(trainer, [Lane(start, 0)], [stop])[0] for stop in (2, 5)]
    monkeypatch.setenv(devices.MEMORY_VARIABLE, gibibytes)
    monkeypatch.setattr(trainer, "_hardware", devices.ACCELERATOR)
    stops = iter([2, 5, 9])
    states = trainer.train([Lane(start, 0)], stops)
    (first,), (second,) = next(states), next(states)
    assert next(stops, None) is None
    assert isinstance(first.held.step, np.ndarray) == bool(gibibytes)
    assert trees.digest([first.state, second.state]) == trees.digest(expected)


@pytest.mark.parametrize(
    ("items", "expected"), [(5, (3, 6)), (4, (4, 4)), (3, (3, 3)), (7, (4, 8))]
)
def test_lanes_that_do_not_divide_still_share_four_devices(items, expected):
    used, padded = devices.sharing(range(4), items)
    assert (len(used), padded) == expected


@pytest.mark.parametrize("precision", ["float32", "full_float32"])
def test_full_float32_reaches_every_product_of_the_gradient(precision, monkeypatch):
    monkeypatch.setenv(devices.HARDWARE_VARIABLE, "accelerator")
    model, variables = small_model(small_task(), precision=precision)
    batch = Study(model, small_task(), variables).batch("train", 4)
    gradient = jax.jit(jax.grad(lambda v: training_loss(model, v, batch, jax.random.key(0))[0]))
    products = [x for x in gradient.lower(variables).as_text().splitlines() if "dot_general" in x]
    assert {"HIGHEST" in line for line in products} == {precision == "full_float32"}
