"""Results as they are measured: a log for each signal, and an index that says which still hold.

A record is keyed by its signal's key (settings, data, model) and its checkpoint's digest. Records
are only ever added, so going back to old settings finds their results again.
"""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trace_analysis.signals.signal import Signal, settings_of
from trace_analysis.store.files import read_json, write_json
from trace_analysis.store.folder import RunFolder


class Row(NamedTuple):
    """A line of `metrics.csv`, less its step and signal."""

    metric: str
    split: str
    layer: str
    label: str
    value: float
    stderr: float
    note: str


class _Record(NamedTuple):
    offset: int
    live: bool


class SignalLog:
    """One signal's records under one key. Only their places are held in memory."""

    def __init__(self, folder: RunFolder, name: str, key: str) -> None:
        self.path: Path = folder.path / "results" / f"{name}.jsonl"
        self.key = key
        self._records: dict[int, dict[str, _Record]] = {}
        for offset, record in self._scan():
            if record["key"] == key:
                self._note(record, offset)

    def _scan(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            offset = 0
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None  # cut short by a kill or a full disk; it is measured again
                if record is not None:
                    yield offset, record
                offset += len(line)

    def _note(self, record: dict[str, Any], offset: int) -> None:
        by_weights = self._records.setdefault(record["step"], {})
        by_weights[record["weights"]] = _Record(offset, record["live"])

    def has(self, step: int, weights: str) -> bool:
        return weights in self._records.get(step, ())

    def add(self, step: int, weights: str, rows: Sequence[Row], *, live: bool = False) -> None:
        cells = [
            [None if isinstance(x, float) and not math.isfinite(x) else x for x in row]
            for row in rows
        ]
        record = {"step": step, "key": self.key, "weights": weights, "live": live, "rows": cells}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read(1) == b"\n" else b"\n")
            offset = file.tell()
            file.write(json.dumps(record).encode() + b"\n")
        self._note(record, offset)

    def current(self, checkpoints: dict[int, str]) -> Iterator[tuple[int, list[Row]]]:
        """By step: the record of that step's checkpoint, else the last one made during training."""
        if not self._records:
            return
        with self.path.open("rb") as file:
            for step, by_weights in sorted(self._records.items()):
                live = [record for record in by_weights.values() if record.live]
                record = by_weights.get(checkpoints.get(step, ""), max(live, default=None))
                if record is not None:
                    file.seek(record.offset)
                    rows = json.loads(file.readline())["rows"]
                    yield step, [Row(*(math.nan if x is None else x for x in row)) for row in rows]  # type: ignore[arg-type]


@dataclasses.dataclass
class Index:
    """`results/index.json`. Steps are keys of JSON objects there, so they are text."""

    signals: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    checkpoints: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    caveats: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> "Index":
        return cls(**read_json(folder.path / "results" / "index.json"))

    def write(self, folder: RunFolder) -> None:
        write_json(folder.path / "results" / "index.json", dataclasses.asdict(self))

    def register(self, signal: Signal, key: str) -> None:
        self.skipped.pop(signal.name, None)
        self.signals[signal.name] = {
            "key": key,
            "settings": settings_of(signal),
            "stages": list(signal.stages),
            "plots": [dataclasses.asdict(plot) for plot in signal.plots],
            "watch": [dataclasses.asdict(watch) for watch in signal.watch],
        }

    def digests(self) -> dict[int, str]:
        return {int(step): facts["weights"] for step, facts in self.checkpoints.items()}

    def warnings(self) -> list[str]:
        twins: dict[str, list[int]] = {}
        for step, weights in sorted(self.digests().items()):
            twins.setdefault(weights, []).append(step)
        return self.caveats + [
            f"Steps {', '.join(map(str, steps[:-1]))} and {steps[-1]} hold the same weights. "
            "One may have been copied over another."
            for steps in twins.values()
            if len(steps) > 1
        ]

    def rows(self, folder: RunFolder) -> Iterator[tuple[int, str, Row]]:
        digests = self.digests()
        for name, entry in self.signals.items():
            for step, rows in SignalLog(folder, name, entry["key"]).current(digests):
                yield from ((step, name, row) for row in rows)
