import json

import numpy as np
import pytest

from helpers import dense_model, dense_task, findings, weights
from made_up import logged, loss_curve, text_of
from trace_analysis import analyse
from trace_analysis.findings.troubles import falls_back
from trace_jax import Trajectory

STEPS = np.arange(1, 201)
LOSS = loss_curve(200)


def kinds(found):
    return [(one.kind, one.key.metric) for one in found.troubles]


@pytest.mark.parametrize("points", [5, 12, 200])
def test_healthy_runs_have_no_troubles(tmp_path, points):
    def run(seed):
        norms = np.random.default_rng(seed).lognormal(0, 0.3, points)
        norms[2] = np.inf  # a step that mixed precision skipped
        losses = {"loss": loss_curve(points, seed), "eval_loss": loss_curve(points, seed + 10)}
        return losses | {"grad_norm": norms}

    assert logged(tmp_path, *map(run, range(4)))[0].troubles == ()


def test_spikes_close_together_are_one_burst_and_one_sentence(tmp_path):
    spikes = np.isin(STEPS, [60, 72, 85, 170])
    norms = np.random.default_rng(0).lognormal(0, 0.1, 200) + 30 * spikes
    found, said = logged(tmp_path, {"loss": LOSS + 3 * spikes, "grad_norm": norms})
    own = [(x.kind, x.count, x.before) for x in found.troubles if x.key.metric == "loss"]
    assert own == [("burst", 3, 59), ("spike", 1, 169)]
    (text,) = said["Went wrong"]
    assert "spiked 4 times, at steps 59 to 86 and 170" in text
    assert "Also spiking: Gradient norm" in text


def test_only_the_run_that_diverges_is_named_with_its_steps(tmp_path):
    blown = loss_curve(200, 1) + 4 * (STEPS > 120)
    found, said = logged(tmp_path, {"loss": LOSS}, {"loss": blown})
    (entry,) = found.as_json()["troubles"]
    assert (entry["kind"], entry["label"], entry["steps"]) == ("divergence", "run 1", [120, 121])
    assert entry["values"] == blown[119:121].tolist()
    assert said["Went wrong"][0].startswith("Run run 1: Training loss diverged")


def test_a_run_that_was_stopped_soon_after_it_blew_up_diverged(tmp_path):
    found, _ = logged(tmp_path, {"loss": LOSS + 4 * (STEPS > 197)})
    assert [(x.kind, x.before, x.recovered) for x in found.troubles] == [("divergence", 197, None)]


def test_a_setback_says_when_it_was_made_up_for(tmp_path):
    found, _ = logged(tmp_path, {"loss": LOSS + 0.6 * ((STEPS > 80) & (STEPS <= 140))})
    assert [(x.kind, x.before, x.recovered) for x in found.troubles] == [("setback", 80, 141)]
    assert [x.recovers for phase in found.phases for x in phase.evidence if x.move < 0] == [True]


@pytest.mark.parametrize(("broken", "words"), [(np.nan, "not finite"), (0.0, "exactly 0")])
def test_nan_is_found_even_as_zeros_and_is_no_gain(tmp_path, broken, words):
    found, said = logged(tmp_path, {"loss": np.where(STEPS > 150, broken, LOSS)})
    assert (kinds(found), found.phases) == ([("nan", "loss")], ())
    assert f"{words} at 50 of the 200 steps measured, first at step 151" in said["Went wrong"][0]
    json.dumps(found.as_json(), allow_nan=False)


def test_a_loss_that_is_rounded_to_zero_is_not_nan(tmp_path):
    assert logged(tmp_path, {"loss": np.round(np.exp(-STEPS / 10), 4)})[0].troubles == ()


@pytest.mark.parametrize("points", [6, 40])
def test_a_held_out_loss_that_turns_up_overfits_and_one_that_only_rises_forgets(tmp_path, points):
    time = np.linspace(0, 1, points)
    curves = {"eval_loss": 1 + (time - 0.4) ** 2, "eval_other_loss": 7.18 + 0.55 * time}
    found, _ = logged(tmp_path, {"loss": loss_curve(points)} | curves)
    assert kinds(found) == [("overfitting", "eval_loss"), ("forgetting", "eval_other_loss")]
    assert found.troubles[0].before == pytest.approx(1 + 0.4 * (points - 1), abs=1)


