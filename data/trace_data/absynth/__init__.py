"""ABSynth: sentences sampled from semantic frames (TRACE, appendix A), with exact probabilities."""

import collections
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from trace_data.absynth.grammar import (
    COMPLEXITIES,
    FRAMES,
    SIZES,
    TIERS,
    Frame,
    Lexicon,
    Slot,
    Template,
    make_lexicon,
    templates,
)
from trace_data.corpus import Sentence, assign_splits
from trace_data.errors import require

PAPERS_TOKENS = 279_984  # the positions that TRACE fits its probes on, by its table 4
# The paper asks for a target share of words in each tier, and does not give one.
TIER_PROFILE = (0.25, 0.40, 0.35)
_BLOCK = 250  # sentences between updates of the feedback
_GAIN = 2.0
_MAX_CORRECTION = 2.0
_CANDIDATES = 40
_MARGIN = 0.1  # bits kept clear of a tier's edges


def generate_corpus(
    sentences: int = 25_000,
    *,
    lexicon: str = "full",
    frames: Sequence[Frame] = FRAMES,
    tier_profile: Sequence[float] = TIER_PROFILE,
    seed: int = 0,
) -> list[Sentence]:
    """Sample an ABSynth corpus: synthetic sentences whose labels and probabilities are known.

    Each sentence fills a template, which is a sequence of slots made from a `Frame`. About 55% are
    simple (a bare clause), 35% medium (with modifiers or the frame's extension) and 10% complex
    (with a second clause). The text does not show its template t, so a word's probability is

        p(w_i | w_<i) = sum_t p(t) p(w_<=i | t) / sum_t p(t) p(w_<i | t).

    Args:
        sentences: How many to sample, at least 10. A sentence may occur more than once.
        lexicon: `full` (9,000 words) or `compact` (600). The compact one gives a model a smaller
            embedding and head, but has too few words in some categories for a slot of high entropy.
        frames: The kinds of event to write about.
        tier_profile: The target shares of words in the low, medium and high entropy tiers, which
            should sum to 1. The choice of templates is steered towards it every 250 sentences, so a
            small corpus, or a profile that the frames cannot supply, will miss it.
        seed: Decides the lexicon, the sentences and the splits. Two seeds give two different
            languages, not two samples of one.

    Returns:
        The sentences, split 80/10/10 into `train`, `val` and `test`, with all copies of one in the
        same split. Each has the labels `pos`, `roles` and `tiers`, its `logprobs` and
        `end_logprob`, and the details `frame` and `complexity`.

    Raises:
        DataError: If the lexicon is unknown or has too few words for a slot, if two frames share a
            name, or if `sentences` is under 10.

    Examples:
        >>> from trace_data import generate_corpus
        >>> corpus = generate_corpus(100, lexicon="compact")
        >>> sum(sentence.split == "train" for sentence in corpus)
        80
        >>> sorted(corpus[0].labels)
        ['pos', 'roles', 'tiers']
        >>> len(corpus[0].logprobs) == len(corpus[0].tokens)
        True
    """
    require(lexicon in SIZES, f"Unknown lexicon {lexicon!r}. Choose from {list(SIZES)}.")
    require(sentences >= 10, f"{sentences} sentences cannot be split 80/10/10; ask for 10 or more.")
    rng = np.random.default_rng([seed, 0])
    choices = _Choices(make_lexicon(SIZES[lexicon], rng), frames, seed)
    forms = templates(frames)
    chosen, priors = _choose_templates(forms, sentences, tier_profile, rng)
    corpus: dict[int, Sentence] = {}
    for index in np.unique(chosen):
        form, rows = forms[index], np.flatnonzero(chosen == index)
        words = _fill(form.slots, len(rows), choices, rng)
        logprobs = _logprobs(words, form.slots, forms, priors[rows // _BLOCK], choices)
        pos, roles, tiers, _ = zip(*form.slots, strict=True)
        labels = {"pos": pos, "roles": roles, "tiers": tiers}
        details = {"frame": form.frame, "complexity": form.complexity}
        texts = choices.lexicon.words[words].tolist()
        for row, tokens, logs in zip(rows.tolist(), texts, logprobs.round(6).tolist(), strict=True):
            corpus[row] = Sentence(
                tokens, labels, logprobs=logs[:-1], end_logprob=logs[-1], details=details
            )
    return assign_splits([corpus[row] for row in range(sentences)], seed)


def _choose_templates(
    forms: Sequence[Template], count: int, profile: Sequence[float], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Algorithm 1: each sentence's template [N], and the probabilities used [blocks, templates].

    A tier is in arrears by the number of words that it lacks to have its share of `profile`. After
    each block, templates rich in such tiers gain weight among those of the same complexity. The
    shares of the complexities themselves never move.
    """
    tiers = np.array(
        [[sum(s.tier == tier for s in form.slots) for tier in TIERS] for form in forms]
    )
    surplus = tiers - tiers.sum(1, keepdims=True) * np.asarray(profile)
    kinds = np.array([list(COMPLEXITIES).index(form.complexity) for form in forms])
    base, mix = np.array([form.weight for form in forms]), np.array(list(COMPLEXITIES.values()))
    arrears, chosen, used = np.zeros(len(TIERS)), [], []
    for start in range(0, count, _BLOCK):
        correction = np.clip(_GAIN * arrears / _BLOCK, -_MAX_CORRECTION, _MAX_CORRECTION)
        weights = base * np.exp(surplus @ correction)
        used.append(weights / np.bincount(kinds, weights)[kinds] * mix[kinds])
        chosen.append(rng.choice(len(forms), min(_BLOCK, count - start), p=used[-1]))
        arrears -= surplus[chosen[-1]].sum(0)
    return np.concatenate(chosen), np.array(used)


class _Choices:
    """What may fill a slot after a given word, at the entropy that the slot's tier asks for.

    For each preceding word, a slot's words are put in a random order that favours frequent words
    and strong collocations. Probability falls geometrically along that order, at the rate that
    gives an entropy drawn from within the tier. So each choice is narrow, while the corpus stays
    Zipfian. Tables are made on first use, from seeds that do not depend on the order of use.
    """

    def __init__(self, lexicon: Lexicon, frames: Sequence[Frame], seed: int) -> None:
        self.lexicon, self._frames, self._seed = lexicon, frames, seed
        self._category = functools.cache(lambda pos: np.flatnonzero(lexicon.pos == pos))
        self._candidates = functools.cache(self._rank_candidates)
        self.table = functools.cache(self._table)

    def pool(self, pos: str, frame: str) -> np.ndarray:
        sharers = [other.name for other in self._frames if other.verb == pos]
        words = self._category(pos)
        return words[sharers.index(frame) :: len(sharers)] if frame else words

    def _rng(self, *names: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, *" ".join(names).encode()])

    def _rank_candidates(self, before: str, pos: str, frame: str) -> np.ndarray:
        rng, pool = self._rng(before, pos, frame), self.pool(pos, frame)
        appeal = self.lexicon.collocation(self._category(before), pool, rng)
        appeal *= self.lexicon.frequency[pool].astype(np.float32)
        # Sorting by exponential noise over appeal is the same as drawing words one by one, without
        # replacement, in proportion to their appeal.
        arrival = rng.standard_exponential(appeal.shape, np.float32) / appeal
        count = min(_CANDIDATES, len(pool))
        first = np.argpartition(arrival, count - 1, axis=1)[:, :count]
        order = np.take_along_axis(arrival, first, 1).argsort(1)
        return pool[np.take_along_axis(first, order, 1)]

    def _table(self, before: str, pos: str, frame: str, tier: str) -> tuple[np.ndarray, np.ndarray]:
        """Words and probabilities [contexts, K] after each word of the category `before`."""
        pool = self.pool(pos, frame)
        require(
            len(pool), f"The lexicon has too few {pos} words for every frame. Use the full one."
        )
        if not before:  # the opening word has no context, and follows Zipf's law alone
            frequency = self.lexicon.frequency[pool]
            return pool[None], frequency[None] / frequency.sum()
        words = self._candidates(before, pos, frame)
        (least, most), count = TIERS[tier], words.shape[1]
        low, high = least + _MARGIN, min(most, np.log2(count)) - _MARGIN
        require(
            low < high,
            f"{len(pool)} {pos} words cannot give the {tier} entropy tier. Use a lower tier for "
            "that slot, fewer frames with that verb, or the full lexicon.",
        )
        entropy = self._rng(before, pos, frame, tier).uniform(low, high, len(words))
        return words, _geometric(np.interp(entropy, *_entropy_by_ratio(count)), count)

    def after(self, previous: np.ndarray, before: str, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        """Words and probabilities [N, K] for `slot` after N words of the category `before`."""
        words, shares = self.table(before, slot.pos, slot.frame, slot.tier)
        rows = previous - self._category(before)[0]
        return words[rows], shares[rows]


def _geometric(ratios: np.ndarray, count: int) -> np.ndarray:
    weights = ratios[:, None] ** np.arange(count)
    return weights / weights.sum(1, keepdims=True)


@functools.cache
def _entropy_by_ratio(count: int) -> tuple[np.ndarray, np.ndarray]:
    ratios = np.linspace(0.01, 1, 2000)
    shares = _geometric(ratios, count)
    return -(shares * np.log2(shares)).sum(1), ratios


def _fill(
    slots: Sequence[Slot], count: int, choices: _Choices, rng: np.random.Generator
) -> np.ndarray:
    """Words [count, len(slots)] for one template."""
    opening, shares = choices.table("", slots[0].pos, slots[0].frame, slots[0].tier)
    words = [rng.choice(opening[0], count, p=shares[0])]
    for before, slot in itertools.pairwise(slots):
        options, shares = choices.after(words[-1], before.pos, slot)
        picks = (shares.cumsum(1)[:, :-1] < rng.random((count, 1))).sum(1)
        words.append(options[np.arange(count), picks])
    return np.stack(words, 1)


def _logprobs(
    words: np.ndarray,
    slots: Sequence[Slot],
    forms: Sequence[Template],
    prior: np.ndarray,
    choices: _Choices,
) -> np.ndarray:
    """[N, len(slots) + 1], ending with that of stopping, for the sentences of one template.

    A reader does not know the template, so this sums over all that could have begun this way.
    """
    alive = {index: prior[:, index] for index in range(len(forms))}
    totals = [np.ones(len(words))]
    for at, own in enumerate(slots):
        rivals = collections.defaultdict(list)
        for index in alive:
            if at < len(forms[index].slots) and forms[index].slots[at].pos == own.pos:
                rivals[forms[index].slots[at]].append(index)
        before = slots[at - 1].pos if at else ""
        likelihoods = {slot: _probability(words, at, before, slot, choices) for slot in rivals}
        alive = {
            index: alive[index] * likelihood
            for slot, likelihood in likelihoods.items()
            if likelihood.any()
            for index in rivals[slot]
        }
        totals.append(np.sum(list(alive.values()), 0))
    totals.append(np.sum([p for i, p in alive.items() if len(forms[i].slots) == len(slots)], 0))
    return np.minimum(np.diff(np.log(totals), axis=0).T, 0)


def _probability(
    words: np.ndarray, index: int, before: str, slot: Slot, choices: _Choices
) -> np.ndarray:
    if not before:
        options, shares = choices.table("", slot.pos, slot.frame, slot.tier)
        return np.bincount(options[0], shares[0], len(choices.lexicon.words))[words[:, 0]]
    options, shares = choices.after(words[:, index - 1], before, slot)
    return (shares * (options == words[:, index, None])).sum(1)
