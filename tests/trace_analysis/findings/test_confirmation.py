"""The verdict of forks without the culprits, on made-up scores whose true shares are known."""

import numpy as np
import pytest

from trace_analysis.findings.confirmation import MATERIAL, judged
from trace_analysis.report.confirmation import sentence
from trace_analysis.store.explained import Subject
from trace_analysis.store.trials import Trial


def verdict_on(ends, *, run=1.0, examples=None, improved=True, last=40):
    """`ends` are [replicates, twin and without and control, examples]; all set out from 0."""
    ends = np.atleast_3d(ends)
    subject = Subject("habit", ["skills", "margin"], [0, 40], improved)
    steps, count = [0, 10, 20, 30, 40], examples or ends.shape[-1]
    trial = Trial("Spent.", "again", steps, last, [0, 40], ["a", "b"], [0, run], "margin", count)
    return judged(subject, 18, trial, ends[:, :, None] * np.linspace(0, 1, 5)[:, None])


def noisy(shares, noise, replicates, rng):
    return 1 - np.array([0, *shares]) + noise * rng.standard_normal((replicates, 3))


@pytest.mark.parametrize(
    ("shares", "verdict", "words"),
    [
        ((1, 0), "confirmed", "the gain does not come; without 18 others it does."),
        ((0.5, 0), "confirmed", "without them, 50% (95% interval "),
        ((0.05, 0), "refuted", "refute"),
        ((0.9, 0.85), "refuted", "refute"),  # any 18 would have done
        ((-1, 0), "refuted", "−100%"),
    ],
)
def test_verdicts(shares, verdict, words):
    found = verdict_on(noisy(shares, 0.001, 6, np.random.default_rng(0)))
    assert (found.verdict, found.forked.replicates) == (verdict, 3)
    assert words in sentence(found)


def test_a_share_over_the_whole_is_told_as_that_and_a_wide_interval_with_its_verdict():
    told = sentence(verdict_on([[1, 1 - share, 1] for share in (1.18, 1.5, 1.82)]))
    assert "all of the gain goes, and more: 150%" in told and told.endswith("confirm them.")


def test_forks_that_end_before_the_run_say_that_they_may_show_only_a_delay():
    told = sentence(verdict_on(noisy((1, 0), 0.001, 3, np.random.default_rng(0)), last=120))
    assert "does not come by step 40" in told and "The run went on to step 120" in told


def test_a_skill_that_got_worse():
    found = verdict_on(-noisy((1, 0), 0.001, 3, np.random.default_rng(0)), run=-1, improved=False)
    assert "the decline does not come; without 18 others it does." in sentence(found)
    assert (found.verdict, found.forked.without.verdict) == ("confirmed", "better")


def test_the_delay_is_that_of_half_the_runs_change():
    forked = verdict_on([[1, 0.625, 0.4]] * 3).forked
    assert forked.without.delay.delay == pytest.approx(32 - 20)
    assert (forked.control.delay.censored, forked.control.delay.high) == (3, None)


@pytest.mark.parametrize("twin", [0.3, -1, 0, 3, np.nan])
def test_a_twin_that_does_not_learn_as_the_run_did_confirms_nothing(twin):
    found = verdict_on([[twin, 0, twin]] * 3)
    assert found.verdict == "unconfirmed" and "Trained again without" not in sentence(found)


def test_two_replicates_settle_nothing():
    found = verdict_on([[1, 0, 1]] * 2)
    assert found.verdict == "unresolved" and sentence(found).endswith("Spent. To settle it: again")


def test_a_sample_of_the_skill_has_an_error_that_all_of_it_has_not():
    without = np.random.default_rng(0).normal(0.5, 2, 30)
    ends = np.array([[np.ones(30), without - without.mean() + 0.5, np.ones(30)]] * 3)
    assert verdict_on(ends).verdict == "confirmed"
    assert verdict_on(ends, examples=3000).verdict == "unresolved"


def test_repeated_looks_keep_the_error_rate():
    """A plain 95% interval at each of these looks misses the truth in about 1 trial in 6."""
    rng, misses = np.random.default_rng(0), 0
    for _ in range(200):
        ends = noisy((MATERIAL, -1), 0.05, 10, rng)
        misses += verdict_on(ends).verdict != "unresolved"
    assert misses <= 14
