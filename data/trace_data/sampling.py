"""Random samples of a stream whose length is not known, in memory that does not grow with it."""

import collections
import hashlib
import heapq
import random
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from trace_data.corpus import SPLITS

T = TypeVar("T")
# Ends each document where several are joined. Half a character is in no text that is `encodable`.
END_OF_DOCUMENT = "\ud800"


def split_by_hash(content: bytes, seed: int) -> str:
    """80/10/10 at random, with all copies on the same side though none is remembered."""
    digest = hashlib.sha256(b"%d:%b" % (seed, content)).digest()
    share = int.from_bytes(digest[:8]) / 2**64
    if share < SPLITS["train"]:
        return "train"
    return "val" if share < SPLITS["train"] + SPLITS["val"] else "test"


def sample_of_each(items: Iterable[tuple[str, T]], count: int, seed: int) -> dict[str, list[T]]:
    """Up to `count` items of each split, in a random order: those that drew the highest numbers."""
    rng = random.Random(seed)
    heaps: dict[str, list[tuple[float, int, T]]] = collections.defaultdict(list)
    for index, (split, item) in enumerate(items):
        keep = heapq.heappush if len(heaps[split]) < count else heapq.heappushpop
        keep(heaps[split], (rng.random(), index, item))
    return {split: [item for *_, item in sorted(heap)] for split, heap in heaps.items()}


class Passages:
    """`count` passages of `length` characters, from documents that are added one by one.

    The documents lie end to end, with the first after the last. Each passage starts at a place
    that is drawn by itself, with the same chance for every place. Until there are over `least`
    characters, none is drawn and `waiting` holds every document.
    """

    def __init__(self, count: int, length: int, least: int, rng: np.random.Generator) -> None:
        self.waiting: list[str] = []
        self.is_sampled = False
        self._length, self._least, self._rng = length, max(least, length), rng
        self._kept = [b""] * count  # as UTF-8, which is half the size of most such strings
        self._opening = self._rest = ""
        self._waiting_size = self._places = 0

    def add(self, text: str) -> None:
        self.waiting.append(text)
        self._waiting_size += len(text)
        if self._waiting_size > self._least:
            self._draw()

    def finish(self) -> "Passages":
        """After which they can be read by their numbers, which are in a random order."""
        self._draw(self._opening)
        return self

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> str:
        return self._kept[index].decode(errors="surrogatepass")

    def _draw(self, after: str = "") -> None:
        """Each passage moves to the new text with the chance that is that text's share of all."""
        text = self._rest + END_OF_DOCUMENT.join([*self.waiting, after])
        new = len(text) - self._length  # places that have a whole passage after them
        self._places += new
        places = self._rng.integers(self._places, size=len(self._kept))
        for index in np.flatnonzero(places < new).tolist():
            passage = text[places[index] : places[index] + self._length]
            self._kept[index] = passage.encode(errors="surrogatepass")
        self._opening, self._rest = self._opening or text[: self._length], text[new:]
        self.waiting, self._waiting_size, self.is_sampled = [], 0, True
