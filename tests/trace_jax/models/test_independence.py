"""An example's loss may not depend on the rest of its batch, which each signal chooses anew."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import POINTS, measured, task_of
from trace_jax import TraceError

WEIGHTS = np.linspace(-1, 1, 6, dtype=np.float32)
VALUES = POINTS[:, 0]


def squared(outputs, targets):
    return (outputs - targets) ** 2


def linear(w, x):
    return x @ w


def contrastive(outputs, targets):
    return -jnp.diag(jax.nn.log_softmax(outputs[:, None] * targets))


def loss_of(network, criterion, targets=VALUES, weights=WEIGHTS):
    model = trace_jax.from_function(network, criterion=criterion)
    rows, caveats = measured(model, task_of(POINTS, targets), {"params": weights}, "performance")
    assert not caveats
    return rows["performance/loss/val"].value


def test_outputs_that_are_broadcast_against_a_column_of_targets_are_refused():
    with pytest.raises(TraceError, match=r"depends on the other examples' targets.*same shape"):
        loss_of(linear, lambda o, y: squared(o, y).sum(-1), VALUES[:, None])


MIXING = {
    "batch statistics": (lambda w, x: (x - x.mean(0)) @ w, squared),
    "a recurrence along the examples": (lambda w, x: jnp.cumsum(x, 0) @ w, squared),
    "positions along the examples": (lambda w, x: x @ w + jnp.arange(len(x)), squared),
    "a contrastive loss": (linear, contrastive),
    "centred targets": (linear, lambda o, y: squared(o, y - y.mean())),
    "a loss over the batch's size": (linear, lambda o, y: squared(o, y) / len(y)),
}


@pytest.mark.parametrize("kind", MIXING)
def test_any_other_dependence_is_refused(kind):
    with pytest.raises(TraceError, match="depends on the other examples"):
        loss_of(*MIXING[kind])


def test_weights_of_zero_do_not_hide_it():
    with pytest.raises(TraceError, match="depends on the other examples"):
        loss_of(*MIXING["batch statistics"], weights=0 * WEIGHTS)


@pytest.mark.parametrize("offsets", [[1e4], [1e4, 0]])
def test_a_large_offset_does_not_hide_it(offsets):
    offsets = np.array(offsets, np.float32)

    def network(w, x):
        return ((x - x.mean(0)) @ w)[:, None] * (offsets > 0) + offsets

    with pytest.raises(TraceError, match="depends on the other examples"):
        loss_of(network, lambda o, y: squared(o, y).sum(1), network(WEIGHTS, POINTS))


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e4, 0), (0, 30)])
def test_large_outputs_may_round_differently_in_another_size_of_batch(scale, offset):
    def network(w, x):
        return (scale * x @ w + offset) * (1 + 1e-6 * (len(x) % 2))

    assert np.isfinite(loss_of(network, squared, network(WEIGHTS, POINTS)))


def test_rounding_is_no_dependence_even_at_a_perfect_fit():
    def shifted(w, x):
        return (x - x.max()) @ w + x.max() * w.sum()

    assert loss_of(shifted, squared, POINTS @ WEIGHTS) == pytest.approx(0, abs=1e-10)
