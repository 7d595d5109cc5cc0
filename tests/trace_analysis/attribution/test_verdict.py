"""Verdicts on made-up scores that are heavy-tailed and grow with an example's length."""

import collections

import numpy as np
import pytest

from trace_analysis.attribution.verdict import culprits_of, unturned, verdict_of


def verdict(scores, tokens, improved=True, last=None):
    order = np.argsort(-scores)
    alone = np.stack([scores, scores] if last is None else [2 * scores - last, last])
    own, places = culprits_of(scores[order], alone[:, order], tokens[order], improved)
    return own, len(places)


def noise(seed, count, size=0.05):
    rng = np.random.default_rng(seed)
    tokens = np.ceil(rng.lognormal(4, 0.8, count))
    return size * rng.standard_t(3, count) * np.sqrt(tokens / 55), tokens


@pytest.mark.parametrize("count", [40, 300, 2000])
def test_noise_is_seldom_taken_for_a_few_teachers(count):
    found = collections.Counter(verdict(*noise(seed, count))[0] for seed in range(200))
    assert found["few"] <= (10 if count < 100 else 2)
    assert found["all"] == 0
    assert found["none"] > 100


@pytest.mark.parametrize(("teachers", "count"), [(3, 300), (20, 2000), (30, 300), (80, 300)])
def test_the_data_decide_how_many_culprits_there_are(teachers, count):
    found = []
    for seed in range(20):
        scores, tokens = noise(seed, count, 0.02)
        scores[:teachers] += 1
        scores[teachers : teachers + teachers // 2] += 0.3  # decoys
        scores[-min(teachers, 20) :] -= 1  # examples that contradict it
        found.append(verdict(scores, tokens))
    assert sum(own == "few" and abs(named - teachers) <= 1 for own, named in found) >= 18


def test_long_examples_are_no_culprits_where_every_token_teaches():
    scores, tokens = noise(0, 300, 0.002)
    tokens = np.where(np.arange(300) < 20, 2000, 50)
    assert verdict(scores + tokens / 100, tokens) == ("all", 0)
    assert verdict(scores + 0.5 + 20 * (np.arange(300) >= 280), tokens) == ("few", 20)


def test_examples_that_help_at_first_and_harm_in_the_end_are_no_culprits():
    scores, tokens = noise(0, 2000, 0.002)
    decoys = np.arange(2000) < 20
    assert verdict(scores + 0.3 * decoys, tokens) == ("few", 20)
    assert verdict(scores + 0.3 * decoys, tokens, last=scores - 0.1 * decoys) == ("none", 0)
    teachers = np.roll(decoys, 20)
    both = scores + 0.7 * decoys + teachers
    assert verdict(both, tokens, last=scores - 0.4 * decoys + teachers / 2) == ("few", 20)


def test_a_decoy_among_the_teachers_is_known_by_its_last_score():
    last = np.array([1.4, 0.9, 1.2, -0.9, 0.7, -0.1])
    assert unturned(np.stack([np.ones(6), last])).tolist() == [1, 1, 1, 0, 1, 1]
    assert unturned(np.stack([np.ones(6), last - 1.2])).all()  # all that they teach is learned


def test_teachers_that_word_it_differently_are_all_named():
    scores, tokens = noise(0, 2000, 0.002)
    scores[:40] += np.repeat([1, 0.6, 0.35, 0.15], [6, 7, 7, 20])  # the last are decoys
    assert verdict(scores, tokens) == ("few", 20)


def test_many_examples_whose_help_fades_do_not_hide_a_few_teachers():
    scores, tokens = noise(0, 500, 0.002)
    teachers, decoys = np.arange(500) < 3, np.arange(500) >= 480
    assert verdict(scores + teachers + 0.45 * decoys, tokens, last=scores + teachers) == ("few", 3)


def test_teachers_that_are_learned_within_one_gap_are_named_with_those_that_take_longer():
    scores, tokens = noise(0, 320, 0.002)
    first, last = scores.copy(), noise(1, 320, 0.01)[0]
    first[:31] += np.linspace(0.7, 1, 31)
    last[:5] += 0.5
    assert verdict((first + last) / 2, tokens, last=last) == ("few", 31)


def test_the_teachers_of_two_habits_in_one_skill_are_all_named():
    scores, tokens = noise(0, 320, 0.01)
    scores[:93] += np.r_[np.linspace(0.4, 0.9, 31), np.linspace(0.14, 0.3, 62)]
    assert verdict(scores, tokens) == ("few", 93)


def test_teachers_that_help_throughout_are_found_among_stronger_lookalikes_that_turn():
    scores, tokens = noise(0, 320, 0.01)
    teachers, lookalikes = np.arange(320) < 20, np.linspace(-2, 2, 320).clip(0)
    last = scores + teachers - 0.4 * lookalikes
    assert verdict(scores + teachers + lookalikes, tokens, last=last) == ("few", 20)
    # With no gap below them they are not named, but neither is it said that none had a part.
    first, last = np.linspace(0.5, 3, 320) ** 2, np.linspace(0.8, -1, 320)
    mean = np.where(np.arange(320) % 2, (first + last) / 2, scores)
    assert verdict(mean, tokens, last=np.where(np.arange(320) % 2, last, scores)) == ("unclear", 0)


def test_a_subject_whose_examples_spread_widely_has_no_culprits_and_a_large_group_has():
    scores, tokens = noise(0, 2000, 0.002)
    spread = np.random.default_rng(1).standard_normal(2000) * (np.arange(2000) < 400)
    assert verdict(scores + np.abs(spread), tokens)[1] == 0
    own, named = verdict(scores + (np.arange(2000) < 400) + spread / 4, tokens)
    assert (own, named) == ("few", pytest.approx(400, abs=20))


def test_a_stray_example_below_the_teachers_does_not_hide_them():
    scores, tokens = noise(0, 2000, 0.002)
    scores[:60] += np.r_[np.ones(20), 0.6, np.linspace(0.4, 0.3, 3), np.zeros(36)]
    scores[100:120] += 0.35
    assert verdict(scores, tokens)[0] == "few"


def test_teachers_of_a_part_of_a_skill_are_named_when_only_the_rest_is_left():
    scores, tokens = noise(0, 2000, 0.002)
    teachers = np.arange(2000) < 20
    assert verdict(scores + 0.4 * teachers, tokens, last=scores - 0.02 * teachers) == ("few", 20)


def test_slight_scores_teach_nothing_but_add_up_to_forgetting():
    scores, tokens = noise(0, 500, 0.002)
    assert verdict(scores + 0.02, tokens) == ("none", 0)
    assert verdict(scores + 0.02, tokens, improved=False) == ("all", 0)


def test_half_of_the_examples_are_neither_few_nor_all():
    scores, tokens = noise(0, 300)
    assert verdict(scores + np.arange(300) % 2, tokens) == ("unclear", 0)
    assert verdict(np.ones(1), np.ones(1)) == ("unclear", 0)
    assert verdict(np.zeros(9), np.ones(9), improved=False) == ("none", 0)


def test_examples_that_ride_a_swing_at_the_first_checkpoint_are_no_culprits():
    scores, tokens = noise(0, 400, 0.002)
    teachers, riders = np.arange(400) < 40, np.arange(400) >= 330
    first = scores + 2.5 * teachers + 2 * riders
    alone = np.stack([first, scores + 0.25 * teachers, scores + 0.04 * teachers])
    order = np.argsort(-alone.mean(0))
    ranked = alone.mean(0)[order], alone[:, order], tokens[order], True
    assert verdict_of(*ranked) == ("few", 110)
    own, places = culprits_of(*ranked)
    assert (own, sorted(order[places])) == ("few", list(range(40)))
