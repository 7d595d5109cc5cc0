"""Measured values: what a signal finds at one step, how that is stored, and series over steps.

A signal's results are in `results/SIGNAL/WRITER.jsonl`, with arrays in files beside the logs. A
record is found by its key, its step and the digest of the weights that were measured. Records are
only ever added, so going back to old settings or old weights finds their results again.

Stages name these series, and `--help` reads stages, so this module must not import JAX.
"""

import collections
import itertools
import math
import uuid
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trace_analysis.store.files import Writer, atomic_write, read_at, scan
from trace_jax.errors import TraceError

_ARRAY_LABELS = ("metric", "split", "layer", "dims", "note")
_ARRAY_PARTS = ("value", "stderr", "flagged")


class Key(NamedTuple):
    """Names a series."""

    signal: str
    metric: str
    split: str = ""
    layer: str = ""
    label: str = ""

    @property
    def path(self) -> str:
        return "/".join(filter(None, self))


class Row(NamedTuple):
    """A line of `metrics.csv`, less its step and signal."""

    metric: str
    split: str
    layer: str
    label: str
    value: float
    stderr: float
    note: str

    def key(self, signal: str) -> Key:
        return Key(signal, self.metric, self.split, self.layer, self.label)


class Array(NamedTuple):
    """A reading with named dimensions. `stderr` and `flagged` have its shape, where it has them."""

    metric: str
    split: str
    layer: str
    dims: Sequence[str]
    coords: dict[str, np.ndarray]
    value: np.ndarray
    stderr: np.ndarray | None
    flagged: np.ndarray | None
    note: str


class Result(NamedTuple):
    """What one signal found at one checkpoint."""

    rows: list[Row]
    arrays: Sequence[Array] = ()
    parts: Mapping[int, Sequence[float]] = {}  # by the row's index; see `Reading.parts`


class Measured(NamedTuple):
    step: int
    signal: str
    row: Row


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    notes: dict[int, str]  # by step, where there is one

    def where(self, kept: Any) -> "Series":
        return Series(self.steps[kept], self.values[kept], self.errors[kept], self.notes)


Metrics = dict[Key, Series]


class Sheet(NamedTuple):
    """The rows of one signal at one step, by column. A run may have millions of rows."""

    step: int
    signal: str
    names: tuple[tuple[str, ...], ...]  # of each row: its metric, split, layer and label
    numbers: np.ndarray  # [2, rows]: the values and their errors
    notes: dict[int, str]  # by the row's index, where there is one


def sheets_of(found: Iterable[tuple[int, str, Sequence[Sequence[Any]]]]) -> Iterator[Sheet]:
    """From steps, signals and their rows, in which None is NaN. Like names are held once."""
    known: dict[Any, Any] = {}
    for step, signal, rows in found:
        if rows:
            *columns, values, errors, notes = zip(*rows, strict=True)
            if (names := known.get(given := tuple(columns))) is None:
                names = known[given] = tuple(zip(*columns, strict=True))
            noted = {index: note for index, note in enumerate(notes) if note}
            yield Sheet(step, signal, names, np.array([values, errors], float), noted)


def _series(table: np.ndarray, notes: dict[int, str]) -> Series:
    steps, values, errors = table.astype(float)
    return Series(steps.astype(int), values, errors, notes)


def series_of(sheets: Iterable[Sheet]) -> Metrics:
    """Each series must come in order of step."""
    pieces: dict[Key, list[np.ndarray]] = collections.defaultdict(list)
    notes: dict[Key, dict[int, str]] = collections.defaultdict(dict)
    for (signal, names), alike in itertools.groupby(sheets, lambda x: (x.signal, x.names)):
        own, keys = list(alike), [Key(signal, *name) for name in names]
        table = np.empty((len(keys), 3, len(own)))
        table[:, 0] = [sheet.step for sheet in own]
        table[:, 1:] = np.array([sheet.numbers for sheet in own]).T
        for key, piece in zip(keys, table, strict=True):
            pieces[key].append(piece)
        for sheet in own:
            for index, note in sheet.notes.items():
                notes[keys[index]][sheet.step] = note
    return {key: _series(np.hstack(parts), notes[key]) for key, parts in pieces.items()}


def collect(measured: Iterable[Measured]) -> Metrics:
    """As `series_of`, and quicker where a step has few rows."""
    numbers: dict[Key, list[float]] = collections.defaultdict(list)
    notes: dict[Key, dict[int, str]] = collections.defaultdict(dict)
    for step, signal, row in measured:
        numbers[key := row.key(signal)] += step, row.value, row.stderr
        if row.note:
            notes[key][step] = row.note
    return {key: _series(np.reshape(x, (-1, 3)).T, notes[key]) for key, x in numbers.items()}


def rows_of(cells: Iterable[Sequence[Any]]) -> list[Row]:
    return [Row._make(math.nan if cell is None else cell for cell in row) for row in cells]