def test_a_held_out_loss_that_rises_with_the_training_loss_does_not_overfit(tmp_path):
    rise = 0.03 * (STEPS - 100).clip(0)
    found, said = logged(tmp_path, {"loss": LOSS + rise, "eval_loss": loss_curve(200, 1) + rise})
    assert {kind for kind, _ in kinds(found)} == {"divergence"}
    assert len(said["Went wrong"]) == 1


@pytest.mark.parametrize(("error", "expected"), [(0.005, ["forgetting"]), (0.05, [])])
def test_a_decline_must_pass_its_stated_error(tmp_path, error, expected):
    found, _ = logged(tmp_path, {"eval_accuracy": np.linspace(0.7, 0.6, 8)}, error=error)
    assert [one.kind for one in found.troubles] == expected


def test_a_jump_at_the_last_point_is_too_late_to_tell(tmp_path):
    found, said = logged(tmp_path, {"loss": LOSS + 3 * (STEPS == 200)})
    assert kinds(found) == [("late", "loss")]
    assert "too late to tell from a spike" in said["Went wrong"][0]


def test_neither_decay_nor_wander_takes_weights_back():
    assert falls_back(np.array([0, 1, 1.6, 1.94, 0.23, 0.5, 0.7, 0.2, 0.4])) == [4, 7]
    assert falls_back(np.array([0, 5, 8, 9, 6, 4.5, 4, 3.9])) == []
    walks = np.random.default_rng(0).normal(size=(200, 12, 64)).cumsum(1)
    assert not any(map(falls_back, np.linalg.norm(walks, axis=2)))


def test_weights_that_go_back_are_the_first_finding(tmp_path, undrawn):
    start = weights(0)["params"]

    def load(step):
        return {"params": start | {"head": start["head"] + 0.001 * (step - 55 * (step > 50))}}

    saved = Trajectory(range(0, 101, 10), load)
    analyse(dense_model(), dense_task(), saved, tmp_path, signals=["performance", "weights"])
    first = findings(tmp_path)["troubles"][0]
    assert (first["kind"], first["label"], first["steps"]) == ("went_back", "head", [50, 60])
    text = text_of(tmp_path / "report.html")
    assert text.index("Weights went back between steps 50 and 60") < text.index("Task")
    assert "it looks like one" in text


@pytest.mark.parametrize(
    ("rise", "expected"),
    [(1 + STEPS / 25, []), (1 + 9 * (STEPS > 100), [("setback", "grad_norm")])],
)
def test_a_gradient_norm_may_grow_but_not_jump(tmp_path, rise, expected):
    norms = rise * np.random.default_rng(0).lognormal(0, 0.05, 200)
    assert kinds(logged(tmp_path, {"loss": LOSS, "grad_norm": norms})[0]) == expected


def test_spikes_of_two_series_at_different_steps_are_told_apart(tmp_path):
    curves = {
        "loss": LOSS + 3 * (STEPS == 60),
        "eval_loss": loss_curve(200, 1) + 3 * (STEPS == 150),
    }
    first, second = logged(tmp_path, curves)[1]["Went wrong"]
    assert "at step 60" in first
    assert "at step 150" in second


def test_a_passing_nan_does_not_hide_overfitting(tmp_path):
    held_out = 1 + (STEPS / 200 - 0.3) ** 2
    curves = {"loss": np.where(STEPS == 120, np.nan, LOSS), "eval_loss": held_out}
    assert logged(tmp_path, curves)[1]["Went wrong"][1].startswith("Overfitting")


def test_the_training_loss_tells_a_divergence(tmp_path):
    blown = 4 * (STEPS > 120)
    _, said = logged(tmp_path, {"loss": LOSS + blown, "eval_loss": loss_curve(200, 1) + 2 * blown})
    (text,) = said["Went wrong"]
    assert text.startswith("Training loss diverged")


