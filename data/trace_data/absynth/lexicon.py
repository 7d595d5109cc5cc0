"""Words with a part of speech, a Zipf rank, a cluster and collocation strengths."""

import dataclasses

import numpy as np

SIZES = {"full": 9000, "compact": 600}
ZIPF_EXPONENT = 1.05
# Equation 5 adds this noise, which would swamp all but the first ranks. Here it multiplies.
ZIPF_NOISE = 0.05
CLUSTERS = 8
WITHIN_CLUSTER, ACROSS_CLUSTERS = (0.4, 0.7), (0.05, 0.2)

# Name stem and share. The shares are Table 1's counts. The paper uses CHANGE_VERB and REL without
# listing them, so they get the count of its other small verb classes and of its determiners.
CATEGORIES = {
    "NOUN": ("noun", 2780),
    "TRANSITIVE_VERB": ("transitive_verb", 694),
    "INTRANSITIVE_VERB": ("intransitive_verb", 694),
    "COMMUNICATION_VERB": ("communication_verb", 347),
    "MOTION_VERB": ("motion_verb", 347),
    "CHANGE_VERB": ("change_verb", 347),
    "ADJ": ("adjective", 1388),
    "ADV": ("adverb", 555),
    "LOCATION": ("location", 694),
    "TEMP": ("temporal", 694),
    "PREP": ("preposition", 416),
    "DET": ("determiner", 111),
    "CONJ": ("conjunction", 277),
    "RESULT": ("result", 277),
    "REL": ("rel", 111),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Lexicon:
    """Arrays [V], by category and then by rank."""

    words: np.ndarray
    pos: np.ndarray
    rank: np.ndarray  # from 1, over the whole lexicon
    frequency: np.ndarray
    cluster: np.ndarray

    def collocation(
        self, before: np.ndarray, after: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw equation 6's strengths [len(before), len(after)]."""
        within = self.cluster[before, None] == self.cluster[after]
        draws = rng.random(within.shape, np.float32)
        (low, high), (other_low, other_high) = WITHIN_CLUSTER, ACROSS_CLUSTERS
        return np.where(
            within, low + (high - low) * draws, other_low + (other_high - other_low) * draws
        )


def make_lexicon(size: int, rng: np.random.Generator) -> Lexicon:
    shares = np.array([share for _, share in CATEGORIES.values()])
    counts = np.diff(np.round(np.cumsum(shares) * size / shares.sum()).astype(int), prepend=0)
    numbers = np.concatenate([np.arange(1, count + 1) for count in counts])
    pos = np.repeat(list(CATEGORIES), counts)
    stems = {category: stem for category, (stem, _) in CATEGORIES.items()}
    words = np.array([f"{stems[p]}{n}" for p, n in zip(pos, numbers, strict=True)])
    # Ranks are dealt to categories in proportion to size, so each category is Zipfian in itself.
    rank = 1 + np.argsort(np.argsort(numbers / np.repeat(counts, counts), kind="stable"))
    frequency = rank**-ZIPF_EXPONENT * np.exp(rng.normal(0, ZIPF_NOISE, size))
    return Lexicon(words, pos, rank, frequency / frequency.sum(), rng.integers(CLUSTERS, size=size))
