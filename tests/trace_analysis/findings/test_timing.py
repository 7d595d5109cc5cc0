"""When a series changed, against curves whose half-way step is known."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from calibration import order
from calibration import timing as simulated
from helpers import findings
from made_up import logged, text_of
from trace_analysis import timing
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.timing import Sample, timing_of, with_abruptness
from trace_analysis.report import timings
from trace_analysis.report.document import Timeline
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_jax import TraceError

STEPS = np.arange(0, 1200, 100)


@pytest.mark.parametrize("count", [6, 12, 25])
@pytest.mark.parametrize("given", simulated.GIVEN)
def test_the_interval_holds_the_true_step_and_a_flat_series_is_seldom_changed(
    count, given, monkeypatch
):
    monkeypatch.setattr("trace_analysis.findings.timing.landmarks", lambda *_, **__: [])
    assert simulated.rates("Flat", count, given, 400)[0] <= 0.07
    for name in ("An S of 0.5, over a fifth of the run", "A ramp of 0.5"):
        changed, held, _ = simulated.rates(name, count, given, 100)
        assert changed >= 0.9 and held >= 0.9


@pytest.mark.parametrize("count", [6, 12, 25])
def test_a_jump_is_abrupt_and_a_power_law_is_not(count):
    assert simulated.rates("A jump of 0.5", count, "errors", 20)[2] >= 0.6
    assert simulated.rates("A power law", count, "errors", 30)[2] <= 0.1


def test_four_points_are_enough_and_the_interval_is_a_whole_gap():
    found = timing([0, 10, 20, 40], [4.0, 3.8, 2.2, 2.0])
    assert (found.half, found.low, found.high) == (pytest.approx(15), 10, 20)
    assert (found.change, found.refine) == (-2, (10, 20))
    assert not timing([0, 10, 20], [4.0, 3.0, 2.0]).changed
    assert timing([0, 10], [4.0, 2.0], [0.1, 0.1]).changed


def test_a_half_that_falls_on_a_point_is_bounded_by_both_neighbours():
    found = timing(STEPS[:5], [0, 0, 0.5, 1, 1], [1e-3] * 5)
    assert (found.half, found.low, found.high) == (200, 100, 300)


def test_a_decay_has_the_times_of_its_closed_form():
    steps = np.arange(0, 20_001, 10)
    found = timing(steps, 2 + np.exp(-steps / 1000))
    assert found.half == pytest.approx(1000 * np.log(2), abs=1)
    assert (found.tenth, found.nine_tenths, found.abrupt) == (100, 2310, False)


def test_a_decay_within_one_gap_is_neither_abrupt_nor_gradual():
    found = timing(STEPS, 2.3 + 2.3 * np.exp(-STEPS / 50))
    assert (found.changed, found.abrupt, found.refine) == (True, None, (0, 100))


def test_a_decay_that_a_warm_up_holds_back_is_not_abrupt():
    steps = np.array([0, 1, 4, 13, 47, *range(150, 3001, 150)])
    held = timing_of(Sample(steps, np.exp(-(steps - 47).clip(0) / 350), np.full(25, 0.002)))
    assert with_abruptness(held, [(47, 900)]).abrupt is False
    assert with_abruptness(held, [(47, 450)]).abrupt is True


def test_paired_scores_find_a_change_that_stated_errors_cannot():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=200) + 0.05 * rng.normal(size=(12, 200)) + 0.1 * (STEPS > 450)[:, None]
    values = scores.mean(1)
    assert not timing(STEPS, values, scipy.stats.sem(scores, axis=1)).changed
    found = timing(STEPS, values, scores=scores)
    assert (found.low, found.high) == (400, 500)
    ends = timing(STEPS[[0, -1]], values[[0, -1]], scores=scores[[0, -1]])
    assert ends.error == pytest.approx(scipy.stats.sem(scores[-1] - scores[0]))


def test_jitter_is_no_change_however_small_the_errors():
    noise = np.random.default_rng(0).normal(size=(300, 12))
    assert np.mean([timing(STEPS, row, [1e-3] * 12).changed for row in noise]) <= 0.08


@pytest.mark.parametrize(
    "values",
    [[4.5, 3, 6, 2.4, 2.3, 2.2], [4.5, 3, 2.6, 4, 2.4, 2.3, 2.2], [0, 0.1, 0.9, 0.6, 0.5, 0.5]],
)
def test_one_spike_or_turn_among_few_points_hides_no_large_change(values):
    assert timing(STEPS[: len(values)], values, [0.03] * len(values)).changed


def test_small_jitter_among_few_points_is_no_change():
    noise = np.random.default_rng(0).normal(3, 0.1, size=(300, 6))
    assert np.mean([timing(STEPS[:6], row, [1e-3] * 6).changed for row in noise]) <= 0.08


@pytest.mark.parametrize("way", [1, -1])
def test_a_point_far_beyond_either_level_is_sure_of_its_side(way):
    values = [1.7, 2.1, 3.1, 3.6, 3.6, 3.7, 3.7, 3.7, 0, 0, 0, 0][::way]
    found = timing(STEPS, values, [0.45] * 12)
    assert found.low == 700 if way == 1 else found.high == 400


def test_a_smooth_rise_within_one_long_gap_is_not_abrupt():
    steps = np.array([20, 70, 240, 830, 2900, 10_000])
    assert timing(steps, 0.05 + 0.8 * (steps / 10_000) ** 3, [0.02] * 6).abrupt is None


def test_a_spike_and_undefined_values_do_not_move_the_half():
    values = np.where(STEPS > 650, 2.0, 4.0)
    values[[4, 9]] = np.nan, 9
    found = timing(STEPS, values)
    assert (found.first, found.last) == (4, 2)
    assert found.low <= 600 < found.half < 700 <= found.high


def test_a_noisy_log_is_pooled_and_one_hard_batch_does_not_set_its_end():
    steps = np.arange(5000)
    values = np.random.default_rng(0).normal(3, 0.5, 5000) - scipy.special.expit(steps / 50 - 60)
    values[-1] = 8
    found = timing(steps, values, logarithmic=False)
    assert 2700 < found.low < 3000 < found.high < 3300
    assert (found.first, found.last) == pytest.approx((3, 2), abs=0.15)


def test_rare_hits_at_chance_are_no_change():
    hits = np.random.default_rng(0).poisson(0.5, (50, 300)) / 4096
    assert sum(timing(np.arange(300), row).changed for row in hits) <= 3


def test_a_perplexity_is_timed_as_its_loss_is():
    loss = 3 + 8 * scipy.special.expit((550 - STEPS) / 120)
    found = timing(STEPS, np.exp(loss))
    assert found.logarithmic and found.half == pytest.approx(timing(STEPS, loss).half)
    assert found.first == pytest.approx(np.exp(loss[0]))


def test_an_order_is_claimed_only_across_a_checkpoint_and_seldom_wrongly():
    def rising(middle, seed, width=5):
        noise = np.random.default_rng(seed).normal(0, 0.04, 12)
        values = scipy.special.expit((STEPS - middle) / width) + noise
        return timing(STEPS, values, [0.04] * 12)

    early, same_gap, late = rising(420, 0), rising(480, 1), rising(550, 2)
    assert early.confidence_before(late) > 0.99 > 0.01 > late.confidence_before(early)
    assert early.confidence_before(same_gap) < 0.01
    twins = [(rising(500, seed, 200), rising(500, seed + 99, 200)) for seed in range(40)]
    assert sum(a.confidence_before(b) > 0.95 for a, b in twins) <= 2


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([2, 1], [0, 1]), {}, "rising steps"),
        ((np.array([1, 2], object), [0, 1]), {}, "type is object"),
        (([1, 2], [0]), {}, "a value for each"),
        (([1, 2], [np.nan] * 2), {}, "No value is finite"),
        (([1, 2], [0, 1], [1, -1]), {}, "error of 0 or more"),
        (([1, 2], [0, 1]), {"scores": [[0, 0], [0, 1]]}, "mean of its row"),
        (([1, 2], [0, 1]), {"scores": [[0, 0]]}, "a row for each"),
        (([1, 2], [0, 1]), {"logarithmic": True}, "positive"),
    ],
)
def test_bad_input_is_named(arguments, keywords, message):
    with pytest.raises(TraceError, match=message):
        timing(*arguments, **keywords)


def test_facts_are_found_in_the_order_in_which_they_entered_training(tmp_path, undrawn):
    run = order.trained(0, tmp_path)
    found = findings(tmp_path)
    timed = {x["label"]: x for x in found["timings"] if x["metric"] == "accuracy"}
    assert 200 < timed["early"]["half"] < 400 < timed["late"]["half"]
    assert (timed["never"]["changed"], timed["never"]["half"]) == (False, None)
    ((first, second, confidence),) = (
        (x["first"], x["second"], x["confidence"]) for x in found["orders"]
    )
    assert (first, second) == ("early", "late") and confidence > 0.95
    text = text_of(run.report)
    assert "early was half learned before late (confidence" in text
    assert "More checkpoints would tell most between steps" in text


def test_late_wander_does_not_blur_a_steep_start():
    steps = np.arange(150)
    values = 4 + 7 * np.exp(-steps / 3) + (steps > 40) * (1 + np.sin(steps / 6))
    found = timing(steps, values)
    assert (found.changed, found.first) == (True, 11)


def test_a_curve_that_turned_has_no_pace_and_asks_for_no_points(tmp_path):
    loss = np.interp(range(24), [0, 1, 11, 23], [8, 7, 2, 7]) + 0.01 * np.sin(np.arange(24) ** 2)
    found, _ = logged(tmp_path, {"eval_loss": loss})
    glossary, time = (
        Glossary(StoredRun(RunFolder.at(tmp_path / "logged"))),
        Timeline("step", 1, STEPS),
    )
    (timed,) = found.timings
    assert timed.turns and timed.timing.changed
    assert "turned; the net change is timed" in str(list(timings.section(found, time)))
    assert "More points" not in str(timings.opening(glossary, found, time, [timed.key]))
