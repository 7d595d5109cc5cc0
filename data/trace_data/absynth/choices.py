"""What may fill a slot after a given word, at the entropy that the slot's tier asks for.

For each preceding word, a slot's words are put in a random order that favours frequent words and
strong collocations. Probability falls geometrically along that order, at the rate that gives an
entropy drawn from within the tier. So each choice is narrow, while the corpus stays Zipfian.
"""

import functools
from collections.abc import Sequence

import numpy as np

from trace_data.absynth.frames import TIERS, Frame, Slot
from trace_data.absynth.lexicon import Lexicon
from trace_data.errors import require

_CANDIDATES = 40
_MARGIN = 0.1  # bits kept clear of a tier's edges


def _geometric(ratios: np.ndarray, count: int) -> np.ndarray:
    weights = ratios[:, None] ** np.arange(count)
    return weights / weights.sum(1, keepdims=True)


@functools.cache
def _entropy_by_ratio(count: int) -> tuple[np.ndarray, np.ndarray]:
    ratios = np.linspace(0.01, 1, 2000)
    shares = _geometric(ratios, count)
    return -(shares * np.log2(shares)).sum(1), ratios


class Choices:
    """Tables are made on first use, from seeds that do not depend on the order of use."""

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
        """Words and probabilities [N, K] for `slot` after the N words `previous`."""
        words, shares = self.table(before, slot.pos, slot.frame, slot.tier)
        if not before:
            shape = len(previous), words.shape[1]
            return np.broadcast_to(words, shape), np.broadcast_to(shares, shape)
        rows = previous - self._category(before)[0]
        return words[rows], shares[rows]
