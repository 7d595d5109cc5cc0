"""A user's signal declares what it reads and costs, and is treated as a built-in one is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import (
    LABELS,
    POINTS,
    curve,
    dense_model,
    dense_task,
    measured,
    read_rows,
    task_of,
    value,
    weights,
)
from torch_models import tiny
from trace_analysis import Metric, Monitor, Plot, Reading, Signal, analyse, open_run
from trace_analysis.selection import select
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Cost
from trace_data import Split
from trace_jax import TraceError, Trajectory

pytestmark = pytest.mark.usefixtures("undrawn")


def replay(folder, signals, steps=(0,), **options):
    saved = Trajectory(steps, weights)
    analyse(dense_model(), dense_task(), saved, folder, signals=signals, **options)


def one(model, variables, batch, context, key):
    return {"one": 1}


@dataclasses.dataclass(frozen=True)
class Sizes:
    examples: int = 500
    side: int = 2000


def test_a_signal_may_bear_any_built_in_name_but_not_beside_that_one(tmp_path):
    replay(tmp_path, [Signal(name, one, jit=False) for name in registry.BUILT_IN])
    assert {row["signal"] for row in read_rows(tmp_path, metric="one")} == set(registry.BUILT_IN)
    with pytest.raises(TraceError, match="Two of the signals are named 'performance'"):
        replay(tmp_path, ["performance", Signal("performance", one)])
    with pytest.raises(TraceError, match="Two of the signals are named 'x'"):
        replay(tmp_path, [Signal("x", one, data=np.full(2, n)) for n in (1, 2)])


def test_a_signal_draws_batches_from_data_of_its_own():
    def loss(model, variables, batch, context, key):
        total, weight = model.loss(variables, batch)
        return {"loss": total / weight}

    def prepare(study, settings):
        return study.batch(study.data["flipped"], 100), None

    data = {"flipped": Split(POINTS[:5], 1 - LABELS[:5])}
    signal = Signal("skill", loss, prepare=prepare, data=data)
    rows, _ = measured(dense_model(), dense_task(), weights(0), signal)
    params = weights(0)["params"]
    logits = np.tanh(POINTS[:5] @ params["layer_0"]) @ params["head"]
    expected = np.mean(np.logaddexp(*logits.T) - logits[np.arange(5), 1 - LABELS[:5]])
    assert rows["skill/loss"].value == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("jit", [True, False])
def test_a_signal_that_needs_states_gets_those_at_its_points(jit):
    def means(model, variables, states, context, key):
        return {split: layers["hidden"].mean() for split, layers in states.items()}

    def prepare(study, settings):
        return {split: study.points(split, 48) for split in ("val", "train")}, None

    signal = Signal("mean", means, prepare=prepare, needs_states=True, jit=jit)
    rows, _ = measured(dense_model(), dense_task(), weights(0), signal)
    hidden = np.tanh(POINTS @ weights(0)["params"]["layer_0"])
    found = [rows[f"mean/{split}"].value for split in ("train", "val")]
    assert found == pytest.approx([hidden[:48].mean(), hidden[48:].mean()], abs=1e-6)
    with pytest.raises(TraceError, match=r"study\.points"):
        measured(dense_model(), dense_task(), weights(0), Signal("x", means, needs_states=True))


def test_what_was_measured_from_a_start_that_is_gone_outlasts_a_nearer_previous_step(tmp_path):
    def changes(model, variables, batch, context, key):
        earlier, head = variables["earlier"], variables["params"]["head"]
        for name, then in (("drift", earlier.start), ("stride", earlier.previous)):
            change = head - then["head"] if then else np.nan * head
            yield Reading(name, change[0, 0])
            yield Reading(f"{name}_of_row", change[0], dims=["class"])

    def head(step):
        return weights(step)["params"]["head"][0]

    reads = {"drift": "start", "stride": "previous"}
    signals = [Signal("mine", changes, jit=False, needs_earlier=reads)]
    replay(tmp_path, signals, [0, 10, 30])
    replay(tmp_path, signals, [10, 20, 30])
    run = open_run(tmp_path)
    for metric, then in (("drift", 0), ("stride", 20)):
        expected = head(30) - head(then)
        assert curve(tmp_path, metric=metric)[30] == pytest.approx(expected[0])
        np.testing.assert_allclose(run.array("mine", f"{metric}_of_row").sel(step=30), expected)


def test_a_wrong_second_derivative_is_refused_for_a_signal_that_needs_the_hessian():
    cube = jax.custom_vjp(lambda w: w**3)
    cube.defvjp(lambda w: (w**3, w), lambda w, g: (g * jax.lax.stop_gradient(3 * w**2),))
    model = trace_jax.from_function(lambda w, x: x @ cube(w))
    variables = {"params": weights(0)["params"]["layer_0"]}
    with pytest.raises(TraceError, match="second derivative is wrong"):
        measured(model, dense_task(), variables, Signal("mine", one, needs_hessian=True))


def test_leaner_settings_are_tried_until_one_fits_unless_the_user_gave_them(tmp_path, monkeypatch):
    def hungry(model, variables, batch, settings, key):
        matrix = jnp.sin(jnp.arange(settings.side**2.0) * variables["params"]["head"][0, 0])
        return {"side": settings.side + 0 * jnp.sort(matrix)[1]}

    # In float32, these squares take 15.3, 13.8, 0.04 and 0.0004 MiB.
    cost = Cost(leaner=[{"side": 1900}, {"side": 100}, {"side": 10}])
    signals = [Signal("hungry", hungry, settings=Sizes(), cost=cost)]
    monkeypatch.setenv("TRACE_JAX_MEMORY_GIB", str(8 / 1024))
    with pytest.raises(TraceError, match="'hungry' needs"):
        replay(tmp_path, signals, settings={"hungry.side": 2000})
    with pytest.warns(UserWarning, match=r"hungry\.side=100 was chosen"):
        replay(tmp_path, signals)
    assert value(tmp_path, metric="side") == 100


def test_a_budget_lowers_the_examples_of_a_language_model(tmp_path, capsys):
    def read(model, variables, batch, context, key):
        return {"tokens": batch.real.sum()}

    def prepare(study, settings):
        return study.batch("val", settings.examples), None

    network = tiny("gpt2")
    network.save_pretrained(tmp_path / "model")
    model = trace_jax.from_pretrained(tmp_path / "model")
    ids = np.random.default_rng(0).integers(network.config.vocab_size, size=(40, 6))
    task, saved = task_of(ids[:, :-1], ids[:, 1:]), Trajectory([0], lambda _: model.init(None))
    # Enough for 9.5 examples of 5 tokens. A built-in signal of this name has a budget of its own.
    cost = Cost(budget=47.5 * network.num_parameters())
    signal = Signal("heads", read, settings=Sizes(), prepare=prepare, cost=cost)
    analyse(model, task, saved, tmp_path / "saved", signals=[signal])
    assert value(tmp_path / "saved", metric="tokens") == 50
    assert "heads: 50 tokens; roughly" in capsys.readouterr().err
    with Monitor(model, task, tmp_path / "live", signals=[signal]) as monitor:
        assert monitor.measure(0, network.state_dict()) == {"heads/tokens": 50}
    (given,) = select(task, [signal], {"heads.examples": 30}, model).signals
    (unlimited,) = select(task, [dataclasses.replace(signal, cost=None)], {}, model).signals
    assert (given.settings.examples, unlimited.settings.examples) == (30, 500)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metrics": Metric("one")}, "metrics of 'x' must be a list of trace_analysis.Metric"),
        ({"metrics": (Metric(name) for name in ["one"])}, "must be a list.*generator"),
        ({"plots": Plot("One", ["one"])}, "plots of 'x' must be a list"),
        ({"stages": "one"}, "stages of 'x' must be a list"),
        ({"needs_earlier": True}, "must map metrics to 'start' or 'previous', as in"),
        ({"needs_earlier": "start"}, "must map metrics to 'start' or 'previous', as in"),
        ({"cost": {"passes": 3}}, "cost of 'x' must be a trace_analysis.Cost"),
        ({"cost": 3}, "cost of 'x' must be a trace_analysis.Cost"),
        ({"cost": lambda model, settings: 3}, "cost of 'x' must be a trace_analysis.Cost"),
        ({"prepare": lambda study, _: (study.batch(POINTS, 2), None)}, "or a trace_data.Split"),
    ],
)
def test_a_declaration_of_the_wrong_kind_is_refused(tmp_path, fields, message):
    with pytest.raises(TraceError, match=message):
        replay(tmp_path, [Signal("x", one, jit=False, **fields)])


@pytest.mark.parametrize("fields", [{"leaner": {"side": 2}}, {"counts": "side"}, {"on_text": 3}])
def test_a_cost_of_the_wrong_kind_is_refused(fields):
    with pytest.raises(TraceError, match=f"The {next(iter(fields))} of a Cost must"):
        Cost(**fields)
