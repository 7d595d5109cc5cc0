import collections
import json

import numpy as np
import pytest
import scipy.stats

from trace_data import FRAMES, DataError, Frame, generate_corpus
from trace_data.absynth import TIER_PROFILE
from trace_data.absynth.grammar import TIERS, make_lexicon, read_frames


@pytest.fixture(scope="module", params=["full", "compact"])
def corpus(request):
    return generate_corpus(lexicon=request.param)


def shares(items):
    counts = collections.Counter(items)
    return {item: count / counts.total() for item, count in counts.items()}


def tier_shares(corpus):
    found = shares(tier for sentence in corpus for tier in sentence.labels["tiers"])
    return [found[tier] for tier in TIERS]


def test_the_lexicon_is_zipfian_with_table_1s_proportions():
    lexicon = make_lexicon(9000, np.random.default_rng(0))
    assert len(set(lexicon.words)) == 9000
    assert np.polyfit(np.log(lexicon.rank), np.log(lexicon.frequency), 1)[0] == pytest.approx(
        -1.05, abs=0.005
    )
    counts = collections.Counter(lexicon.pos)
    assert counts["NOUN"] / counts["ADJ"] == pytest.approx(2780 / 1388, rel=0.01)
    strengths = lexicon.collocation(np.arange(99), np.arange(99), np.random.default_rng(0))
    within = lexicon.cluster[:99, None] == lexicon.cluster[:99]
    assert 0.05 <= strengths[~within].min() < strengths[~within].max() <= 0.2
    assert 0.4 <= strengths[within].min() < strengths[within].max() <= 0.7


def test_word_counts_follow_zipfs_law(corpus):
    counts = np.sort(list(collections.Counter(t for s in corpus for t in s.tokens).values()))[::-1]
    ranks = np.arange(10, min(1000, len(counts) // 2))
    assert np.polyfit(np.log(ranks), np.log(counts[ranks - 1]), 1)[0] == pytest.approx(
        -1.05, abs=0.1
    )


def test_complexity_mix_frames_and_splits(corpus):
    mix = shares(s.details["complexity"] for s in corpus)
    assert mix == pytest.approx({"simple": 0.55, "medium": 0.35, "complex": 0.1}, abs=0.01)
    assert {s.details["frame"] for s in corpus} == {frame.name for frame in FRAMES}
    assert shares(s.split for s in corpus) == {"train": 0.8, "val": 0.1, "test": 0.1}
    distinct = {tuple(s.tokens) for s in corpus}
    assert len({(tuple(s.tokens), s.split) for s in corpus}) == len(distinct) < len(corpus)
    roles = {
        role
        for s in corpus
        for t, role in zip(s.tokens, s.labels["roles"], strict=True)
        if t == "noun1"
    }
    assert {"AGENT", "PATIENT"} <= roles


def test_each_tier_has_its_entropy_in_the_text(corpus):
    following = collections.defaultdict(collections.Counter)
    for s in corpus:
        for before, word, pos, tier in zip(
            s.tokens, s.tokens[1:], s.labels["pos"][1:], s.labels["tiers"][1:], strict=False
        ):
            # Three frames divide these verbs, and the labels do not say which a clause has.
            if pos != "TRANSITIVE_VERB":
                following[tier, before, pos][word] += 1
    for tier, (low, high) in TIERS.items():
        counts = [
            list(c.values()) for key, c in following.items() if key[0] == tier and c.total() >= 150
        ]
        bits = np.array([scipy.stats.entropy(c, base=2) for c in counts])
        assert len(bits) >= 10
        assert np.mean((low - 0.15 < bits) & (bits < high + 0.15)) > 0.95
        assert low < bits.mean() < high


def test_feedback_steers_the_tiers_to_their_target(corpus):
    assert tier_shares(corpus) == pytest.approx(TIER_PROFILE, abs=0.003)
    other = generate_corpus(10_000, lexicon="compact", tier_profile=(0.2, 0.42, 0.38))
    assert tier_shares(other) == pytest.approx((0.2, 0.42, 0.38), abs=0.01)


def test_logprobs_are_the_frequencies_of_prefixes_and_sentences(corpus):
    seen = collections.defaultdict(list)
    for s in corpus:
        for length, total in enumerate(np.cumsum([*s.logprobs, s.end_logprob]), 1):
            seen[(*s.tokens, "<end>")[:length]].append(np.exp(total))
    expected = {prefix: np.mean(p) * len(corpus) for prefix, p in seen.items()}
    z = np.array(
        [(len(seen[prefix]) - mean) / mean**0.5 for prefix, mean in expected.items() if mean > 15]
    )
    assert len(z) > 100
    assert abs(z.mean()) < 0.2
    assert 0.8 < z.std() < 1.2


def test_a_user_can_add_a_frame(tmp_path):
    frame = {
        "name": "perception",
        "verb": "COMMUNICATION_VERB",
        "subject": "EXPERIENCER",
        "core": "NOUN:STIMULUS:high",
    }
    (tmp_path / "frames.json").write_text(json.dumps([frame]))
    corpus = generate_corpus(500, lexicon="compact", frames=read_frames(tmp_path / "frames.json"))
    assert {"EXPERIENCER", "STIMULUS", "AGENT"} <= {
        role for s in corpus for role in s.labels["roles"]
    }
    with pytest.raises(DataError, match="POS:ROLE:tier"):
        Frame("x", "MOTION_VERB", "AGENT", "NOUN:THEME")
    with pytest.raises(DataError, match="cannot give the high entropy tier"):
        generate_corpus(
            100, lexicon="compact", frames=[Frame("x", "MOTION_VERB", "AGENT", "DET:OTHER:high")]
        )
