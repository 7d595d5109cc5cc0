"""Documents, joined and cut into windows: all of them, or a random sample of them."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trace_data.errors import require
from trace_data.progress import progress_bar
from trace_data.tokenizer import Tokenizer
from trace_data.windows import Windows, in_windows, one_window_each, predicted_in

_BATCH = 2**18  # characters. A tokenizer holds some hundred bytes for each token that it gives
_SLOT = 48  # characters
# Text that is cut at any character may be tokenised otherwise near the cut, so this many characters
# more are read on each side: where tokens are only counted, and where the model is given them.
_COUNTING_MARGIN, _MARGIN = 24, 96
_SLOTS_AT_ONCE = 1024
_REACH = 5  # characters for each token that is wanted, at the first try


def batches(texts: Sequence[str]) -> Iterator[slice]:
    """Of about equal size, so that the memory in use does not grow with the corpus."""
    numbers = np.cumsum(list(map(len, texts))) // _BATCH
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(texts)]
    return itertools.starmap(slice, itertools.pairwise(edges))


def _stream(documents: Iterable[list[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(documents), np.int32)


def all_windows(texts: Sequence[str], tokenizer: Tokenizer, window: int, title: str) -> Windows:
    parts = []
    with progress_bar(title, "document", sum(map(len, texts)), total=len(texts)) as bar:
        for batch in batches(texts):
            parts.append(_stream(tokenizer.documents(texts[batch])))
            bar.update(batch.stop - batch.start)
    return in_windows(np.concatenate(parts), window, tokenizer.start)


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The documents end to end, and the first after the last, so that no token is near an edge.

    Each has a place for each character, and one more for its end token.
    """

    texts: Sequence[str]
    edges: Sequence[int]
    tokenizer: Tokenizer

    def _parts(self, first: int, stop: int) -> Iterator[tuple[int, str]]:
        """Of the documents between two places, each with its own."""
        while first < stop:
            place = first % self.edges[-1]
            index = bisect.bisect(self.edges, place) - 1
            offset = place - self.edges[index]
            yield first, self.texts[index][offset : offset + stop - first]
            first += self.edges[index + 1] - place

    def tokens(self, firsts: Sequence[int], length: int, margin: int) -> Iterator[list[int]]:
        """For each place, the ids of the tokens that begin within `length` from it."""
        parts = [list(self._parts(first - margin, first + length + margin)) for first in firsts]
        encodings = iter(self.tokenizer.encode([text for own in parts for _, text in own]))
        opening = [0] * len(self.tokenizer.start)
        for first, own in zip(firsts, parts, strict=True):
            found = []
            # A part that was cut gets start and end tokens too, but those lie in the margins.
            for (place, text), encoding in zip(own, encodings, strict=False):
                ids = self.tokenizer.framed(encoding)
                begins = [*opening, *(begin for begin, _ in encoding.offsets)]
                pairs = itertools.zip_longest(ids, begins, fillvalue=len(text))
                found += [token for token, begin in pairs if 0 <= place + begin - first < length]
            yield found


def _drawn_tokens(ring: _Ring, count: int, seed: int) -> list[tuple[int, int]]:
    """Each is a slot's place, and a token's number among those that begin in that slot.

    A slot is drawn with a number below the most that any holds, and is kept if it has a token of
    that number. So every token has the same chance, however many characters it takes.
    """
    rng = np.random.default_rng([seed, 3])
    slots: list[int] = []
    sizes: list[int] = []
    shares, kept = np.empty(0), np.empty(0, int)
    while len(kept) < count:
        slots += rng.integers(ring.edges[-1], size=_SLOTS_AT_ONCE).tolist()
        sizes += map(len, ring.tokens(slots[-_SLOTS_AT_ONCE:], _SLOT, _COUNTING_MARGIN))
        require(any(sizes), "The text has too few tokens to be sampled. Give --max_examples=0.")
        shares = np.append(shares, rng.random(_SLOTS_AT_ONCE))
        numbers = (shares * max(sizes)).astype(int)
        kept = np.flatnonzero(numbers < sizes)
    return [(slots[index], int(numbers[index])) for index in kept[:count]]


def _onward(ring: _Ring, tokens: Sequence[tuple[int, int]], length: int, reach: int) -> np.ndarray:
    """[tokens, length] ids, from each of those on."""
    found = ring.tokens([slot for slot, _ in tokens], reach, _MARGIN)
    rows = [ids[number : number + length] for ids, (_, number) in zip(found, tokens, strict=True)]
    if short := [index for index, row in enumerate(rows) if len(row) < length]:
        again = _onward(ring, [tokens[index] for index in short], length, 2 * reach)
        for index, row in zip(short, again.tolist(), strict=True):
            rows[index] = row
    return np.array(rows, np.int32)


def sampled_windows(
    texts: Sequence[str], tokenizer: Tokenizer, window: int, title: str, count: int, seed: int
) -> Windows:
    """`count` windows, each from a token that is drawn by itself, as standard errors assume."""
    ring = _Ring(texts, [0, *itertools.accumulate(len(text) + 1 for text in texts)], tokenizer)
    length = predicted_in(window, tokenizer.start) + 1
    reach, parts = _SLOT + _REACH * length, []
    at_once = 1 + _BATCH // reach
    with progress_bar(title, "window", ring.edges[-1], total=count) as bar:
        tokens = _drawn_tokens(ring, count, seed)
        for first in range(0, count, at_once):
            parts.append(_onward(ring, tokens[first : first + at_once], length, reach))
            bar.update(len(parts[-1]))
    return one_window_each(np.concatenate(parts), tokenizer.start)
