"""Findings follow the roles that a signal declares, whoever wrote it and whatever its names."""

import dataclasses
import json
import re

import numpy as np
import pytest
import scipy.special

import circuits
from helpers import dense_model, dense_task, findings, weights
from made_up import STEPS, compared, made_up, rise, table, text_of
from trace_analysis import Reading, Signal, analyse, open_run
from trace_analysis.signals import registry
from trace_analysis.signals.display import Metric
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_jax import TraceError, Trajectory

BUILT_IN = ("performance", "heads", "tokens")
METRICS = [
    Metric("slips", role="loss", meaning="how often it slips", gain="It slips less", compare=True),
    Metric("luck", role="baseline", of="slips", meaning="a coin"),
    Metric("to_*", role="attention", title="look at the *", head_kind="carry head"),
    Metric("even_*", role="baseline", of="to_*", meaning="a blank stare"),
    Metric("harm", role="ablation"),
    Metric("tidiness", role="internal", meaning="how tidy it is"),
]
FLAT = np.zeros(len(STEPS))
CURVES = {
    "slips": 2 - rise(405, 1.5),
    "luck": FLAT + 2,
    "to_carry:L0H0": FLAT + 0.1,
    "to_carry:L0H1": 0.1 + rise(405, 0.7),
    "to_carry:L1H0": 0.1 + rise(405, 0.3),  # which even attention nearly matches
    "to_carry:L1H1": FLAT + 0.1,
    "even_carry:L0H1": FLAT + 0.1,
    "even_carry:L1H0": FLAT + 0.3,
    "harm:bottom": FLAT + 0.01,
    "harm:middle": rise(405),
    "harm:top": FLAT + 0.01,
    "tidiness": rise(405) + STEPS / 1000,
}


def test_a_users_signal_is_explained_by_its_roles(tmp_path, undrawn):
    found = open_run(made_up(tmp_path, 0, CURVES, metrics=METRICS)).findings
    (explained,), (phase,) = found.explanations, found.phases
    assert (found.loss.title, explained.moment.key.metric) == ("Slips", "slips")
    assert explained.moment.before < 405 < explained.moment.after
    assert [(x.part, x.role) for x in explained.heads if x.role] == [("L0H1", "to_carry")]
    assert [block.part for block in explained.blocks if block.needed] == ["middle"]
    assert {x.key.metric: x.subject for x in phase.evidence} == {
        "slips": "outputs",
        "to_carry": "inside",
        "harm": "needs",
        "tidiness": "inside",
    }
    assert [(x.name, round(x.value)) for x in phase.evidence[0].baselines] == [("a coin", 2)]


def test_the_report_uses_a_users_titles_and_meanings(tmp_path, undrawn):
    runs = [made_up(tmp_path / str(seed), seed, CURVES, metrics=METRICS) for seed in range(2)]
    text = text_of(runs[0] / "report.html")
    assert "It slips less, as a carry head forms" in text
    assert "head L0H1 became a carry head (look at the carry 0.1" in text
    assert "This measure is how often it slips." in text
    assert "Your signals" not in text
    compared(tmp_path, runs)
    (row,) = table(tmp_path / "out", "validation-performance")
    assert float(row["slips"]) == pytest.approx(0.5, abs=0.001)


def test_roles_change_the_findings_of_stored_results_and_no_key(tmp_path, undrawn):
    def replayed(metrics):
        run = StoredRun(RunFolder(made_up(tmp_path, 0, CURVES, metrics=metrics)))
        return run.keys, run.records("mine"), open_run(tmp_path).findings

    (*stored, plain), (*kept, declared) = replayed(()), replayed(METRICS)
    assert kept == stored
    assert {found.subject for found in plain.phases[0].evidence} == {"own"}
    assert (plain.loss, plain.explanations) == (None, ())
    assert len(declared.explanations) == 1


def test_only_a_loss_below_its_floor_is_a_leak(tmp_path, undrawn):
    def cautions(role):
        metrics = [METRICS[0], Metric("luck", role=role, of="slips")]
        curves = {name: CURVES[name] for name in ("slips", "luck")}
        return open_run(made_up(tmp_path, 0, curves, metrics=metrics)).findings.cautions

    assert cautions("baseline") == ()
    assert "seeing its targets" in cautions("floor")[0]