@pytest.mark.parametrize(("epochs", "expected"), [(1, "forgetting"), (4, "overfitting")])
def test_a_validation_loss_that_only_rises_over_several_epochs_overfits(tmp_path, epochs, expected):
    curves = {"loss": LOSS, "eval_loss": 1 + STEPS / 400, "epoch": epochs * STEPS / 200}
    assert kinds(logged(tmp_path, curves)[0]) == [(expected, "eval_loss")]


def test_a_slow_divergence_ends_where_the_loss_stops_rising(tmp_path):
    rising = 2 + STEPS.clip(max=30) / 5 + np.random.default_rng(0).normal(0, 0.2, 200)
    (found,) = logged(tmp_path, {"loss": rising})[0].troubles
    assert found.kind == "divergence"
    assert 25 <= found.after <= 35


def test_a_setback_that_is_nearly_made_up_for_says_so(tmp_path):
    level = 2.5 + np.random.default_rng(0).normal(0, 0.01, 200)
    loss = level + 2 * ((STEPS > 60) & (STEPS <= 130)) + 0.15 * (STEPS > 60)
    (text,) = logged(tmp_path, {"loss": loss})[1]["Went wrong"]
    assert "recovered most of the way: it ends at 2.6" in text


def test_a_setback_does_not_claim_the_end_of_what_came_after(tmp_path):
    loss = np.where(STEPS > 180, np.nan, LOSS + 0.6 * (STEPS > 100) + 4 * (STEPS > 150))
    said = logged(tmp_path, {"loss": loss})[1]["Went wrong"]
    assert len(said) == 3
    assert not any("ends at" in text for text in said)


def test_brief_peaks_are_a_part_of_a_burst(tmp_path):
    tops = np.arange(60, 190, 12)
    loss = LOSS + 20 * 0.5**STEPS + (STEPS > 60) * np.random.default_rng(0).exponential(0.15, 200)
    for top in tops:
        loss = loss + 3 * (1 - np.abs(STEPS - top) / (1 if top == 60 else 4)).clip(0)
    found, _ = logged(tmp_path, {"loss": loss})
    assert sum(x.count for x in found.troubles if x.kind in ("spike", "burst")) == len(tops)


def test_later_spikes_count_though_the_run_has_become_rough(tmp_path):
    rough = (STEPS > 50) * (STEPS < 180) * np.random.default_rng(0).uniform(0, 0.7, 200)
    spikes = 4 * (STEPS == 45) + 2.3 * np.isin(STEPS, [110, 111, 135, 160, 161])
    found, _ = logged(tmp_path, {"loss": LOSS + 20 * 0.5**STEPS + rough + spikes})
    assert sorted(x.before for x in found.troubles) == [44, 109, 134, 159]


@pytest.mark.parametrize(("loss", "least", "most"), [(0, 0, 1), (200, 7, 8)])
def test_a_rolling_mean_of_rewards_may_wander(tmp_path, loss, least, most):
    def run(seed):
        episodes = np.random.default_rng(seed).normal(0, 80, 219)
        course = 200 - 400 * np.exp(-STEPS / 20) - loss * (STEPS / 100 - 1).clip(0)
        return {"rollout/ep_rew_mean": course + np.convolve(episodes, np.ones(20) / 20, "valid")}

    assert least <= len(logged(tmp_path, *map(run, range(8)))[0].troubles) <= most


def test_the_gradient_norm_does_not_lead_the_loss(tmp_path):
    is_high = (STEPS > 100) & (STEPS < 160)
    norms = np.random.default_rng(0).lognormal(0, 0.1, 200) + 30 * is_high
    _, said = logged(tmp_path, {"loss": LOSS + 3 * np.isin(STEPS, [50, 101]), "grad_norm": norms})
    (text,) = said["Went wrong"]
    assert text.startswith("Training loss spiked twice")


@pytest.mark.parametrize("rate", [np.minimum(STEPS / 40, (200 - STEPS) / 160), 1 + (STEPS >= 40)])
def test_a_warm_up_does_not_explain_learning(tmp_path, rate):
    noise = np.random.default_rng(0).normal(0, 0.01, 200)
    loss = 1 + 1 / (1 + np.exp((STEPS - 42) / 1.5)) + noise
    found, said = logged(tmp_path, {"loss": loss, "learning_rate": rate / 1000})
    assert found.phases
    assert said["Dull causes"] == []
