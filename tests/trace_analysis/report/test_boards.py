"""The first screen, for skills and measures of the inside whose curves are planted."""

import dataclasses
import re

import numpy as np
import pytest
import scipy.special

from helpers import findings
from made_up import logged, loss_curve, table, text_of
from planted_skills import around, branched, of_margins
from trace_analysis import Metric, Reading, Signal, Watch, analyse, compare, open_run
from trace_analysis.findings.differences import differences, facts_of
from trace_analysis.report.document import Board
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_data import skill_task
from trace_jax import Trajectory, from_function

STEPS = np.arange(0, 240, 10)


def rise(at, width=3):
    return scipy.special.expit((STEPS - at) / width)


EARLY, SLOW = 4 * rise(55) - 2, np.clip((STEPS - 120) / 85, -1, 1)
HEADS = {
    "L0H0": 0.05 + 0.6 * rise(55),
    "L0H1": 0.05 + 0.6 * rise(125),
    "L1H0": 0.05 + 0.1 * rise(125),  # too little to matter
    "L1H1": 0.05 + 0.8 * rise(225, 1),  # after both
}
NOISE = np.resize([-1, 1, 0, 1, -1], len(STEPS))  # large at any two steps, and as large at others


def inside():
    margins = around(EARLY)[:, 0]

    def measure(model, variables, batch, context, key):
        at = int(np.abs(margins - float(variables["params"][0, 0])).argmin())
        heads, layers = np.array([curve[at] for curve in HEADS.values()]), STEPS[[at]] / 100
        return [
            Reading("looks", heads, 0 * heads + 0.01, labels=tuple(HEADS)),
            Reading("moved", layers, labels=("layer_0",)),
            Reading("shaky", 3 + NOISE[at], 0.01),
        ]

    names = "looks", "moved", "shaky"
    metrics = [Metric(x, role="attention" if x == "looks" else "internal") for x in names]
    watch = [Watch(name.capitalize(), name) for name in names]
    return Signal("mine", measure, jit=False, metrics=metrics, watch=watch)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    margins = {
        "early": around(EARLY),
        "flat": around(0 * SLOW, seed=1),
        "slow": around(SLOW, seed=2),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        return of_margins(tmp_path_factory.mktemp("boards"), margins, signals=["skills", inside()])


def boards(run):
    found = (block for block in run._document.answers if isinstance(block, Board))
    return {board.title: {tile.question: tile for tile in board.tiles} for board in found}


def test_a_head_goes_with_the_skill_that_changed_when_it_did(run):
    slow = run.findings.skills[2].overall.timing
    assert slow.tenth < 55 < 125 < slow.nine_tenths < 225
    found = findings(run.path)["inside"]
    assert [(x["skill"], x["label"]) for x in found] == [("early", "L0H0"), ("slow", "L0H1")]
    ends = HEADS["L0H1"][np.searchsorted(STEPS, [slow.tenth, slow.nine_tenths])]
    assert [found[1][name] for name in ("start", "end")] == pytest.approx(ends)
    assert found[1]["half"] == pytest.approx(125, abs=0.1)


def test_only_skills_that_changed_have_boards_and_only_the_questions_that_were_asked(run):
    told = boards(run)
    assert list(told) == ["early", "slow"]
    assert all(list(tiles) == ["When", "What changed inside"] for tiles in told.values())
    assert told["slow"]["What changed inside"].claims[0].text.startswith("Looks in L0H1 rose from")
    text = text_of(run.report)
    assert "flat: accuracy went from" in text and "trace_experiments.explain(" in text
    assert (text.count("L0H0 is head 0 of layer 0"), text.count("only coincides")) == (1, 1)


def test_the_timeline_for_papers_has_each_half_way_point(run):
    (axes,) = run.figure("when").axes
    dots = [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "o"]
    halves = [run.findings.skills[at].overall.timing.half for at in (0, 2)]
    assert dots == [[[half, row]] for row, half in enumerate(halves)]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["early", "slow"]


def trainer_log(rate):
    steps = np.arange(1, 301)
    rates = rate * np.minimum(steps / 30, 1)
    return {"loss": loss_curve(300), "epoch": steps / 100, "learning_rate": rates}


def test_a_logs_timeline_marks_the_warm_up_the_epochs_and_a_resume(tmp_path):
    logged(tmp_path, trainer_log(1e-3), resumes=(151,))
    lead = open_run(tmp_path / "logged")._document.lead
    marks = [(one.cause, one.step) for one in lead.chart.time.occasions]
    assert marks == [("schedule", 30), ("epoch", 101), ("resume", 151), ("epoch", 201)]
    assert "Training is resumed at step 151." in lead.caption


def test_several_logs_say_what_differs(tmp_path):
    logged(tmp_path, trainer_log(1e-3), trainer_log(3e-4))
    endings = open_run(tmp_path / "logged")._document.answers[-2]
    assert list(endings.header[:4]) == [
        "run",
        "highest learning rate",
        "last step",
        "last training loss",
    ]
    assert [row[1] for row in endings.rows] == ["0.001", "0.0003"]


def test_a_loss_that_the_trainer_logged_as_0_is_undefined_and_many_epochs_keep_their_digits(
    tmp_path,
):
    steps, facts = np.arange(1, 101), []
    for epochs, loss in ((120, loss_curve(100)), (124, np.where(steps < 60, loss_curve(100), 0))):
        logged(tmp_path / str(epochs), {"loss": loss, "epoch": steps * epochs / 100})
        facts += facts_of([StoredRun(RunFolder.at(tmp_path / str(epochs) / "logged"))])
    assert differences(facts) == [
        {"epochs": "120", "last logged loss": f"{loss_curve(100)[-1]:.3g}"},
        {"epochs": "124", "last logged loss": "undefined"},
    ]


def test_a_comparison_has_the_loss_and_each_runs_timing(tmp_path, undrawn):
    runs = [
        of_margins(tmp_path / name, {"skill": around(curve)}, signals=["skills", "performance"])
        for name, curve in (("a", EARLY), ("b", SLOW))
    ]
    page = compare(runs, tmp_path / "both")
    losses = [float(x.array("performance", "loss").sel(split="val")[-1]) for x in runs]
    assert [float(row["loss"]) for row in table(page.parent, "answer-perf")] == pytest.approx(
        losses
    )
    assert "When it changed" in text_of(page)


def first_screen(folder):
    return text_of(open_run(folder).report).partition("Go to…")[0]


def test_a_log_that_gains_and_collapses_is_told_and_timed_in_both_moves(tmp_path):
    steps = np.arange(1, 101)
    accuracy = 0.25 + 0.6 * scipy.special.expit(steps - 25) - 0.55 * scipy.special.expit(steps - 75)
    accuracy += np.random.default_rng(0).normal(0, 0.003, 100)
    found, _ = logged(tmp_path, {"loss": loss_curve(100), "eval_accuracy": accuracy})
    (timed,) = (one for one in found.timings if one.key.metric == "eval_accuracy")
    assert [leg.half for leg in timed.legs] == pytest.approx([25, 75], abs=0.5)
    told = "\n".join(open_run(tmp_path / "logged")._document.opening_lines())
    assert "then got worse\n  Validation accuracy around step 25 and then 75." in told
    assert "Improved\n  Training loss around" in told and re.search(
        r"to 0.8[45].* It then fell to 0.(29|3)", told
    )


def test_a_logged_metric_that_is_better_neither_way_is_told_if_it_changed(tmp_path):
    steps, noise = np.arange(1, 101), np.random.default_rng(0).normal(0, 0.003, 100)
    own = {"toxicity": 0.05 + 0.3 * (steps > 60) + noise, "refusals": 0.3 + noise}
    logged(tmp_path, {"loss": loss_curve(100), "grad_norm": loss_curve(100), **own})
    (told,) = open_run(tmp_path / "logged")._document.opening["Also changed"]
    assert told.text.startswith("toxicity rose") and "interval: 60 to 61" in told.text


def test_examples_that_flip_both_ways_are_counted_beside_a_level_accuracy(tmp_path, undrawn):
    of_margins(
        tmp_path, {"mixed": np.outer(EARLY, [1, 1, -1, -1] * 6), "flat": around(0 * SLOW + 2)}
    )
    text = first_screen(tmp_path)
    assert "12 became right and 12 became wrong" in text and text.count("became right") == 1


def test_a_comparison_says_which_skills_went_differently(tmp_path, undrawn):
    runs = [
        of_margins(tmp_path / name, {"habit": habit, "same": around(EARLY)})
        for name, habit in (("a", around(SLOW)), ("b", around(-SLOW, seed=1)))
    ]
    text = text_of(compare(runs, tmp_path / "both"))
    assert "habit: gained in a; lost in b." in text and "same: gained in" not in text


def test_runs_are_compared_on_held_out_data_and_one_that_failed_says_so(tmp_path):
    healthy = {"loss": loss_curve(100), "eval_loss": loss_curve(100, 1)}
    failed = {name: np.where(np.arange(100) < 59, x, np.nan) for name, x in healthy.items()}
    logged(tmp_path, healthy, failed)
    rows = open_run(tmp_path / "logged")._document.lead.chart.rows
    assert set(rows) == {"Validation loss: run 0", "Validation loss: run 1 (NaN from step 60)"}


def test_a_folder_whose_skills_cancel_gives_way_to_them(tmp_path, undrawn):
    margins = {
        "up": around(EARLY),
        "down": around(-4 * rise(25) + 2, seed=1),
        "still": around(0 * SLOW),
    }
    run = of_margins(tmp_path, margins, groups=dict.fromkeys(margins, "suite"))
    assert list(boards(run)) == run._document.lead.chart.rows == ["down", "up"]
    text = first_screen(tmp_path)
    assert "hides what its own skills did" in text and "then gained" not in text
    assert "mostly between steps 20 and 30" in text


def test_a_measure_that_steps_out_for_one_checkpoint_did_not_move_with_the_skill(tmp_path, undrawn):
    margins = around([-2, -2, 2, 2, 2])

    def signal(name, values):
        def measure(model, variables, batch, context, key):
            at = int(np.abs(margins[:, 0] - float(variables["params"][0, 0])).argmin())
            return [Reading(name, values[at], 0.05)]

        return Signal(name, measure, jit=False, metrics=[Metric(name, role="internal")])

    signals = [
        "skills",
        signal("zigzag", [7, 6.7, 7.7, 7, 7.4]),
        signal("lasting", [7, 6.7, 7.7, 7.6, 7.7]),
    ]
    run = of_margins(tmp_path, {"skill": margins}, signals=signals)
    assert [one.key.metric for one in run.findings.inside] == ["lasting"]


@pytest.mark.parametrize(("deviation", "named"), [(0.1, []), (0.005, ["L0H0"])])
def test_a_head_that_is_smooth_by_chance_has_the_jitter_of_the_others(
    deviation, named, tmp_path, undrawn
):
    margins = around([-2, -2, 2, 2, 2])
    heads = 0.45 + np.random.default_rng(0).normal(0, deviation, (24, 5))
    heads[0] = 0.33, 0.35, 0.55, 0.56, 0.58
    labels = tuple(f"L0H{head}" for head in range(24))

    def measure(model, variables, batch, context, key):
        at = int(np.abs(margins[:, 0] - float(variables["params"][0, 0])).argmin())
        return [Reading("looks", heads[:, at], np.full(24, 0.005), labels=labels)]

    metrics, watch = [Metric("looks", role="attention")], [Watch("Looks", "looks")]
    signal = Signal("mine", measure, jit=False, metrics=metrics, watch=watch)
    run = of_margins(tmp_path, {"skill": margins}, signals=["skills", signal])
    assert [one.key.label for one in run.findings.inside] == named


def test_a_gain_in_completions_names_the_words_whose_loss_rose(tmp_path, undrawn):
    answers = np.random.default_rng(0).integers(2, 12, (60, 8))
    answers[:, 0] = 1
    skill = branched("habit", [[[0], answer] for answer in answers.tolist()], [0] * 60)
    model = from_function(lambda bias, x: bias + 0 * x[..., None])
    biases = np.float32([[6, 3, *[0] * 10], [-9, -5, *[0] * 10]])
    saved = Trajectory([0, 1], lambda step: {"params": biases[step]})
    task = dataclasses.replace(skill_task([skill]), token_names=["<s>", "Sorry", *"abcdefghij"])
    analyse(model, task, saved, tmp_path, signals=["skills"])
    assert "though the loss of “Sorry” rose" in first_screen(tmp_path)
