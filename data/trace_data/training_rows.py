"""Which rows of a run's training split are which records of a file, told by their tokens."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trace_data.errors import require
from trace_data.split import Split, arrays_of
from trace_data.task import token_inputs

Found = dict[int, Sequence[int]]  # by a record's place, its rows


class Rows(NamedTuple):
    """One record, as it is read by itself."""

    place: int
    split: Split
    rows: range


def rows_by_place(
    name: str, records: Callable[[], Iterable[Rows]], split: Split, special: Sequence[int]
) -> Found:
    """A record that the split lacks is left out. `special` tokens may differ between the two."""
    found = _in_own_rows(records(), split, special)
    matched = sum(map(len, found.values()))
    if matched < len(split) and _is_of_tokens(split) and (windows := _in_windows(records(), split)):
        return windows
    require(
        2 * matched >= len(split),
        f"{name} is not what this run was trained on: its records are only {matched:,} of the "
        f"{len(split):,} rows of the training split. Give the one file that was the run's "
        "--corpus, unchanged. A sample of windows (--max_examples) cannot be traced to records.",
    )
    return found


def _is_of_tokens(split: Split) -> bool:
    is_ids = token_inputs(split) is split.inputs
    return is_ids and split.inputs.shape == split.targets.shape == split.weights.shape


def _key(split: Split, row: int, special: Sequence[int]) -> bytes:
    """Of what a row holds, however much padding it has."""
    if _is_of_tokens(split):
        stop = np.flatnonzero(split.weights[row]).max(initial=0) + 1
        ids = np.append(split.inputs[row, :stop], split.targets[row, stop - 1])
        parts = [ids[~np.isin(ids, special)].astype(np.int32)]
    else:
        real = split.branches >= 0 if split.mask is None else split.mask
        arrays = [*arrays_of(split.inputs), split.targets]
        parts = [x[row][real[row]] if x.shape[:2] == real.shape else x[row] for x in arrays]
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()


def _in_own_rows(records: Iterable[Rows], split: Split, special: Sequence[int]) -> Found:
    """Where a row holds one record or a piece of one. Copies take their rows in turn."""
    free = collections.defaultdict(list)
    for row in reversed(range(len(split))):
        free[_key(split, row, special)].append(row)
    found: Found = {}
    for place, own, rows in records:
        keys = [_key(own, row, special) for row in rows]
        if all(len(free.get(key, ())) >= n for key, n in collections.Counter(keys).items()):
            found[place] = [free[key].pop() for key in keys]
    return found


def _stream(split: Split, rows: slice) -> np.ndarray:
    """The tokens that these windows were cut from. All but the first are predicted once."""
    return np.append(split.inputs[rows][0, 0], split.targets[rows][split.weights[rows] > 0])


def _in_windows(records: Iterable[Rows], split: Split) -> Found:
    """Where the records that were not held out were joined in order, and cut. Empty if not so."""
    stream, ends = _stream(split, slice(None)), np.count_nonzero(split.weights, axis=1).cumsum()
    found: Found = {}
    start = 0
    for place, own, rows in records:
        if not _is_of_tokens(own):
            break
        ids = _stream(own, slice(rows.start, rows.stop))
        if np.array_equal(stream[start : start + len(ids)], ids):
            first, last = np.searchsorted(ends, [start, start + len(ids) - 1])
            found[place], start = range(first, last + 1), start + len(ids)
    return found if start == len(stream) else {}
