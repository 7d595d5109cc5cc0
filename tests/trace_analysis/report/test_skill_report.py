"""What the report says of skills whose scores are planted."""

import dataclasses
import re

import numpy as np
import pytest
import scipy.stats

from helpers import findings
from made_up import table, text_of
from planted_skills import around, of_margins
from trace_analysis import Metric, Reading, Signal, analyse, compare, open_run
from trace_analysis.findings.fates import fates_by_loss
from trace_data import Skill, Split, skill_task
from trace_jax import TraceError, Trajectory, from_function

SKEWED = (np.arange(200) % 3 > 0).astype(int)  # two thirds of the right answers are "yes"
ALWAYS_YES = (2 * SKEWED - 1) * (1 + np.abs(around([0] * 8)))
MARGINS = {
    "taught": around([0, 0, 0, 0.1, 1.6, 2, 2, 2]),
    "fading": around([2, 2, 2, 2, 2, 2, 0.2, 0], seed=1),
    "passing": around([0, 0.5, 2, 2.5, 1, 0.3, 0, 0], seed=2),
    "flat": around([0.5] * 8, seed=3),
    "flipping": ALWAYS_YES * np.float32([-1] * 4 + [1] * 4)[:, None],
    "guessing": np.concatenate([-ALWAYS_YES[:4], around([0] * 4, seed=4)]),
    "waking": np.concatenate([-ALWAYS_YES[:4], around([2] * 4, seed=5)]),
    "collapsing": np.concatenate([around([2] * 4, seed=6), ALWAYS_YES[:4]]),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rights = dict.fromkeys(["flipping", "guessing", "waking", "collapsing"], SKEWED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.paper.save", lambda *_: None)
        return of_margins(tmp_path_factory.mktemp("skills"), MARGINS, rights, texts=("=no", "<b>"))


def opening(run):
    """By heading, the text of the first screen. A board's stands under its verdict."""
    header = run.report.read_text().partition("</header>")[0]
    told = dict(re.findall(r"(?s)<dt>(.*?)</dt>(.*?)</dd>", header))
    for name, verdict, said in re.findall(
        r"(?s)<h2>(\w+) <small>(.*?)</small>(.*?)<figure", header
    ):
        told[verdict] += said.replace("<p>Accuracy", f"<p>{name}: accuracy")
    return {heading: " ".join(text.split()) for heading, text in told.items()}


def test_each_skill_stands_under_how_it_went(run):
    told = {k: re.findall(r"<p>(\w+): accuracy", v) for k, v in opening(run).items()}
    assert list(told.items())[:6] == [
        ("Went wrong", []),
        ("Gained", ["taught", "waking"]),
        ("Gained, then lost", ["passing"]),
        ("Lost", ["collapsing", "fading"]),
        ("One answer", ["flipping", "guessing"]),
        ("No clear change", ["flat"]),
    ]
    first, last = (MARGINS["taught"][[0, -1]] > 0).mean(1)
    assert f"rose from {first:.1%} to {last:.1%}" in opening(run)["Gained"]
    assert "by about step 35 (95% interval: 30 to 40)" in opening(run)["Gained"]
    assert "Chance is 50.0%." in opening(run)["Gained"]
    assert "at step 30, and then fell" in opening(run)["Gained, then lost"]
    assert "one answer can score 66.5%" in opening(run)["One answer"]
    assert not re.search("No phase|[Vv]alidation|[Cc]orpus loss", text_of(run.report))


def test_the_error_is_paired_and_the_test_is_mcnemars(run):
    (found,) = (x for x in findings(run.path)["skills"] if x["name"] == "flat")
    changes = np.diff(1.0 * (MARGINS["flat"][[0, -1]] > 0), axis=0)[0]
    test = scipy.stats.binomtest(np.sum(changes > 0), np.sum(changes != 0))
    expected = changes.mean(), scipy.stats.sem(changes), test.pvalue
    assert (found["change"], found["error"], found["p_value"]) == pytest.approx(expected, abs=1e-6)
    paired = scipy.stats.ttest_rel(*MARGINS["flat"][[0, -1]])
    assert found["margin"]["p_value"] == pytest.approx(paired.pvalue, rel=1e-3)


def test_a_flip_between_answers_is_never_called_learning(run):
    assert set(run.examples("flipping").fate) == {"never learned"}
    assert "learned" not in set(run.examples("guessing").fate)
    assert not re.search("better at[^.]*(flipping|guessing)", text_of(run.report))


def test_examples_have_their_place_text_scores_and_fate(run):
    frame, right = run.examples("passing"), MARGINS["passing"] > 0
    np.testing.assert_allclose(frame.filter(like="step_").T, MARGINS["passing"], atol=1e-4)
    assert frame.loc[3, ["place", "prompt", "answer", "wrong_options"]].tolist() == [
        6,
        "is 3?",
        "<b>",
        "=no",
    ]
    assert ((frame.fate == "forgotten") == (right[0] | right[3]) & ~right[-1]).all()
    rows = [row for row in table(run.path, "examples_of") if row["skill"] == "passing"]
    assert [row["fate"] for row in rows] == frame.fate.tolist()
    assert rows[0]["answer"] == "'=no"
    assert "<b>" not in run.report.read_text().partition("<script")[0]
    with pytest.raises(TraceError, match="taught"):
        run.examples("taugt")


def test_fates_by_loss():
    cases = {
        (8, 5, 1): "learned",
        (4, 3, 2.2): "improved",
        (2, 3, 3.9): "worsened",
        (1, 2, 5): "forgotten",
        (0.2, 0.4, 0.3): "known throughout",
        (5, 4.5, 4.9): "never learned",
        (0.7, 0.7, 0.68): "unsteady",
        (0.3, 4, 0.1): "unsteady",
        (6, 1, 6): "unsteady",
    }
    losses = np.array(list(cases)).T
    assert fates_by_loss(losses, 0).tolist() == list(cases.values())
    assert fates_by_loss(losses, 1)[-1] == "forgotten"


def test_a_folders_mean_leads_and_does_not_gain_by_flips(tmp_path, undrawn):
    margins = {f"s{i}": around([0, 0.5, 1] if i else [0, 0, -1], seed=i) for i in range(12)}
    groups = dict.fromkeys(margins, "suite") | {"flips": "odd", "rests": "odd"}
    margins |= {"flips": MARGINS["flipping"][[0, 1, -1]], "rests": MARGINS["flat"][:3]}
    run = of_margins(tmp_path, margins, {"flips": SKEWED}, groups)
    told, suite = opening(run), run.findings.skills[0]
    assert told["Gained"].startswith("<dd><p>suite, around step ")
    assert told["Gained"].count("<p>") == 3 and "<p>Mean accuracy rose" in told["Gained"]
    assert "11 of the 12 skills" in told["Gained"]
    assert (
        "1 of the 12 skills of suite: s0" in told["Lost"]
        and "odd: mean accuracy" in told["One answer"]
    )
    changes = [np.diff(1.0 * (margins[f"s{i}"][[0, -1]] > 0), axis=0)[0] for i in range(12)]
    error = np.linalg.norm(scipy.stats.sem(changes, axis=1)) / 12
    assert (suite.overall.error, len(run.examples("suite"))) == (pytest.approx(error), 2400)


def test_a_diverged_end_and_a_lone_example_are_told_as_such(tmp_path, undrawn):
    margins = {"broken": around([0, 2, np.nan]), "lone": np.float32([[-1], [1], [1]])}
    with pytest.warns(UserWarning):
        run = of_margins(tmp_path, margins)
    broken, lone = run.findings.skills
    assert (broken.overall.last.step, broken.overall.verdict) == (10, "gain")
    assert (lone.overall.error, lone.overall.verdict) == (None, "unclear")


def test_one_or_two_examples_change_if_all_move_beyond_the_jitter(tmp_path, undrawn):
    rise, zigzag = np.linspace(0, 6, 8)[:, None], np.c_[[0, 0.4, -0.1, 0.3, -0.2, 0.7, 0, 0.2]]
    margins = {"one": rise, "two": rise * [1, 0.4], "split": rise * [1, -0.1], "shaky": zigzag}
    run = of_margins(tmp_path, {name: np.float32(1 + x) for name, x in margins.items()})
    verdicts = [skill.margin.verdict for skill in run.findings.skills]
    assert verdicts == ["gain", "gain", "unclear", "unclear"]


def test_a_habit_of_one_token_in_sixty_is_on_the_first_screen(tmp_path, undrawn):
    rng = np.random.default_rng(0)
    ids, lengths = rng.integers(1, 40, (50, 71)), rng.integers(50, 71, 50)
    ids[np.arange(50), lengths] = 0
    weights = (np.arange(70) >= 5) & (np.arange(70) < lengths[:, None])
    skill = Skill(
        "chat", Split(ids[:, :-1], ids[:, 1:], weights, lengths=lengths), notes=["Noted."]
    )
    names = ["!!!", *(f" w{number}" for number in range(1, 40))]
    task = dataclasses.replace(skill_task([skill]), token_names=names)
    tables = rng.normal(0, 0.3, (3, 40, 40)).astype(np.float32)
    tables[..., 0] = [[-9], [-1], [0]]
    saved = Trajectory([0, 1, 2], lambda step: {"params": tables[step]})
    model = from_function(lambda table, x: table[x])
    analyse(model, task, saved, tmp_path, signals=["skills", "performance"])
    run = open_run(tmp_path)
    assert "the loss fell most for “!!!”" in opening(run)["Gained"]
    assert "Answer loss (sample A)" in opening(run)["Outcome"]
    assert re.search(r'class="scored gain"[^>]*>!!!<', run.report.read_text())
    assert "Noted." in text_of(run.report)
    assert len(run.figure("all-skills").axes) == 2
    losses = -scipy.special.log_softmax(tables, -1)[:, ids[:, :-1], ids[:, 1:]] * weights
    sums, sizes = (losses[2] - losses[0]).sum(1), weights.sum(1)
    error = scipy.stats.sem(sums - sizes * sums.sum() / sizes.sum()) / sizes.mean()
    assert run.findings.skills[0].overall.error == pytest.approx(error, rel=1e-3)


def test_jitter_of_the_weights_is_no_change_and_few_examples_are_no_noise(tmp_path, undrawn):
    zigzag = [0, 0.4, -0.1, 0.3, -0.2, 0.7, 0, 0.2]
    margins = {
        "jitter": around(zigzag, 1000),
        "rough": around(np.add(zigzag, np.arange(8) / 2) - 2),
        "five": np.float32([-1] * 4 + [1] * 4)[:, None].repeat(5, 1),
        "rounded": around([3] * 8, jitter=0) + np.float32([0] * 7 + [1e-5])[:, None],
    }
    run = of_margins(tmp_path, margins)
    assert run.findings.skills[-1].margin.verdict == "unclear"
    told = opening(run)
    assert "rough" in told["Gained"]
    assert re.search("jitter:.*jitter between", told["No clear change"])
    assert re.search("five.*too few examples.*margin rose", told["Gained in margin only"])


def test_a_token_that_only_jitters_does_not_stand_out(tmp_path, undrawn):
    rng = np.random.default_rng(0)
    ids, tables = rng.integers(0, 20, (300, 4)), rng.normal(0, 0.2, (12, 20, 20)).astype("f")
    tables[6:, 0, 0] += 9
    saved = Trajectory(range(12), lambda step: {"params": tables[step]})
    task = skill_task([Skill("copy", Split(ids, ids))])
    analyse(from_function(lambda table, x: table[x]), task, saved, tmp_path, signals=["skills"])
    tokens = open_run(tmp_path).findings.skills[0].tokens
    assert [phrase.text for phrase in (*tokens.gained, *tokens.lost)] == ["0"]


def test_a_comparison_tells_each_skill_and_that_its_examples_differ(run, tmp_path, undrawn):
    other = of_margins(tmp_path / "other", {"taught": around([2, 0], 50)})
    page = compare([run, other], tmp_path / "both")
    rows = table(page.parent, "how-the-skills-went")
    assert [row["verdict"] for row in rows if row["skill"] == "taught"] == ["gained", "lost"]
    assert "other examples or tokens for taught," in text_of(page)


def test_a_built_in_signal_on_a_skill_is_not_the_users_to_mend(tmp_path, undrawn):
    margins = dict.fromkeys(["中文", "日本"], around([0, 2], 20))
    run = of_margins(tmp_path, margins, signals=[f"performance@{name}" for name in margins])
    assert set(run.metrics.split) == set(margins) and "Mend the" not in text_of(run.report)


def test_a_skills_change_is_explained_by_heads_on_that_skill_alone(tmp_path, undrawn):
    def heads_on(skill, cost):
        def measure(model, variables, data, context, key):
            return [Reading("ablation", np.float32([cost]), labels=("L0H0",), split=skill)]

        return Signal(f"heads_on_{skill}", measure, metrics=[Metric("ablation", role="ablation")])

    margins = {"first": around([1] * 12), "second": around([-3] * 6 + [3] * 6)}
    signals = ["skills", heads_on("first", 5), heads_on("second", 1)]
    (explained,) = of_margins(tmp_path, margins, signals=signals).findings.explanations
    assert [shift.end for shift in explained.heads[0].shifts] == [1]


def test_skills_that_turn_are_ordered_by_the_way_they_went_in_the_end(tmp_path, undrawn):
    margins = {
        "late": around([0, -1, -2, -2, -2, -2, 2, 2]),
        "early": around([0, -1, -2, 2, 2, 2, 2, 2], seed=1),
        "twin": around([0, 0, 0, 0, 0, 0, 2, 2], seed=2),
        "passing": around([0, 2, 2, 2, 1, 0, -2, -2], seed=3),
    }
    run = of_margins(tmp_path, margins)
    orders = {(x["first"], x["second"]): x for x in findings(tmp_path)["orders"]}
    assert orders["early", "late"]["confidence"] > 0.99
    told = opening(run)
    assert "early was half learned before passing was half lost" in told["Order"]
    assert "is not settled: they may have been half done between the same two" in told["Order"]
    assert "Half of the rise was done by about step 55 " in told["Lost, then gained"]


def test_a_peak_among_six_checkpoints_is_no_jitter(tmp_path, undrawn):
    run = of_margins(tmp_path, {"peak": around([-1.3, 0, 1.3, 0.3, -0.5, -1.3])})
    assert "peak: accuracy rose from 8.0% to 90.0%" in opening(run)["Gained, then lost"]
    assert "of the change in peak" in opening(run)["Model"]


def test_a_phase_is_named_for_its_skill_and_not_for_the_pooled_answers(tmp_path, undrawn):
    margins = {"taught": around([0] * 5 + [2] * 5, 400), "flat": around([0.5] * 10, seed=1)}
    run = of_margins(tmp_path, margins, signals=("skills", "performance"))
    assert "The model gets better at taught" in text_of(run.report)


def test_a_fall_in_the_loss_alone_is_not_called_getting_better(tmp_path, undrawn):
    sureness = np.float32([8] * 5 + [0.5] * 5)[:, None]
    run = of_margins(tmp_path, {"humbled": sureness * around([0] * 10, 400, jitter=0.01)})
    assert "Skill loss falls for humbled" in text_of(run.report)
    assert "gets better" not in text_of(run.report)
