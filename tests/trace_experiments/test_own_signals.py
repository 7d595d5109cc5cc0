"""A user's signal keeps its own budget and settings, though it bears a built-in one's name."""

import dataclasses

import numpy as np
import pytest

import trace_jax
from helpers import TINY, curve, dense_model, dense_task, task_of
from torch_models import tiny
from trace_analysis import Cost, Signal
from trace_experiments import train
from trace_jax import TraceError, trees

pytestmark = pytest.mark.usefixtures("undrawn")


@dataclasses.dataclass(frozen=True)
class Own:
    """A preset, a budget or an optimiser sets each of these for a built-in signal."""

    examples: int = 500
    tolerance: float = 7.0
    beta_1: float = 0.25


def settings_read(model, variables, batch, settings, key):
    return dataclasses.asdict(settings)


def budget(model, settings):
    """Enough for 9.5 examples of 5 tokens."""
    return Cost(budget=47.5 * trees.count(model.init(None)["params"]))


def budgeted(task):
    return Signal("curvature", settings_read, settings=Own(), jit=False, cost=budget)


def curvature(task):
    return Signal("curvature", settings_read, settings=Own(), jit=False)


def sharpness(task):
    return Signal("sharpness", settings_read, settings=Own(), jit=False)


def measured_with(folder, signal):
    return Own(*(curve(folder, signal=signal, metric=name)[0] for name in vars(Own())))


def test_a_budget_is_honoured(tmp_path, cli):
    network, saved = tiny("gpt2"), tmp_path / "saved" / "step0"
    network.save_pretrained(saved)
    ids = np.random.default_rng(0).integers(network.config.vocab_size, size=(40, 6))
    model, task = trace_jax.from_pretrained(saved), task_of(ids[:, :-1], ids[:, 1:])
    train(model, task, tmp_path / "trained", 1, signals=[budgeted], batch_size=4)
    assert measured_with(tmp_path / "trained", "curvature") == Own(examples=10)
    np.save(tmp_path / "ids.npy", ids)
    given = f"--checkpoints={saved.parent}", f"--corpus={tmp_path}/ids.npy"
    status, _, said = cli("run", *given, f"--signals={__file__}:budgeted", f"--out={tmp_path}/run")
    assert status == 0, said
    assert measured_with(tmp_path / "run", "curvature") == Own(examples=10)


def test_train_keeps_the_built_in_signals_settings_from_them(tmp_path):
    model, task = dense_model(), dense_task()
    train(model, task, tmp_path, 1, signals=[], settings={"curvature.tolerance": 0.5})
    train(model, task, tmp_path, 1, signals=[curvature, sharpness])
    assert measured_with(tmp_path, "curvature") == measured_with(tmp_path, "sharpness") == Own()


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_run_gives_them_no_presets_settings_and_skips_neither(tmp_path, cli, optimiser):
    given = f"--signals={__file__}:curvature,{__file__}:sharpness", f"--optimiser={optimiser}"
    status, _, said = cli("run", *TINY, "--steps=1", *given, f"--out={tmp_path}")
    assert (status, "Skipped" in said) == (0, False), said
    assert measured_with(tmp_path, "curvature") == measured_with(tmp_path, "sharpness") == Own()


def performance(model, variables, batch, context, key):
    return {"loss": 7.0}


def test_a_stage_does_not_put_the_built_in_signal_in_their_place(tmp_path):
    def extend(steps, signals):
        stages = ["performance/loss>=5"]
        train(dense_model(), dense_task(), tmp_path, steps, signals=signals, stages=stages)

    extend(1, [performance])
    with pytest.raises(TraceError, match="your own signal 'performance'"):
        extend(2, ["weights"])
    assert curve(tmp_path, metric="loss") == {0: 7, 1: 7}
    extend(2, ["performance"])
    assert curve(tmp_path)[2] < 5


def test_nor_does_the_stage_of_a_run_that_a_command_extends(tmp_path, cli):
    given = f"--signals={__file__}:performance", "--stages=performance/loss>=5"
    assert cli("run", *TINY, "--steps=1", *given, f"--out={tmp_path}")[0] == 0
    status, _, said = cli("run", "--steps=2", "--signals=weights", f"--out={tmp_path}")
    assert (status, "your own signal 'performance'" in said) == (2, True)
