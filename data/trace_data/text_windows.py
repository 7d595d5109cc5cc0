"""Documents, joined and cut into windows of a tokenizer's ids: all of them, or a random sample.

A sampled window starts at a token that is drawn by itself, as standard errors assume, and every
token has the same chance, however many characters it takes. Only a little text is tokenised for
that. A slot is a few characters at a random place, and a token is drawn among those that begin in
slots.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trace_data import token_ids
from trace_data.errors import require
from trace_data.progress import WORTH_A_BAR, progress_bar
from trace_data.sampling import END_OF_DOCUMENT, Passages
from trace_data.token_ids import Windows
from trace_data.tokenizer import Tokenizer

# A token is about four characters. So a split is sampled only where that leaves half of it out.
CHARACTERS_TO_SAMPLE = 8
TOO_FEW_TOKENS = "The text has too few tokens to be sampled. Give --max_examples=0."
_BATCH = 2**18  # characters. A tokenizer holds some hundred bytes for each token that it gives
_SLOT = 48  # characters
# Text that is cut at any character may be tokenised otherwise near the cut, so this many characters
# more are read on each side: where tokens are only counted, and where the model is given them.
_COUNTING_MARGIN, _MARGIN = 24, 96
_SLOTS_AT_ONCE = 1024
_REACH = 5  # characters for each token that is wanted, at the first try
# So no slot gives two windows, unless it holds over so many times the usual number of tokens.
_PASSAGES_FOR_A_WINDOW = 8
_MOST_MISSING = 0.001  # of a sample's tokens, where passages end before their windows do

Token = tuple[int, int]  # a slot, and the token's number among those that begin in it
Read = Callable[[int, int, int], str]  # the text from so far before a slot's start to so far after


def encodings(texts: Sequence[str], tokenizer: Tokenizer, split: str) -> Iterator[Any]:
    """Made in batches of about equal size, so that the memory in use does not grow with them."""
    ends = np.cumsum(list(map(len, texts)))
    edges = [0, *(np.flatnonzero(np.diff(ends // _BATCH)) + 1).tolist(), len(texts)]
    is_slow = ends[-1] >= WORTH_A_BAR
    with progress_bar(f"tokenise {split}", len(texts), " texts", shown=is_slow) as bar:
        for first, stop in itertools.pairwise(edges):
            yield from tokenizer.encode(texts[first:stop])
            bar.update(stop - first)


def all_windows(texts: Sequence[str], tokenizer: Tokenizer, window: int, split: str) -> Windows:
    documents = map(tokenizer.framed, encodings(texts, tokenizer, split))
    stream = np.fromiter(itertools.chain.from_iterable(documents), np.int32)
    return token_ids.in_windows(stream, window, tokenizer.start)


def sampled_windows(
    texts: Sequence[str], tokenizer: Tokenizer, window: int, split: str, count: int, seed: int
) -> Windows:
    """Of texts that are all at hand, so that slots can be drawn until there are enough.

    A slot is drawn with a number below the most tokens that any holds, and is kept if it has a
    token of that number.
    """
    edges = [0, *itertools.accumulate(len(text) + 1 for text in texts)]
    read, rng = functools.partial(_in_ring, texts, edges), np.random.default_rng([seed, 3])
    slots: list[int] = []
    sizes: list[int] = []
    shares, kept = np.empty(0), np.empty(0, int)
    with progress_bar(
        f"tokenise {split}", count, " windows", shown=edges[-1] >= WORTH_A_BAR
    ) as bar:
        while len(kept) < count:
            slots += rng.integers(edges[-1], size=_SLOTS_AT_ONCE).tolist()
            sizes += _sizes(read, slots[-_SLOTS_AT_ONCE:], tokenizer)
            require(any(sizes), TOO_FEW_TOKENS)
            shares = np.append(shares, rng.random(_SLOTS_AT_ONCE))
            numbers = (shares * max(sizes)).astype(int)
            kept = np.flatnonzero(numbers < sizes)
        tokens = [(slots[index], int(numbers[index])) for index in kept[:count]]
        ids = _ids_from(read, tokens, tokenizer, window, np.inf, bar)
    return token_ids.one_window_each(ids, tokenizer.start)


def _in_ring(texts: Sequence[str], edges: Sequence[int], slot: int, before: int, after: int) -> str:
    """Of the documents end to end, and the first after the last, so that none is near an edge."""
    first, stop, parts = slot - before, slot + after, []
    while first < stop:
        place = first % edges[-1]
        index = bisect.bisect(edges, place) - 1
        offset = place - edges[index]
        parts.append(texts[index][offset : offset + stop - first])
        first += edges[index + 1] - place
    return END_OF_DOCUMENT.join(parts)


def passages_for(count: int, window: int, reach: int, rng: np.random.Generator) -> Passages:
    """Enough for `count` windows, of up to `reach` characters for each token."""
    length = _MARGIN + _SLOT + reach * (window + 1) + _MARGIN
    least = CHARACTERS_TO_SAMPLE * count * window
    return Passages(_PASSAGES_FOR_A_WINDOW * count, length, least, rng)


def passage_windows(
    passages: Passages, tokenizer: Tokenizer, window: int, split: str, rng: np.random.Generator
) -> Windows | None:
    """Of what `passages_for` kept, each with one slot. None if they are too short for that.

    Tokens are taken at even steps through the slots, which are in a random order.
    """

    def read(slot: int, before: int, after: int) -> str:
        return passages[slot][_MARGIN - before : _MARGIN + after]

    count, reach = len(passages) // _PASSAGES_FOR_A_WINDOW, len(passages[0]) - 2 * _MARGIN
    with progress_bar(f"tokenise {split}", count, " windows") as bar:
        edges = np.cumsum([0, *_sizes(read, range(len(passages)), tokenizer)])
        require(edges[-1] >= count, TOO_FEW_TOKENS)
        drawn = (np.arange(count) * edges[-1] + rng.integers(edges[-1])) // count
        slots = np.searchsorted(edges, drawn, "right") - 1
        tokens = list(zip(slots.tolist(), (drawn - edges[slots]).tolist(), strict=True))
        ids = _ids_from(read, tokens, tokenizer, window, reach, bar)
    if (ids < 0).mean() > _MOST_MISSING:
        return None
    return token_ids.one_window_each(ids[ids[:, 1] >= 0], tokenizer.start)


def _sizes(read: Read, slots: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    return list(map(len, _beginning(read, slots, tokenizer, _SLOT, _COUNTING_MARGIN)))


def _ids_from(
    read: Read, tokens: Sequence[Token], tokenizer: Tokenizer, window: int, most: float, bar: Any
) -> np.ndarray:
    """[tokens, T] ids from each of those on, with -1 for any that lie past `most` characters."""
    length = token_ids.predicted_in(window, tokenizer.start) + 1
    ids = np.full((len(tokens), length), -1, np.int32)
    short, reach = np.arange(len(tokens)), _SLOT + _REACH * length
    while len(short):
        slots = [tokens[index][0] for index in short.tolist()]
        found = _beginning(read, slots, tokenizer, int(min(reach, most)), _MARGIN)
        for index, own in zip(short.tolist(), found, strict=True):
            row = own[tokens[index][1] :][:length]
            ids[index, : len(row)] = row
            bar.update(int(len(row) == length or reach >= most))
        short, reach = np.flatnonzero((ids[:, -1] < 0) & (reach < most)), 2 * reach
    return ids


def _beginning(
    read: Read, slots: Sequence[int], tokenizer: Tokenizer, reach: int, margin: int
) -> Iterator[list[int]]:
    """For each slot, the ids of the tokens that begin within `reach` characters of its start."""
    at_once, opening = 1 + _BATCH // (reach + 2 * margin), [0] * len(tokenizer.start)
    for first in range(0, len(slots), at_once):
        batch = slots[first : first + at_once]
        parts = [read(slot, margin, reach + margin).split(END_OF_DOCUMENT) for slot in batch]
        encoded = iter(tokenizer.encode([text for own in parts for text in own]))
        for own in parts:
            found, place = [], -margin
            # A part that was cut gets start and end tokens too, but those lie in the margins.
            for text, encoding in zip(own, encoded, strict=False):
                begins = [*opening, *(begin for begin, _ in encoding.offsets)]
                pairs = itertools.zip_longest(
                    tokenizer.framed(encoding), begins, fillvalue=len(text)
                )
                found += [token for token, begin in pairs if 0 <= place + begin < reach]
                place += len(text) + 1
            yield found
