"""Next-token prediction on text that is token ids already."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_data.corpus import SPLITS, Sentence, assign_splits
from trace_data.corpus_readers import Files, files_with_splits
from trace_data.errors import DataError, require
from trace_data.split import IGNORED, MAX_SEQUENCE, Split
from trace_data.task import Task
from trace_data.windows import OPENED, SAMPLED, WINDOW, Windows, drawn, in_windows, joined, whole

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

    def longer(array: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(array, ((0, 0), (0, 1)), constant_values=fill)

    return Split(
        ids.clip(0),
        longer(ids[:, 1:].clip(0), 0),
        longer(scored, 0),
        annotations=read,
        target_annotations={name: longer(labels, -1) for name, labels in written.items()},
        mask=real,
    )


def holds_ids(files: Files) -> bool:
    return any(path.suffix.lower() == ".npy" for path, _ in files_with_splits(files))


def _cut(ids: np.ndarray, window: int, start: Sequence[int]) -> Windows:
    """Ids that never hold the tokenizer's `start` were made without it, so they get none."""
    if not start or not np.isin(start, ids).all() or len(real := np.flatnonzero(ids >= 0)) < 2:
        return in_windows(ids, window)
    return in_windows(ids[real[0] : real[-1] + 1], window, start)


def _read(path: Path, window: int, usual: int, start: Start) -> Windows:
    try:
        with path.expanduser().open("rb") as file:
            ids = np.lib.format.read_array(file)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Save the ids with numpy.save."
        ) from error
    require(
        isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim in (1, 2) and ids.size,
        f"{path} must hold integers, as [sequences, positions] or as one long sequence.",
    )
    require(
        np.isin(ids[ids < 0], (-1, IGNORED)).all() and ids.max() < 2**31,
        f"{path} holds ids from {ids.min()} to {ids.max()}. Only -1 and -100 mark padding; an "
        "integer type that is too narrow gives other negative ids.",
    )
    ids = ids.astype(np.int32)
    if ids.ndim == 1:
        rows = _cut(ids, window or usual, start())
    elif 0 < window < ids.shape[1] - 1:
        rows = joined([_cut(row, window, start()) for row in ids])
    else:
        rows = whole(ids)
    require(rows.ids.shape[1] <= MAX_SEQUENCE, f"{path} has very long sequences. Give --window.")
    rows = rows.rows(np.flatnonzero(((rows.ids[:, :-1] >= 0) & (rows.ids[:, 1:] >= 0)).any(1)))
    require(len(rows.ids), f"{path} has no sequence of two tokens. Its shape is {list(ids.shape)}.")
    return rows


def _dealt(rows: Windows, seed: int) -> dict[str, Windows]:
    dealt = assign_splits([Sentence([row.tobytes().hex()]) for row in rows.ids], seed)
    sides = np.array([sentence.split for sentence in dealt])
    return {split: rows.rows(sides == split) for split in SPLITS if split in sides}


def ids_task(
    files: Files,
    *,
    window: int = 0,
    usual: int = WINDOW,
    start: Start = tuple,
    max_examples: int = 0,
    seed: int = 0,
    name: str = "ids",
) -> Task:
    """With no `window`, a row is read whole, and one long sequence in windows of `usual`.

    A split of over twice `max_examples`, if that is given, is a random sample of so many.
    """
    start, groups = functools.cache(start), collections.defaultdict(list)
    for path, split in files_with_splits(files):
        groups[split].append(_read(path, window, usual, start))
    width = max(rows.ids.shape[1] for parts in groups.values() for rows in parts)
    by_split = {split: joined(parts, width) for split, parts in groups.items()}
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
    return Task(splits, name=f"{name}, next_token", vocabulary=size, classes=size, notes=notes)
