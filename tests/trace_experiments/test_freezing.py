import inspect
import json
import re

import optax
import pytest

import trace_jax
from helpers import dense_model, dense_task, digests, two_layer_init, two_layers
from trace_analysis import analyse, open_run
from trace_analysis.findings.records import Delay
from trace_experiments import freeze, train
from trace_jax import TraceError
from trace_jax.checkpoints.read import stamp
from trace_launch.flags import COMMANDS

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:.*more steps")]
STAGE, SGD, FEWER = "performance/loss<=0.5", optax.sgd(0.04), {"performance.examples": 9}


def trained(out, steps=80, model=None):
    how = {"checkpoint_every": 10, "measure_every": 5, "signals": [], "stages": [STAGE]}
    return train(model or dense_model(), dense_task(), out, steps, optimiser=SGD, **how)


def forked(out, model=None, **options):
    how = {"optimiser": SGD, "at": [0], "frozen": ["none"], "replicates": 1} | options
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
    with pytest.raises(TraceError, match=r"Unknown layer, .* 'layer_0'"):
        forked(tmp_path, grouped("*"), frozen=["layer_0"])


def with_a_spare(key):
    return two_layer_init(key) | {"spare": two_layer_init(key)["head"]}


def noisy_run(out):
    model = trace_jax.from_function(two_layers, with_a_spare)
    how = {"checkpoint_every": 50, "measure_every": 2, "signals": [], "stages": [STAGE]}
    train(model, dense_task(), out, 150, optimiser=SGD, batch_size=2, **how)
    return model


@pytest.mark.parametrize("together", [1, 3])
def test_a_parameter_that_is_never_read_is_no_delay_and_a_needed_one_is(tmp_path, together, capsys):
    model = noisy_run(tmp_path)
    how = {"at": [2], "frozen": ["spare", "layer_0", "none", "head"], "together": together}
    found = forked(tmp_path, model, replicates=3, max_delay=20, **how)
    assert "Forks to train: 12, and twins: 3." in capsys.readouterr().err
    effects = {effect.layer: effect for effect in found.plasticity.effects}
    for unread in (effects["spare"], effects["none"]):
        assert (unread.delay, unread.low, unread.high, unread.verdict) == (0, -2, 2, "no_effect")
    assert effects["layer_0"].verdict == "delayed"
    assert effects["layer_0"].low > found.plasticity.tolerance
    # The order of the batches alone moves the stage, so pairing is what gave those zeros.
    twins = sorted((tmp_path / "forks" / "twins").iterdir())
    assert len({json.loads((twin / "progress.json").read_text())["step"] for twin in twins}) > 1
    assert re.search("was delayed [^<]*with layer_0 frozen", (tmp_path / "report.html").read_text())

    (axes,) = open_run(tmp_path).figure("the-stages-in-each-fork-and-its-twin").axes
    twin, head, layer_0, none, spare, threshold = (line.get_ydata() for line in axes.get_lines())
    assert list(twin) == list(none) == list(spare) and list(threshold) == [0.5, 0.5]
    assert twin[0] == head[0] == layer_0[0] and layer_0[len(twin) - 1] > twin[-1]

    before = stamp(tmp_path / "forks" / "twins")
    assert forked(tmp_path, model, replicates=3, max_delay=20, **how) == found
    assert stamp(tmp_path / "forks" / "twins") == before


def test_the_default_replicates_give_both_verdicts(tmp_path):
    model, how = noisy_run(tmp_path), {"at": [2], "frozen": ["spare", "layer_0"], "max_delay": 20}
    run = freeze(model, dense_task(), tmp_path, optimiser=SGD, **how)
    verdicts = {effect.layer: effect.verdict for effect in run.findings.plasticity.effects}
    assert verdicts == {"spare": "no_effect", "layer_0": "delayed"}


def test_the_command_has_the_librarys_default_replicates():
    default = inspect.signature(freeze).parameters["replicates"].default
    (flag,) = (flag for flag in COMMANDS["freeze"].flags if flag.name == "replicates")
    assert flag.like == default >= 8


def test_one_replicate_is_called_untested(tmp_path):
    trained(tmp_path)
    (effect,) = forked(tmp_path, frozen=["layer_0"]).plasticity.effects
    assert (effect.verdict, effect.low, effect.high) == ("unresolved", None, None)
    page = (tmp_path / "report.html").read_text()
    assert "Untested" in page and "was delayed" not in page


def test_a_fork_that_began_under_another_program_starts_again_with_a_new_twin(tmp_path):
    for name in ("moved", "fresh"):
        trained(tmp_path / name)
    forked(tmp_path / "moved", frozen=["layer_0"], max_delay=1)
    how = {"frozen": ["layer_0", "head"], "together": 2}
    assert (
        forked(tmp_path / "moved", **how).plasticity == forked(tmp_path / "fresh", **how).plasticity
    )
    moved, fresh = (tmp_path / name / "forks" / "layer_0@0" for name in ("moved", "fresh"))
    assert digests(moved / "states") == digests(fresh / "states")
    assert (
        len({json.loads((fork / "run.json").read_text())["twin"] for fork in (moved, fresh)}) == 1
    )
