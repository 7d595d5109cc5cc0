"""Next-token prediction on token ids: their windows, `.npy` files, and sequences that repeat."""

import collections
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trace_data.corpus import SPLITS, random_splits
from trace_data.errors import DataError, require
from trace_data.formats import Files, files_with_splits
from trace_data.progress import progress_bar
from trace_data.sampling import sample_of_each, split_by_hash
from trace_data.split import IGNORED, MAX_SEQUENCE, Split
from trace_data.task import Task

WINDOW = 128
# A task's notes. Run folders hold them, and `task_differences` looks for the first two there.
AS_WRITTEN = "The model reads its tokenizer's own ids for the text as it is written."
OPENED = "Every window opens with the tokenizer's start token."
SAMPLED = "A large split is a random sample of its text (--max_examples)."
STREAMED = "The sample was drawn as the corpus was read."
NOT_ITS_SPLITS = "'train' and 'val' are parts of this corpus, whatever the model was trained on."
_BLOCK = 2**21  # ids that are read at a time from a file that is sampled
Labels = Mapping[str, np.ndarray]
Start = Callable[[], Sequence[int]]  # finding a tokenizer may take a download


def next_token_split(
    ids: np.ndarray,
    added: np.ndarray | None = None,
    read: Labels | None = None,
    written: Labels | None = None,
) -> Split:
    """From `ids` [N, T + 1], with negative padding. What follows an `added` id is not scored.

    `read` [N, T + 1] labels the ids, and `written` [N, T] the targets. With labels, the last token
    is read too, though nothing follows it, so that the probes see every word.
    """
    real = ids >= 0
    followed = real[:, :-1] & real[:, 1:]
    scored = followed if added is None else followed & ~added[:, :-1]
    if not (read and written):
        return Split(ids[:, :-1].clip(0), ids[:, 1:].clip(0), scored, mask=followed)
    width = ids.shape[1]
    return Split(
        ids.clip(0),
        _widened(ids[:, 1:].clip(0), width, 0),
        _widened(scored, width, 0),
        annotations=read,
        target_annotations={name: _widened(labels, width, -1) for name, labels in written.items()},
        mask=real,
    )


class Windows(NamedTuple):
    """Each is [N, T + 1]. A window reads all but its last id, and predicts all but its first."""

    ids: np.ndarray  # negative for padding
    added: np.ndarray  # true for a start token that the sequence does not have there

    def rows(self, chosen: np.ndarray | slice) -> "Windows":
        return Windows(self.ids[chosen], self.added[chosen])


def in_windows(stream: np.ndarray, window: int, start: Sequence[int] = ()) -> Windows:
    """Each opens with `start`, since a model that always had it in training fails without it."""
    require(len(stream) > 1, "A split of the corpus has under two tokens. Give more text.")
    return at_places(stream, window_places(stream, window, start), start)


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


def predicted_in(window: int, start: Sequence[int]) -> int:
    """How many tokens a window predicts if it has to be given its `start`."""
    require(window > len(start), "The window has no room after the start token. Give a longer one.")
    return window - len(start)


def at_places(stream: np.ndarray, places: np.ndarray, start: Sequence[int]) -> Windows:
    ids, is_opened = np.where(places >= 0, stream[places], -1), places[:, 0] < 0
    added = np.zeros(ids.shape, bool)
    ids[is_opened, : len(start)], added[is_opened, : len(start)] = start, True
    return Windows(ids, added)


def one_window_each(streams: np.ndarray, start: Sequence[int]) -> Windows:
    """Of [N, T] ids. One that opens with `start` already is padded, so all predict as many."""
    count, length = streams.shape
    gaps = [0 if ids[: len(start)].tolist() == list(start) else len(start) for ids in streams]
    steps = np.arange(length + len(start)) - np.array(gaps)[:, None]
    places = length * np.arange(count)[:, None] + steps
    return at_places(streams.ravel(), np.where((steps >= 0) & (steps < length), places, -1), start)


def _joined(parts: Sequence[Windows], width: int = 0) -> Windows:
    """Padded to the widest, or to `width`."""
    width = max(width, *(part.ids.shape[1] for part in parts))
    ids = np.concatenate([_widened(part.ids, width, -1) for part in parts])
    return Windows(ids, np.concatenate([_widened(part.added, width, False) for part in parts]))


