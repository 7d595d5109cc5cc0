"""A run as findings and reports read it. Nothing here is unpickled, and no named code imported."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.logs.log import Log
from trace_analysis.store import corrections, logs
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import (
    Array,
    Key,
    Measured,
    Metrics,
    Record,
    Row,
    Sheet,
    rows_of,
    series_of,
    sheets_of,
)
from trace_analysis.store.schemas import Declaration, earlier_read_by
from trace_data import Skill, Task
from trace_data.storage import unchanged_names

_SKILLS = "skills"


def _method(declared: Declaration) -> tuple[object, ...]:
    """All that its results depend on but its own data."""
    version = str(declared.version).partition(" ")[0]
    return declared.built_in, declared.model, declared.settings, version


class StoredRun:
    """The folder as it was when this was made."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest, self.progress = folder, folder.manifest(), folder.progress()
        journal = Journal(folder)
        self.index = journal.index
        self._results = {name: journal.results(name) for name in self.index.latest}
        self.keys = {name: declared.key for name, declared in self.index.signals.items()}
        # A user's own signal may have the name that logged series go by.
        self.kept_logs = logs.KeptLogs() if LOG in self.keys else logs.load(self._log_file())

    def _log_file(self) -> Path:
        """Of a Trainer's, the latest that is of the training that the folder shows."""
        steps, weights = reversed(self.index.steps), self.index.weights
        files = (self.folder.trainer_log(step, weights[step]) for step in steps)
        return next(filter(Path.exists, files), self.folder.logs)

    @property
    def logs(self) -> list[Log]:
        return self.kept_logs.logs

    @functools.cached_property
    def logged(self) -> Metrics:
        """Those of `metrics` that are from the logs. Their steps are not checkpoints."""
        return self.kept_logs.metrics()

    @functools.cached_property
    def sheets(self) -> list[Sheet]:
        """What the signals measured, in the order of `rows`."""
        records = ((signal, x) for signal in self.keys for x in self.records(signal))
        return list(sheets_of((x.step, name, self._cells_of(name, x)) for name, x in records))

    @functools.cached_property
    def measured(self) -> Metrics:
        """The rest of `metrics`, which signals measured."""
        return series_of(self.sheets)

    @functools.cached_property
    def metrics(self) -> Metrics:
        return self.measured | self.logged

    @property
    def unit(self) -> str:
        """What time is counted in."""
        return "epoch" if self.manifest.epoch_steps else "step"

    @property
    def steps_per_unit(self) -> int:
        return self.manifest.epoch_steps or 1

    @functools.cached_property
    def task(self) -> Task | None:
        return self.folder.task() if self.folder.has_task else None

    def skills(self) -> list[Skill]:
        """Those that the results of the `skills` signal are of, with the examples that it read."""
        declared = self.index.signals.get(_SKILLS)
        if declared is None or not declared.built_in:
            return []
        examples = declared.settings.get("examples", 0)
        return [skill.sample(examples) for skill in self._skills_of(declared)]

    def _skills_of(self, declared: Declaration) -> list[Skill]:
        return self.folder.skills(str(declared.version).partition(" ")[2])

    @functools.cached_property
    def _earlier_scores(self) -> dict[int, Record]:
        """By step, of skills that are unchanged since they were scored beside other ones.

        So adding a skill does not hide the others at checkpoints that have been deleted.
        """
        now, found = self.index.signals.get(_SKILLS), dict[int, Record]()
        if now is None or not now.built_in:
            return found
        lacking = self.index.weights.keys() - {x.step for x in self._stored(_SKILLS, now.key)}
        for old in {old.key: old for old in self.index.declarations[_SKILLS]}.values():
            records = [x for x in self._stored(_SKILLS, old.key) if x.step in lacking]
            if records and _method(old) == _method(now):
                same = unchanged_names(self._skills_of(old), self._skills_of(now))
                found |= {x.step: x._replace(only=same) for x in records if same}
        return found

    def _stored(self, signal: str, key: str | None) -> list[Record]:
        if signal not in self._results or not key:
            return []
        results, steps = self._results[signal], sorted(self.index.weights.items())
        return [record for step, weights in steps if (record := results.find(key, step, weights))]

    def records(self, signal: str, key: str | None = None) -> list[Record]:
        """By step, those of the folder's training; by default under the signal's current key."""
        stored = self._stored(signal, key or self.keys.get(signal))
        if signal != _SKILLS or key not in (None, self.keys.get(signal)):
            return stored
        return sorted([*stored, *self._earlier_scores.values()], key=lambda record: record.step)

    def rows(self, keys: Mapping[str, str] | None = None) -> Iterator[Measured]:
        """Of the signals under those keys; by default under their current ones, and of the logs."""
        for signal, key in (self.keys if keys is None else keys).items():
            for record in self.records(signal, key):
                for row in rows_of(self._cells_of(signal, record)):
                    yield Measured(record.step, signal, row)
        if keys is None:
            yield from self.logged_rows()

    def logged_rows(self) -> Iterator[Measured]:
        for key, series in self.logged.items():
            for step, value, error in zip(*(x.tolist() for x in series[:3]), strict=True):
                yield Measured(step, LOG, Row(*key[1:], value, error, series.notes.get(step, "")))

    @functools.cached_property
    def _start(self) -> str:
        return self.index.weights[self.index.steps[0]]

    def _cells_of(self, signal: str, record: Record) -> Sequence[Sequence[Any]]:
        """Comparisons with two starts make no one curve, so only those with today's are shown."""
        if (record.compared or "").partition(":")[0] in ("", self._start):
            return record.cells()
        reads = self.index.latest[signal].needs_earlier
        note = "undefined: it was measured from another start than the other steps"
        return [
            row._replace(value=math.nan, note=note)
            if earlier_read_by(row.metric, reads) == "start"
            else row
            for row in record.rows()
        ]

    def _record(self, signal: str, step: int) -> Record | None:
        own = self._results[signal].find(self.keys[signal], step, self.index.weights[step])
        return own or (self._earlier_scores.get(step) if signal == _SKILLS else None)

    def parts(self, key: Key, step: int) -> np.ndarray | None:
        """Of one value of `metrics`, if its signal gave them."""
        record = None if key in self.logged else self._record(key.signal, step)
        return record.parts(key) if record else None

    def array(self, signal: str, metric: str, step: int) -> Array | None:
        if (record := self._record(signal, step)) is None:
            return None
        return next((record.array(x) for x in record.array_labels() if x["metric"] == metric), None)

    def superseded(self) -> Iterator[tuple[str, Record]]:
        """The records of other settings, models or weights, each with its signal's name."""
        for signal, results in self._results.items():
            shown = set(self.records(signal))  # a record that is shown in part is not among them
            yield from ((signal, record) for record in results if record not in shown)

    def _steps_left_out(self) -> dict[str, set[int]]:
        """By signal, the steps of this training that were measured only under another key."""
        shown = {signal: {record.step for record in self.records(signal)} for signal in self.keys}
        left_out: dict[str, set[int]] = {}
        for signal, record in self.superseded():
            of_this_training = self.index.weights.get(record.step) == record.weights
            missed = record.step not in shown[signal] if signal in shown else record.live
            if of_this_training and missed:
                left_out.setdefault(signal, set()).add(record.step)
        return left_out

    def _uncorrected(self) -> Counter[tuple[str, str]]:
        """By signal and fault, how many of the results that are shown may still have it."""
        return Counter(
            (signal, one.fault)
            for signal, declared in self.index.signals.items()
            for record in self.records(signal)
            for one in corrections.faults_in(record, declared, self.index.model)
        )

    def outstanding(self) -> dict[str, set[int]]:
        """By signal, the steps that the workers of a shared replay have yet to measure."""
        index = self.index
        left = {
            signal: set(steps)
            - index.damaged.keys()
            - {r.step for r in self._stored(signal, self.keys.get(signal))}
            for signal, steps in index.due.items()
            if signal not in index.skips
        }
        return {signal: steps for signal, steps in left.items() if steps}

    @functools.cached_property
    def warnings(self) -> list[str]:
        found = self.index.warnings() + [
            f"{signal} was measured at {len(steps):,} more steps with other settings, code or "
            "model. Those values are kept, and return if you go back."
            for signal, steps in self._steps_left_out().items()
        ]
        found += [
            f"At {count:,} of its steps, {signal} was stored by an earlier release, and {fault}. "
            "Replay measures it again wherever a checkpoint was kept."
            for (signal, fault), count in self._uncorrected().items()
        ]
        if left := self.outstanding():
            found.append(
                f"A replay in shards is unfinished: {len(set().union(*left.values())):,} "
                f"checkpoints still lack {', '.join(left)}. Wait for the other workers, or replay "
                "those without a shard to measure the rest."
            )
        if self.manifest.trained_here and (current := self.index.model):
            trained = self.index.first_model or current
            if current.contradicts_format_1 or not trained.computes_as(current):
                found.append("These values are of another model or loss than was trained.")
        return found
