"""Next-token prediction on text that is token ids already."""

import collections
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trace_data.corpus import SPLITS, Sentence, assign_splits
from trace_data.corpus_readers import Files, files_with_splits
from trace_data.errors import DataError, require
from trace_data.split import IGNORED, MAX_SEQUENCE, Split
from trace_data.task import Task

WINDOW = 128
Labels = Mapping[str, np.ndarray]


def in_windows(stream: np.ndarray, window: int) -> np.ndarray:
    """[N, window + 1], padded with -1. Each starts on the last token of the one before."""
    require(len(stream) > 1, "A split of the corpus has under two tokens. Give more text.")
    window = min(window, len(stream) - 1)
    filled = np.pad(stream, (0, -(len(stream) - 1) % window), constant_values=-1)
    return np.lib.stride_tricks.sliding_window_view(filled, window + 1)[::window]


def next_token_split(
    ids: np.ndarray, read: Labels | None = None, written: Labels | None = None
) -> Split:
    """From `ids` [N, T + 1], in which padding is negative.

    `read` [N, T + 1] labels the ids, and `written` [N, T] the targets. With labels, the last token
    is read too, though nothing follows it, so that the probes see every word.
    """
    real = ids >= 0
    scored = real[:, :-1] & real[:, 1:]
    if not (read and written):
        return Split(ids[:, :-1].clip(0), ids[:, 1:].clip(0), scored, mask=scored)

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


def _read(path: Path, window: int, usual: int) -> np.ndarray:
    try:
        ids = np.load(path.expanduser(), allow_pickle=False)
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
    rows = in_windows(ids, window or usual) if ids.ndim == 1 else ids
    if ids.ndim == 2 and 0 < window < ids.shape[1] - 1:
        rows = np.concatenate([in_windows(row, window) for row in ids])
    require(rows.shape[1] <= MAX_SEQUENCE, f"{path} has very long sequences. Give --window.")
    rows = rows[((rows[:, :-1] >= 0) & (rows[:, 1:] >= 0)).any(1)]
    require(len(rows), f"{path} has no sequence of two tokens. Its shape is {list(ids.shape)}.")
    return rows


def ids_task(
    files: Files, *, window: int = 0, usual: int = WINDOW, seed: int = 0, name: str = "ids"
) -> Task:
    """With no `window`, a row is read whole, and one long sequence in windows of `usual`."""
    named = [(_read(path, window, usual), split) for path, split in files_with_splits(files)]
    width, groups = max(rows.shape[1] for rows, _ in named), collections.defaultdict(list)
    for rows, split in named:
        groups[split].append(np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=-1))
    joined = {split: np.concatenate(parts) for split, parts in groups.items()}
    if joined.keys() == {""}:
        rows = joined[""]
        dealt = assign_splits([Sentence([row.tobytes().hex()]) for row in rows], seed)
        sides = np.array([sentence.split for sentence in dealt])
        joined = {split: rows[sides == split] for split in SPLITS if split in sides}
    require(
        {"train", "val"} <= joined.keys() <= SPLITS.keys(),
        "The ids give no train and val splits. Give more distinct sequences, or name each file's "
        "split as in --corpus=val=FILE.",
    )
    splits = {split: next_token_split(rows) for split, rows in joined.items()}
    size = 1 + max(int(rows.max()) for rows in joined.values())
    return Task(splits, name=f"{name}, next_token", vocabulary=size, classes=size)