def _widened(array: np.ndarray, width: int, fill: int) -> np.ndarray:
    return np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=fill)


def drawn(count: int, seed: int) -> np.ndarray:
    """The order in which a sample takes `count` things."""
    return np.random.default_rng([seed, 3]).permutation(count)


def holds_ids(files: Files) -> bool:
    return any(path.suffix.lower() == ".npy" for path, _ in files_with_splits(files))


def ids_task(
    files: Files,
    *,
    window: int = 0,
    usual: int = WINDOW,
    start: Start = tuple,
    max_examples: int = 0,
    seed: int = 0,
    name: str = "ids",
    streams: bool = False,
) -> Task:
    """With no `window`, a row is read whole, and one long sequence in windows of `usual`.

    A split of over twice `max_examples`, if that is given, is a random sample of so many. If it
    `streams`, files of so many rows that one split must be that large are never held whole.
    """
    named, name = files_with_splits(files), f"{name}, next_token"
    read = functools.partial(_read, window=window, usual=usual, start=functools.cache(start))
    if streams and max_examples and len({bool(split) for _, split in named}) == 1:
        blocks = ((split, rows) for path, split in named for rows in read(path, _BLOCK))
        if task := _streamed(blocks, max_examples, seed, name):
            return task
    groups: dict[str, list[Windows]] = collections.defaultdict(list)
    for path, split in named:
        groups[split] += read(path, sys.maxsize)
    width = max(rows.ids.shape[1] for parts in groups.values() for rows in parts)
    by_split = {split: _joined(parts, width) for split, parts in groups.items()}
    if by_split.keys() == {""}:
        by_split = _dealt(by_split[""], seed)
    require(
        {"train", "val"} <= by_split.keys() <= SPLITS.keys(),
        "The ids give no train and val splits. Give more distinct sequences, or name each file's "
        "split as in --corpus=val=FILE.",
    )
    size = 1 + max(int(rows.ids.max()) for rows in by_split.values())
    samples = {
        split: rows.rows(drawn(len(rows.ids), seed)[:max_examples])
        for split, rows in by_split.items()
        if 0 < 2 * max_examples < len(rows.ids)
    }
    notes = [OPENED] if any(rows.added.any() for rows in by_split.values()) else []
    if samples:
        notes.append(SAMPLED)
    splits = {split: next_token_split(*rows) for split, rows in (by_split | samples).items()}
    return Task(splits, name=name, vocabulary=size, classes=size, notes=notes)


def _streamed(
    blocks: Iterable[tuple[str, Windows]], count: int, seed: int, name: str
) -> Task | None:
    """None if the rows are few enough to be held, or too few differ to give train and val."""
    total = size = 0

    def dealt() -> Iterator[tuple[str, tuple[bytes, bytes]]]:
        nonlocal total, size
        for split, rows in blocks:
            total, size = total + len(rows.ids), max(size, 1 + int(rows.ids.max()))
            for ids, added in zip(*(map(np.ndarray.tobytes, part) for part in rows), strict=True):
                # Copies may have more or less padding of -1 after them.
                yield split or split_by_hash(ids.rstrip(b"\xff"), seed), (ids, added)

    def window_of(ids: bytes, added: bytes) -> Windows:
        return Windows(np.frombuffer(ids, np.int32)[None], np.frombuffer(added, bool)[None])

    sample = sample_of_each(dealt(), count, seed)
    if total <= len(SPLITS) * 2 * count or not {"train", "val"} <= sample.keys():
        return None
    width = max(len(added) for rows in sample.values() for _, added in rows)
    kept = {
        s: _joined([window_of(*row) for row in sample[s]], width) for s in SPLITS if s in sample
    }
    notes = [OPENED] if any(rows.added.any() for rows in kept.values()) else []
    splits = {split: next_token_split(*rows) for split, rows in kept.items()}
    return Task(splits, name=name, vocabulary=size, classes=size, notes=[*notes, SAMPLED, STREAMED])