def analysed(folder, readings, metrics, beside=(), steps=range(3)):
    """The findings of a signal whose `readings` are a function of the step."""

    def measure(model, variables, batch, context, key):
        return readings(int(variables["params"]["step"]))

    def load(step):
        return {"params": weights(0)["params"] | {"step": np.float32(step)}}

    signals = [Signal("mine", measure, jit=False, metrics=metrics), *beside]
    analyse(dense_model(), dense_task(), Trajectory(steps, load), folder, signals=signals)
    return open_run(folder).findings


FLOORED = [Metric("nll", role="loss"), Metric("best", role="floor", of="nll")]


@pytest.mark.parametrize(("error", "beside"), [(None, []), (0.01, ["performance"])])
def test_any_loss_below_its_floor_is_a_leak(tmp_path, undrawn, error, beside):
    def readings(step):
        return [Reading("nll", 2 - 0.9 * step, error), Reading("best", 1.0)]

    (caution,) = analysed(tmp_path, readings, FLOORED, beside).cautions
    assert re.match("Nll is below its floor.*seeing its targets", caution)
    assert ("no standard error" in caution) == (error is None)


@pytest.mark.parametrize("place", [{"split": "train"}, {"labels": ["easy"]}, {"stderr": 0.2}])
def test_memorising_an_easy_label_and_chance_are_no_leaks(tmp_path, undrawn, place):
    readings = [Reading("nll", 0.5, **place), Reading("best", 1.0)]
    assert analysed(tmp_path, lambda step: readings, FLOORED).cautions == ()


@pytest.mark.parametrize(("losses", "step"), [((3, 1, 2), 1), ((-1, -2, -3), None)])
def test_a_loss_with_no_error_is_seen_to_rise_again(tmp_path, undrawn, losses, step):
    lowest = analysed(tmp_path, lambda at: {"nll": losses[at]}, FLOORED[:1]).loss.lowest
    assert (lowest and lowest.step) == step


@pytest.mark.parametrize("error", [None, np.nan])
def test_a_reliance_with_no_error_names_the_feeder(tmp_path, undrawn, error):
    heads = ["L0H0", "L1H0"]
    axes = {"dims": ("ablated", "head"), "coords": {"ablated": heads, "head": heads}}

    def readings(step):
        late = float(step >= 10)
        return [
            Reading("nll", 2 - late),
            Reading("look", np.array([0.1, 0.1 + 0.8 * late]), labels=heads),
            Reading("fall", np.array([[0, 0.7], [0, 0]]), error, **axes),
        ]

    metrics = [Metric("look", role="attention"), Metric("fall", role="reliance", of="look")]
    (explained,) = analysed(tmp_path, readings, [FLOORED[0], *metrics], (), range(20)).explanations
    assert explained.heads[0].fed_by == ("L0H0",)


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        (Metric("rigth", role="score"), "the Metric 'rigth'"),
        (Metric("acc_*"), "the Metric 'acc_*'"),
        (Metric("coin", role="baseline", of="rigth"), "that 'coin' is of 'rigth'"),
    ],
)
def test_a_declared_name_that_fits_no_reading_gets_a_caution(tmp_path, undrawn, metric, said):
    (caution,) = analysed(tmp_path, lambda step: {"right": 1, "coin": 0.5}, [metric]).cautions
    assert f"mine declares {said}" in caution
    assert "It gives: right, coin." in caution


def test_a_star_is_filled_in_every_text(tmp_path, undrawn):
    metrics = [
        Metric("acc_*", role="score", gain="It learns *", meaning="the share of * that is right"),
        Metric("base_*", role="baseline", of="acc_*", meaning="chance on *"),
        Metric("area", role="internal", meaning="width * height"),
    ]
    curves = {"acc_long_sums": rise(405), "base_long_sums": FLAT, "area": rise(405) + STEPS / 1000}
    text = text_of(made_up(tmp_path, 0, curves, metrics=metrics) / "report.html")
    for said in ("It learns long sums", "of long sums that", "on long sums,", "width * height"):
        assert said in text


def test_a_headline_names_its_layer(tmp_path, undrawn):
    readings = [Reading("probe", 0.25, layer="low"), Reading("probe", 0.75, layer="high")]
    analysed(tmp_path, lambda step: readings, [Metric("probe", role="accuracy")])
    assert "Probe (layer high) ends at 0.75" in text_of(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (lambda step: ([0, 10**6], [0]), "coords of 'example' must be whole numbers from 0 to"),
        (lambda step: ([-1, 0], [0]), "coords of 'example' must be"),
        (lambda step: (["a", "b"], [0]), "coords of 'example' must be"),
        (lambda step: ([0, 1], [999]), "coords of 'column' must be"),
        (lambda step: ([step, step + 1], [0]), "with the same coords"),
    ],
)
def test_token_losses_must_be_of_fixed_tokens_of_the_split(tmp_path, undrawn, coords, message):
    def readings(step):
        axes = dict(zip(("example", "column"), coords(step), strict=True))
        return [Reading("each", np.ones((2, 1)), dims=list(axes), coords=axes)]

    with pytest.raises(TraceError, match=message):
        analysed(tmp_path, readings, [Metric("each", role="token_losses")])