class Record(NamedTuple):
    """Where a result lies, and what it was measured on."""

    key: str
    step: int
    weights: str
    adam: str | None  # the digest of Adam's state, for a signal that reads it
    live: bool  # made during training, perhaps of weights that were never saved
    order: int
    log: Path
    offset: int
    compared: str | None  # names the earlier weights, for a signal that reads them
    version: int  # of the built-in signal that measured it; see `corrections`
    has_parts: bool
    only: frozenset[str] | None = None  # if given, all but these skills' values are left out

    def _shows(self, skill: str) -> bool:
        return self.only is None or skill in self.only

    def cells(self) -> list[list[Any]]:
        """Its rows as they are stored, with None for NaN."""
        rows = read_at(self.log, self.offset)["rows"]
        return rows if self.only is None else [row for row in rows if self._shows(row[3])]

    def rows(self) -> list[Row]:
        return rows_of(self.cells())

    def parts(self, key: Key) -> np.ndarray | None:
        entry = read_at(self.log, self.offset)
        stored = {tuple(entry["rows"][i][:4]): parts for i, parts in entry.get("parts", ())}
        return np.array(stored[key[1:]]) if key[1:] in stored else None

    def parts_of(self, signal: str, keys: Container[Key]) -> dict[Key, np.ndarray]:
        """As `parts`, for many series in one reading."""
        entry = read_at(self.log, self.offset) if self.has_parts else {}
        stored = ((Key(signal, *entry["rows"][i][:4]), x) for i, x in entry.get("parts", ()))
        return {key: np.array(parts, np.float32) for key, parts in stored if key in keys}

    def array_labels(self) -> list[dict[str, Any]]:
        """Of each array, without reading it."""
        arrays = read_at(self.log, self.offset).get("arrays", [])
        return [labels for labels in arrays if self._shows(labels["metric"].partition("/")[2])]

    def array(self, labels: dict[str, Any]) -> Array:
        path = self.log.parent / labels["file"]
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                saved = dict(file)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise TraceError(f"{path} cannot be read ({error}). Delete it and replay.") from error
        return Array(
            **{name: labels[name] for name in _ARRAY_LABELS},
            **{name: saved.get(name) for name in _ARRAY_PARTS},  # type: ignore[arg-type]
            coords={d: saved[f"coords.{d}"] for d in labels["dims"] if f"coords.{d}" in saved},
        )

    def result(self) -> Result:
        return Result(self.rows(), [self.array(labels) for labels in self.array_labels()])


def _record(log: Path, offset: int, entry: dict[str, Any]) -> Record:
    identity = entry["key"], entry["step"], entry["weights"], entry.get("adam")
    place = entry["order"], log, offset
    method = entry.get("compared"), entry.get("version", 1)
    return Record(*identity, entry["live"], *place, *method, "parts" in entry)


class SignalResults:
    """All of one signal's records. Only their places are held in memory."""

    def __init__(self, path: Path, of_format_1: Iterable[tuple[Path, int, dict[str, Any]]]) -> None:
        self._path = path
        self._records: dict[tuple[str, int, str], Record] = {}
        logs = sorted(self._path.glob("*.jsonl"))
        entries = ((log, offset, entry) for log in logs for offset, entry in scan(log))
        found = [
            _record(log, offset, entry)
            for log, offset, entry in itertools.chain(of_format_1, entries)
            # One that has lost an array counts as missing, so a replay measures it again.
            if all((log.parent / array["file"]).exists() for array in entry.get("arrays", ()))
        ]
        for record in sorted(found, key=lambda record: record.order):
            self._keep(record)

    def _keep(self, record: Record) -> None:
        place = record.key, record.step, record.weights
        self._records.pop(place, None)  # so that the newest comes last
        self._records[place] = record

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records.values())

    def find(self, key: str, step: int, weights: str) -> Record | None:
        return self._records.get((key, step, weights))

    def _save_array(self, array: Array) -> dict[str, Any]:
        name = f"arrays/{uuid.uuid4().hex}.npz"
        parts = {part: x for part in _ARRAY_PARTS if (x := getattr(array, part)) is not None}
        parts |= {f"coords.{dim}": ticks for dim, ticks in array.coords.items()}
        with atomic_write(self._path / name, "wb") as file:
            np.savez(file, **parts)
        return {label: getattr(array, label) for label in _ARRAY_LABELS} | {"file": name}

    def add(
        self,
        writer: Writer,
        key: str,
        step: int,
        weights: str,
        result: Result,
        *,
        version: int,
        adam: str | None = None,
        compared: str | None = None,
        live: bool = False,
    ) -> None:
        if replaced := self.find(key, step, weights):
            writer.saw(replaced.order)
        rows = [
            [None if isinstance(x, float) and not math.isfinite(x) else x for x in row]
            for row in result.rows
        ]
        entry = {"step": step, "key": key, "weights": weights, "live": live, "rows": rows}
        if version > 1:
            entry["version"] = version
        if adam is not None:
            entry["adam"] = adam
        if compared is not None:
            entry["compared"] = compared
        if result.parts:
            entry["parts"] = list(result.parts.items())
        if result.arrays:
            entry["arrays"] = [self._save_array(array) for array in result.arrays]
        log = self._path / f"{writer.name}.jsonl"
        self._keep(_record(log, *writer.append(log, entry)))
