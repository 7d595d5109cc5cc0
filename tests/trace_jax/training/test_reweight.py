import jax
import numpy as np
import optax
import pytest

import trace_jax
from helpers import LABELS, POINTS, dense_model, linen, small_model, small_task, two_layers, weights
from trace_data import Split, Task
from trace_jax import TraceError, trees
from trace_jax.models.model import cross_entropy
from trace_jax.training.interventions import Freeze, Intervention, Reweight
from trace_jax.training.loop import Lane, Trainer
from trace_jax.training.optimiser import Updater

DENSE = Split(POINTS[:48], LABELS[:48])


def trainer_of(model, variables, split, optimiser=None, size=8, **options):
    updater = Updater(optimiser or optax.sgd(0.3, 0.9), variables["params"])
    return Trainer(model, split, updater, size, **options), updater.initial_state(variables)


def after(trainer, state, change, stop):
    (reached,) = next(trainer.train([Lane(state, 3, change)], [stop]))
    assert reached.diverged_at is None
    return reached.state


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), first, second)


def test_packed_steps_equal_plain_optax_on_what_is_left_of_each_batch():
    split, (model, variables) = small_task().splits["train"], small_model(small_task(), dropout=0.0)
    (trainer, start), optimiser = trainer_of(model, variables, split), optax.sgd(0.3, 0.9)

    @jax.jit
    def step(variables, moments, inputs, targets, weights):
        def loss(v):
            losses = cross_entropy(model.apply(v, inputs)[0], targets)
            return (losses * weights).sum() / weights.sum()

        change, moments = optimiser.update(jax.grad(loss)(variables), moments)
        return optax.apply_updates(variables, change), moments

    for factor in (0.0, 2.5):
        plain = variables, optimiser.init(variables)
        for number in range(6):
            rows = np.array(trainer.rows_at(3, number))
            factors = np.where(rows % 3, 1, factor).astype(np.float32)[:, None]
            own = split.inputs[rows], split.targets[rows], split.weights[rows] * factors
            plain = step(*plain, *own)
        change = Reweight("thirds", range(0, len(split.weights), 3), factor)
        assert_close(after(trainer, start, change, 6).variables, plain[0])


@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared support"])
def test_every_branch_of_an_example_is_dropped(share):
    ids = np.random.default_rng(0).integers(1, 9, (12, 7))
    branches = np.tile([0, 0, 0, 1, 1, 2], (12, 1))
    split = Split(ids[:, :-1], ids[:, 1:], 1.0 * (branches > 0), branches=branches)
    task = Task({"train": split, "val": split}, token_names=list("abcdefghi"))
    model, variables = small_model(task, dropout=0.0)
    trainer, start = trainer_of(model, variables, split, share_support=share)
    rows = trainer.rows_at(3, 0)
    emptied, one_left = (after(trainer, start, Reweight("some", x), 1) for x in (rows, rows[1:]))
    assert trees.digest(start[1:]) == trees.digest(emptied[1:]) != trees.digest(one_left[1:])


@pytest.mark.parametrize("statistics", [False, True], ids=["plain", "batch statistics"])
def test_a_dropped_example_leaves_no_trace_even_if_it_is_not_a_number(statistics):
    def squared(outputs, targets):
        return ((outputs - targets) ** 2).mean(-1)

    model = linen(criterion=squared) if statistics else dense_model(criterion=squared)
    variables, dropped, states = model.init(jax.random.key(0)), [0, 7, 20], []
    for corrupt in (5.0, np.nan):
        inputs, targets = POINTS[:21, : 3 if statistics else 6].copy(), POINTS[:21, :2].copy()
        inputs[dropped] = targets[dropped] = corrupt
        trainer, start = trainer_of(model, variables, Split(inputs, targets), optax.adam(0.01))
        states.append(after(trainer, start, Reweight("bad", dropped), 6))
    assert trees.digest(states[0]) == trees.digest(states[1])
    assert next(trainer.train([Lane(start, 3, Reweight())], [6]))[0].diverged_at is not None


@pytest.mark.parametrize("adamw", [optax.adamw, optax.inject_hyperparams(optax.adamw)])
def test_an_empty_batch_makes_no_update_and_the_schedule_goes_on(adamw):
    def rate(step):
        return 0.01 * (1 + step)

    trainer, start = trainer_of(dense_model(), weights(0), DENSE, adamw(rate, weight_decay=0.5))
    found = after(trainer, start, Reweight("batch", trainer.rows_at(3, 2)), 5)
    params = weights(0)["params"]
    optimiser = optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(0.5))
    moments = optimiser.init(params)
    gradient = jax.jit(jax.grad(lambda p, x, y: cross_entropy(two_layers(p, x)[0], y).mean()))
    for step in (0, 1, 3, 4):
        rows = trainer.rows_at(3, step)
        change, moments = optimiser.update(
            gradient(params, POINTS[rows], LABELS[rows]), moments, params
        )
        params = optax.tree_utils.tree_add_scale(params, -rate(step), change)
    assert_close(found.variables["params"], params)


def test_a_factor_of_one_equals_the_twin_and_lanes_keep_their_own_factors():
    trainer, start = trainer_of(dense_model(), weights(0), DENSE)
    changes = Reweight(), Reweight("same", range(20), 1.0), Reweight("less", range(20), 0.5)
    twin, same, less = next(trainer.train([Lane(start, 3, x) for x in changes], [9]))
    assert trees.digest(twin.state) == trees.digest(same.state) != trees.digest(less.state)
    assert_close(less.state, after(trainer, start, changes[2], 9))


@pytest.mark.parametrize(
    ("rows", "factor", "message"),
    [
        ([48], 0, "not among"),
        ([-1], 0, "not among"),
        (range(48), 0, "no example"),
        ([1], -1, "0 or"),
    ],
)
def test_bad_rows_and_factors_are_refused(rows, factor, message):
    trainer, start = trainer_of(dense_model(), weights(0), DENSE)
    with pytest.raises(TraceError, match=message):
        trainer.arrays(Reweight("some", rows, factor), start.variables)


def test_fixed_collections_are_read_but_are_in_no_state_and_no_program():
    params = weights(0)["params"]
    model = trace_jax.Model(lambda v, x, key: two_layers(v["params"] | v["base"], x))
    fixed = {"base": {"layer_0": params["layer_0"]}}
    trainer, start = trainer_of(model, {"params": {"head": params["head"]}}, DENSE, fixed=fixed)
    found = after(trainer, start, Intervention(), 7).variables
    frozen = after(*trainer_of(dense_model(), weights(0), DENSE), Freeze("layer_0"), 7).variables
    assert_close(found, {"params": {"head": frozen["params"]["head"]}})

    seen = []
    spy = trace_jax.Model(lambda v, x, key: seen.append(v["base"]) or model.apply(v, x, key))
    after(*trainer_of(spy, start.variables, DENSE, fixed=fixed), Intervention(), 1)
    assert seen and all(isinstance(base["layer_0"], jax.core.Tracer) for base in seen)
