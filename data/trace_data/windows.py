"""A long sequence of ids, cut into the windows that a model reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_data.errors import require

WINDOW = 128
# A task's notes. Run folders hold them, and `task_differences` looks for the first two there.
AS_WRITTEN = "The model reads its tokenizer's own ids for the text as it is written."
OPENED = "Every window opens with the tokenizer's start token."
SAMPLED = "A large split is a random sample of its text (--max_examples)."
NOT_ITS_SPLITS = "'train' and 'val' are parts of this corpus, whatever the model was trained on."


class Windows(NamedTuple):
    """Each is [N, T + 1]. A window reads all but its last id, and predicts all but its first."""

    ids: np.ndarray  # negative for padding
    added: np.ndarray  # true for a start token that the sequence does not have there

    def rows(self, chosen: np.ndarray | slice) -> "Windows":
        return Windows(self.ids[chosen], self.added[chosen])


def whole(ids: np.ndarray) -> Windows:
    return Windows(ids, np.zeros(ids.shape, bool))


def joined(parts: Sequence[Windows], width: int = 0) -> Windows:
    """Padded to the widest, or to `width`."""
    width = max(width, *(part.ids.shape[1] for part in parts))

    def stacked(arrays: Sequence[np.ndarray], fill: int) -> np.ndarray:
        gaps = [((0, 0), (0, width - array.shape[1])) for array in arrays]
        return np.concatenate(
            [np.pad(x, gap, constant_values=fill) for x, gap in zip(arrays, gaps, strict=True)]
        )

    return Windows(stacked([p.ids for p in parts], -1), stacked([p.added for p in parts], False))


def predicted_in(window: int, start: Sequence[int]) -> int:
    """How many tokens a window predicts if it has to be given its `start`."""
    require(window > len(start), "The window has no room after the start token. Give a longer one.")
    return window - len(start)


def window_places(stream: np.ndarray, window: int, start: Sequence[int]) -> np.ndarray:
    """[N, window + 1] places in `stream`, with -1 for an added `start` and for padding.

    Each window goes on from the last token of the one before, so every token but the first is
    predicted once, after the token that it follows.
    """
    firsts, gaps, first, least = [], [], 0, predicted_in(window, start)
    while first < len(stream) - 1:
        is_open = stream[first : first + len(start)].tolist() == list(start)
        firsts.append(first)
        gaps.append(0 if is_open else len(start))
        first += window if is_open else least
    width = min(window + 1, len(stream) + gaps[0])
    steps = np.arange(width, dtype=np.int32) - np.array(gaps, np.int32)[:, None]
    places = np.array(firsts, np.int32)[:, None] + steps
    return np.where((steps >= 0) & (places < len(stream)), places, -1)


def at_places(stream: np.ndarray, places: np.ndarray, start: Sequence[int]) -> Windows:
    ids, is_opened = np.where(places >= 0, stream[places], -1), places[:, 0] < 0
    added = np.zeros(ids.shape, bool)
    ids[is_opened, : len(start)], added[is_opened, : len(start)] = start, True
    return Windows(ids, added)


def in_windows(stream: np.ndarray, window: int, start: Sequence[int] = ()) -> Windows:
    """Each opens with `start`, since a model that always had it in training fails without it."""
    require(len(stream) > 1, "A split of the corpus has under two tokens. Give more text.")
    return at_places(stream, window_places(stream, window, start), start)


def one_window_each(streams: np.ndarray, start: Sequence[int]) -> Windows:
    """Of [N, T] ids. One that opens with `start` already is padded, so all predict as many."""
    count, length = streams.shape
    gaps = [0 if ids[: len(start)].tolist() == list(start) else len(start) for ids in streams]
    steps = np.arange(length + len(start)) - np.array(gaps)[:, None]
    places = length * np.arange(count)[:, None] + steps
    return at_places(streams.ravel(), np.where((steps >= 0) & (steps < length), places, -1), start)


def drawn(count: int, seed: int) -> np.ndarray:
    """The order in which a sample takes `count` things."""
    return np.random.default_rng([seed, 3]).permutation(count)
