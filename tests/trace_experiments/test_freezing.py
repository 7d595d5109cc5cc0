import optax
import pytest

from helpers import dense_model, dense_task
from trace_analysis import analyse, open_run
from trace_analysis.findings.records import Delay
from trace_experiments import freeze, train
from trace_jax import TraceError

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:.*more steps")]
STAGE, SGD, FEWER = "performance/loss<=0.5", optax.sgd(0.04), {"performance.examples": 9}


def trained(out, steps=80, model=None):
    how = {"checkpoint_every": 10, "measure_every": 5, "signals": [], "stages": [STAGE]}
    return train(model or dense_model(), dense_task(), out, steps, optimiser=SGD, **how)


def forked(out, model=None, **options):
    how = {"optimiser": SGD, "at": [0], "frozen": ["none"]} | options
    return freeze(model or dense_model(), dense_task(), out, **how).findings


def delays(findings):
    return {(fork.layer, fork.step): fork.stages[STAGE] for fork in findings.plasticity.forks}


def test_a_changed_signal_setting_moves_no_delay(tmp_path):
    trained(tmp_path)
    first = forked(tmp_path, at=[0, 5], frozen=["none", "layer_0"])
    assert delays(first)["none", 0] == Delay(0, False) != delays(first)["layer_0", 0]
    analyse(
        dense_model(),
        dense_task(),
        tmp_path / "checkpoints",
        tmp_path,
        signals=["performance"],
        settings=FEWER,
    )
    changed = open_run(tmp_path).findings
    assert changed.stages != first.stages
    assert changed.plasticity == first.plasticity

    again = forked(tmp_path)
    assert delays(again) == {("none", 0): Delay(0, False)}
    assert again.plasticity.control == changed.stages
    assert "layer_0@0, layer_0@5, none@5 were measured with other settings" in again.cautions[-1]
    back = forked(tmp_path, settings={"performance.examples": 2500})
    assert back.plasticity == first.plasticity


@pytest.mark.parametrize("forks_first", [False, True])
def test_a_run_extended_from_a_step_off_its_grid_has_no_delay(tmp_path, forks_first, monkeypatch):
    monkeypatch.setitem(globals(), "SGD", optax.sgd(0.1))
    on_grid = trained(tmp_path / "whole").findings.stages[STAGE]
    # The stage is complete a step sooner than the grid can show.
    off_grid = on_grid - 1
    trained(tmp_path / "run", off_grid)
    if forks_first:
        trained(tmp_path / "run", on_grid + 7)
        forked(tmp_path / "run")
    assert trained(tmp_path / "run").findings.stages[STAGE] == off_grid
    assert delays(forked(tmp_path / "run")) == {("none", 0): Delay(0, False)}


def test_layers_are_the_models_own_groups(tmp_path):
    def grouped(*leaves):
        return dense_model(groups={"layer": {"body": leaves}})

    trained(tmp_path, model=grouped("layer_0", "head"))
    assert delays(forked(tmp_path, grouped("*"), frozen=None))["body", 0].censored
    with pytest.raises(TraceError, match="stands for other parameters"):
        forked(tmp_path, grouped("head"), frozen=["body"])
    with pytest.raises(TraceError, match="Unknown layer 'head'"):
        forked(tmp_path, grouped("*"), frozen=["head"])
