import math

import jax
import numpy as np
import optax
import pytest

from trace_jax.checkpoints.optimisers import NotAdam, adam_in
from trace_jax.training.adam_probe import AdamProbe
from trace_jax.training.optimiser import Updater

# Named as the fields of Adam's state are, as a VAE's layers might be.
PARAMS = {"mu": np.array([0.5, -2.0, 1.0], np.float32), "count": np.float32(0.3)}
INJECTED = optax.inject_hyperparams(optax.adam)(0.01)
CALLS = 12


def probed(optimiser, calls=CALLS):
    updater = Updater(optimiser, PARAMS)

    def call(step, state):
        gradients = jax.tree.map(lambda w: jax.numpy.sin(step + w), PARAMS)
        return updater.update(gradients, state, PARAMS, 1.0, lambda params: params["count"] ** 2)[1]

    return AdamProbe(updater)(jax.lax.fori_loop(0, calls, call, updater.init(PARAMS)))


def by_group(first, second):
    return optax.multi_transform({"a": first, "b": second}, {"mu": "a", "count": "b"})


ADAMS = {
    "own constants": (optax.adamw(0.02, 0.5, 0.95, 1e-3, weight_decay=0.1), 0.02, 0.5, 0.95, 1e-3),
    "no momentum": (optax.adam(0.01, b1=0.0), 0.01, 0.0, 0.999, 1e-8),
    "scaled in a nested chain": (
        optax.chain(optax.chain(optax.clip_by_global_norm(0.1), INJECTED), optax.scale(0.1)),
        *(0.001, 0.9, 0.999, 1e-8),
    ),
    "schedule": (optax.adam(lambda count: 0.01 * count), 0.01 * (CALLS - 1), 0.9, 0.999, 1e-8),
    "accumulated": (optax.MultiSteps(optax.adam(lambda n: 0.1**n), 5), 0.1, 0.9, 0.999, 1e-8),
    "decay in the gradient": (
        optax.chain(optax.add_decayed_weights(0.1), optax.apply_if_finite(INJECTED, 3)),
        *(0.01, 0.9, 0.999, 1e-8),
    ),
    "two rates": (by_group(optax.adam(0.1), optax.adamw(0.2)), math.nan, 0.9, 0.999, 1e-8),
}


@pytest.mark.parametrize("name", ADAMS)
def test_adams_constants_and_last_rate_are_measured(name):
    optimiser, rate, beta_1, beta_2, epsilon = ADAMS[name]
    adam = probed(optimiser)
    assert adam.certain and adam.updates == (2 if name == "accumulated" else CALLS)
    found = adam.learning_rate, 1 - adam.beta_1, 1 - adam.beta_2, adam.epsilon
    wanted = rate, 1 - beta_1, 1 - beta_2, epsilon
    assert found == pytest.approx(wanted, rel=1e-3, abs=0, nan_ok=True)
    assert math.sqrt(adam.epsilon_root) < 1e-2 * epsilon


def test_an_epsilon_under_the_root_is_told_from_one_outside():
    adam = probed(optax.adam(0.01, eps=1e-4, eps_root=1e-8))
    assert (adam.epsilon, adam.epsilon_root) == pytest.approx((1e-4, 1e-8), rel=1e-2)


def test_a_momentum_in_half_precision_is_adams_to_its_rounding():
    adam = probed(optax.adam(0.01, mu_dtype="bfloat16"))
    assert (adam.learning_rate, 1 - adam.beta_1) == pytest.approx((0.01, 0.1), rel=1e-2)


def test_a_rate_that_a_plateau_has_lowered_is_measured():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=8)
    assert probed(optax.chain(INJECTED, plateau)).learning_rate == pytest.approx(0.005, rel=1e-3)


OTHERS = {
    "yogi": optax.yogi(0.01),
    "adamax": optax.adamax(0.01),
    "nadam": optax.inject_hyperparams(optax.nadam)(0.01),
    "lamb": optax.lamb(0.01),
    "adopt": optax.contrib.adopt(0.01),
    "scaled gradient": optax.chain(optax.scale(0.5), INJECTED),
    "more momentum": optax.chain(INJECTED, optax.ema(0.5)),
    "two epsilons": by_group(optax.adam(0.1), optax.adam(0.1, eps=1e-4)),
    "line search": optax.chain(INJECTED, optax.scale_by_backtracking_linesearch(4)),
    "schedule-free": optax.contrib.schedule_free(optax.adam(0.01, b1=0.0), 0.01),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_optimiser_with_adams_state_and_other_updates_is_refused(name):
    with pytest.raises(NotAdam, match="it is defined for Adam"):
        probed(OTHERS[name])


def test_radam_is_refused_while_it_is_sgd_and_then_has_its_rectified_rate():
    with pytest.raises(NotAdam):
        probed(optax.radam(0.01, b2=0.9), calls=2)
    most = 2 / 0.1 - 1
    now = most - 2 * CALLS * 0.9**CALLS / (1 - 0.9**CALLS)
    rectifier = math.sqrt((now - 4) * (now - 2) * most / ((most - 4) * (most - 2) * now))
    assert probed(optax.radam(0.01, b2=0.9)).learning_rate == pytest.approx(0.01 * rectifier, 1e-3)


ZERO_RATES = {
    "the end of a decay": (optax.linear_schedule(0.01, 0, 5), CALLS),
    "rounded below zero": (lambda count: jax.numpy.where(count < 5, 0.01, -1.5e-10), CALLS),
    "the start of a warm-up": (lambda count: 0.01 * count, 1),
}


@pytest.mark.parametrize("name", ZERO_RATES)
def test_a_rate_of_zero_hides_neither_adams_constants_nor_another_optimiser(name):
    schedule, calls = ZERO_RATES[name]
    adam = probed(optax.adamw(schedule, 0.5, 0.95, 1e-3), calls)
    assert adam.certain and adam.updates == calls and math.isnan(adam.learning_rate)
    assert (adam.beta_1, adam.beta_2, adam.epsilon) == pytest.approx((0.5, 0.95, 1e-3), rel=1e-3)
    with pytest.raises(NotAdam):
        probed(optax.nadam(schedule), calls)


def test_a_rate_that_is_always_zero_shows_nothing():
    assert probed(optax.adam(0.0)) is None


@pytest.mark.parametrize(
    ("optimiser", "rate"),
    [
        (optax.chain(optax.clip(9.0), INJECTED), 0.01),
        (optax.inject_hyperparams(optax.adamw)(0.01), 0.01),
        (optax.inject_hyperparams(optax.lamb)(0.01), math.nan),
        (optax.named_chain(("adam", INJECTED), ("scale", optax.scale(0.1))), math.nan),
        (optax.chain(optax.chain(optax.clip(9.0), INJECTED), optax.scale(0.1)), math.nan),
        (optax.chain(optax.apply_if_finite(INJECTED, 3), optax.scale(0.1)), math.nan),
    ],
)
def test_a_state_alone_is_never_certain_and_has_no_rate_that_a_later_step_scales(optimiser, rate):
    adam = adam_in(optimiser.init(PARAMS), PARAMS)
    assert not adam.certain and adam.learning_rate == pytest.approx(rate, nan_ok=True)
