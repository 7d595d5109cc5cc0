"""Each kind of intervention, on a training in which its effect is known."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trace_jax
from helpers import curve, digests, small_model
from trace_data import Split, Task
from trace_data.token_ids import next_token_split
from trace_experiments import batches, fork, train

pytestmark = pytest.mark.usefixtures("undrawn")
SPIKE = 20  # the step whose update sets it off
LINE = trace_jax.from_function(
    lambda params, x: x @ params["w"],
    lambda key: {"w": np.zeros((4, 1), np.float32)},
    criterion=lambda outputs, targets: ((outputs - targets) ** 2).sum(-1),
)
NOISE = np.random.default_rng(0).standard_normal((384, 5), np.float32)
INPUTS, TARGETS = NOISE[:, :4], NOISE[:, :4].sum(1, keepdims=True) + 0.3 * NOISE[:, 4:]


def regression(targets):
    return Task(
        {"train": Split(INPUTS[:320], targets[:320]), "val": Split(INPUTS[320:], targets[320:])}
    )


def with_a_corrupt_batch():
    batch = next(itertools.islice(batches(regression(TARGETS), batch_size=8), SPIKE, None))
    is_in_it = np.isin(INPUTS[:, :1], batch.inputs[:, 0])
    return regression(np.where(is_in_it, 50 * TARGETS, TARGETS)), optax.sgd(0.1)


def with_a_rate_that_jumps():
    return regression(TARGETS), optax.sgd(
        lambda step: jnp.where(abs(step - SPIKE - 2) <= 2, 2, 0.1)
    )


def twin_of(folder):
    (twin,) = (folder / "forks" / "twins").iterdir()
    return twin


@pytest.mark.parametrize(
    ("training", "is_cured"), [(with_a_corrupt_batch, True), (with_a_rate_that_jumps, False)]
)
def test_skipping_a_batch_cures_only_a_spike_that_it_caused(tmp_path, training, is_cured):
    task, optimiser = training()
    how = {
        "batch_size": 8,
        "checkpoint_every": 5,
        "early_checkpoints": 0,
        "signals": ["performance"],
    }
    train(LINE, task, tmp_path, 30, optimiser=optimiser, **how)
    skip = {"at": [15], "without": [f"batch:{SPIKE}"], "replicates": 1}
    fork(LINE, task, tmp_path, optimiser=optimiser, **skip)
    (skipped,) = (tmp_path / "forks").glob("without*")
    run, twin, changed = (curve(folder) for folder in (tmp_path, twin_of(tmp_path), skipped))
    assert twin[25] == pytest.approx(run[25], rel=1e-3) and run[25] > 20 * run[SPIKE]
    assert changed[SPIKE] == twin[SPIKE]
    assert changed[25] < 1.5 * run[SPIKE] if is_cured else changed[25] > 20 * run[SPIKE]


def test_a_rate_factor_of_one_equals_the_twin_bit_for_bit(tmp_path):
    task, adamw = regression(TARGETS), optax.adamw(0.1)
    train(LINE, task, tmp_path, 20, optimiser=adamw, checkpoint_every=5, signals=["performance"])
    fork(LINE, task, tmp_path, optimiser=adamw, at=[5], rate=[1, 1.0001], replicates=1)
    same, other = (digests(tmp_path / "forks" / f"rate-{x}@5" / "states") for x in (1, 1.0001))
    assert same == digests(twin_of(tmp_path) / "states") != other


def repeats():
    """Blocks of 3 to 8 tokens, said over and over, and two layers of attention to learn them."""
    rng = np.random.default_rng(0)
    blocks = rng.permuted(np.tile(np.arange(24), (4000, 1)), axis=1)
    ids = np.take_along_axis(blocks, np.arange(17) % rng.integers(3, 9, (4000, 1)), 1)
    task = Task({"train": next_token_split(ids[128:]), "val": next_token_split(ids[:128])})
    return small_model(task, layers=2, width=32, ffn=0, dropout=0.0)[0], task


@pytest.mark.filterwarnings("ignore:The run never held")
def test_a_previous_token_head_brings_induction_forward_and_no_clamp_changes_no_bit(tmp_path):
    (model, task), adam = repeats(), optax.adam(0.01)
    how = {"batch_size": 16, "checkpoint_every": 100, "early_checkpoints": 0, "state_every": 3}
    train(model, task, tmp_path, 300, optimiser=adam, signals=["performance"], **how)
    clamps = ["none", "L0H0:previous_token"]
    fork(model, task, tmp_path, optimiser=adam, at=[0], clamp=clamps, replicates=1, until=100)
    free, held = (tmp_path / "forks" / f"clamp-{x.replace(':', '-')}@0" for x in clamps)
    run, twin = curve(tmp_path), twin_of(tmp_path)
    # The loss lingers above 2.5 until induction forms.
    assert max(run[300], curve(held)[100]) < 2 and curve(twin)[100] > 2.5
    assert digests(free / "states") == digests(twin / "states")
    assert curve(free) == curve(twin)
