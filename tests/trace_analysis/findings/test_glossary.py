"""Findings follow the roles that a signal declares, whoever wrote it and whatever its names."""

import dataclasses
import json
import re

import numpy as np
import pytest
import scipy.special

import circuits
from helpers import findings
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