def _mapped(path: Path) -> np.ndarray:
    try:
        ids = np.lib.format.open_memmap(path.expanduser(), "r")
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Save the ids with numpy.save."
        ) from error
    require(
        ids.dtype.kind in "iu" and ids.ndim in (1, 2) and ids.size,
        f"{path} must hold integers, as [sequences, positions] or as one long sequence.",
    )
    return ids


def _blocks(path: Path, size: int, length: int) -> Iterator[np.ndarray]:
    """Of about `size` ids: whole rows, or whole windows of `length` from one long sequence."""
    count, *row = _mapped(path).shape
    step = max(1, size // row[0]) if row else length * max(1, size // length)
    overlap = 0 if row else 1  # a window goes on from the last token of the one before
    with progress_bar(
        f"read {path.name}", count, " rows" if row else " ids", shown=count > step
    ) as bar:
        for first in range(0, max(1, count - overlap), step):
            # A new map each time, or else every page that was read would count as memory in use.
            ids = np.asarray(_mapped(path)[first : min(count, first + step + overlap)])
            require(
                np.isin(ids[ids < 0], (-1, IGNORED)).all() and ids.max() < 2**31,
                f"{path} holds ids from {ids.min()} to {ids.max()}. Only -1 and -100 mark padding; "
                "an integer type that is too narrow gives other negative ids.",
            )
            yield ids.astype(np.int32)
            bar.update(min(step, count - first))


def _read(path: Path, size: int, window: int, usual: int, start: Start) -> Iterator[Windows]:
    """The windows of each block of about `size` ids."""
    shape, length, is_empty = _mapped(path).shape, window or usual, True
    blocks = functools.partial(_blocks, path, size, length)
    opening = _start_in(blocks(), start()) if len(shape) == 1 else ()
    for ids in blocks():
        if ids.ndim == 1:
            rows = _cut(ids, length, opening)
        elif 0 < window < ids.shape[1] - 1:
            rows = _joined([_cut(row, window, _start_in([row], start())) for row in ids])
        else:
            rows = Windows(ids, np.zeros(ids.shape, bool))
        require(
            rows.ids.shape[1] <= MAX_SEQUENCE, f"{path} has very long sequences. Give --window."
        )
        rows = rows.rows(np.flatnonzero(((rows.ids[:, :-1] >= 0) & (rows.ids[:, 1:] >= 0)).any(1)))
        if len(rows.ids):
            is_empty = False
            yield rows
    require(not is_empty, f"{path} has no sequence of two tokens. Its shape is {list(shape)}.")


def _start_in(blocks: Iterable[np.ndarray], start: Sequence[int]) -> Sequence[int]:
    """Ids that never hold the tokenizer's `start` were made without it, so they get none."""
    return start if start and any(np.isin(start, ids).all() for ids in blocks) else ()


def _cut(ids: np.ndarray, window: int, start: Sequence[int]) -> Windows:
    if not start or len(real := np.flatnonzero(ids >= 0)) < 2:
        return in_windows(ids, window)
    return in_windows(ids[real[0] : real[-1] + 1], window, start)


def _dealt(rows: Windows, seed: int) -> dict[str, Windows]:
    sides = np.array(random_splits([row.tobytes() for row in rows.ids], seed))
    return {split: rows.rows(sides == split) for split in SPLITS if split in sides}


def induction_task(sequences: int, seed: int) -> Task:
    """Blocks of distinct random tokens, said over and over, which take an induction head."""
    vocabulary, length = 64, 32
    # With one period, a head that always looks so many places back would solve the task.
    shortest, longest = 6, 14
    rng = np.random.default_rng([seed, 4])
    blocks = rng.permuted(np.tile(np.arange(vocabulary, dtype=np.int8), (sequences, 1)), axis=1)
    periods = rng.integers(shortest, longest, (sequences, 1), endpoint=True)
    ids = np.take_along_axis(blocks, np.arange(length + 1) % periods, 1).astype(np.int32)
    held_out = round(SPLITS["val"] * sequences)
    note = (
        f"Each sequence repeats a block of {shortest} to {longest} distinct random tokens, "
        f"out of {vocabulary}."
    )
    return Task(
        {"train": next_token_split(ids[held_out:]), "val": next_token_split(ids[:held_out])},
        name="Repeated blocks, next_token",
        vocabulary=vocabulary,
        classes=vocabulary,
        notes=[note],
    )