def test_a_users_curvature_and_dimension_cross(tmp_path, undrawn):
    metrics = [Metric("bend", role="curvature"), Metric("room", role="dimension")]
    made_up(tmp_path, 0, {"room": STEPS / 10, "bend": 9 - STEPS / 100}, metrics=metrics)
    assert open_run(tmp_path).findings.crossing.step == pytest.approx(400, abs=0.1)


def hidden(name):
    return name and f"zz{name}zz"


def disguised(signal):
    """A built-in signal as a user's, with every name changed."""

    def measure(*arguments):
        readings = signal.measure(*arguments)
        return [dataclasses.replace(x, metric=hidden(x.metric)) for x in readings]

    plots = [
        dataclasses.replace(
            plot,
            metrics=list(map(hidden, plot.metrics)),
            references={hidden(name): hidden(own) for name, own in plot.references.items()},
        )
        for plot in signal.plots
    ]
    return Signal(
        hidden(signal.name),
        measure,
        settings=signal.settings,
        prepare=signal.prepare,
        vectorise=signal.vectorise,
        plots=plots,
        watch=[dataclasses.replace(x, metric=hidden(x.metric)) for x in signal.watch],
        metrics=[
            dataclasses.replace(x, name=hidden(x.name), of=hidden(x.of)) for x in signal.metrics
        ],
    )


def without_metrics(signal):
    """As a folder of format 1 or 2 declares it."""
    return dataclasses.replace(signal, metrics=())


def test_built_in_signals_owe_nothing_to_their_names(tmp_path, undrawn):
    def forming(step):
        return circuits.weights(induction=0.3 * scipy.special.expit((step - 105) / 5))

    def told(folder, change):
        task, saved = circuits.task(), Trajectory(range(0, 190, 10), forming)
        signals = [change(registry.find(name)(task)) for name in BUILT_IN]
        page = analyse(circuits.model(), task, saved, tmp_path / folder, signals=signals)
        story = re.search("Outcome.*?Landmarks in no phase|Outcome.*?What had no", text_of(page))
        text, numbers = json.dumps(findings(tmp_path / folder)).replace("zz", ""), []
        records = json.loads(text, parse_float=lambda number: numbers.append(float(number)))
        # A built-in signal also declares what only other tasks give, and only a user is told so.
        records["cautions"] = [x for x in records["cautions"] if "declares the Metric" not in x]
        return records, numbers, story[0].lower().replace("zz", "")

    records, numbers, story = told("ours", lambda signal: signal)
    assert "an induction head forms" in story
    assert "fed by l0h1" in story
    assert told("ours", without_metrics) == (records, numbers, story)
    # A user's signal is compiled in another way, and so rounds differently.
    assert told("theirs", disguised) == (records, pytest.approx(numbers, rel=1e-3, abs=1e-5), story)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("x", {"role": "acuracy"}, "Did you mean 'accuracy'"),
        ("x", {"role": "baseline"}, "Give `of`"),
        ("x", {"role": "loss", "of": "y"}, "Give `of`"),
        ("x", {"role": "baseline", "of": "*"}, r"one \* in its name"),
        ("*/*", {}, r"one \* in its name"),
    ],
)
def test_a_metric_that_cannot_be_used_is_refused(name, fields, message):
    with pytest.raises(TraceError, match=message):
        Metric(name, **fields)


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"dims": ("row", "column")}, r"needs dims=\('example', 'column'\)"),
        ({"dims": ("example", "column"), "split": "train"}, "for the split 'val'"),
    ],
)
def test_an_array_that_does_not_fit_its_role_is_refused(tmp_path, undrawn, reading, message):
    def measure(model, variables, batch, context, key):
        coords = dict.fromkeys(reading["dims"], (0, 1))
        return [Reading("each", np.ones((2, 2)), coords=coords, **reading)]

    signal = Signal("mine", measure, jit=False, metrics=[Metric("each", role="token_losses")])
    saved = Trajectory([0], lambda step: circuits.weights())
    with pytest.raises(TraceError, match=message):
        analyse(circuits.model(), circuits.task(), saved, tmp_path, signals=[signal])
