"""A run as findings and reports read it. Nothing here is unpickled, and no named code imported."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from trace_analysis.store import corrections
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Array, Key, Measured, Metrics, Record, Row, collect
from trace_analysis.store.schemas import earlier_read_by
from trace_data import Skill, Task


class StoredRun:
    """The folder as it was when this was made."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest, self.progress = folder, folder.manifest(), folder.progress()
        journal = Journal(folder)
        self.index = journal.index
        self._results = {name: journal.results(name) for name in self.index.latest}
        self.keys = {name: declared.key for name, declared in self.index.signals.items()}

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
        declared = self.index.signals.get("skills")
        if declared is None or not declared.built_in:
            return []
        measured = self.folder.skills(str(declared.version).partition(" ")[2])
        return [skill.sample(declared.settings.get("examples", 0)) for skill in measured]

    def records(self, signal: str, key: str | None = None) -> list[Record]:
        """By step, those of the folder's training; by default under the signal's current key."""
        if signal not in self._results or not (key := key or self.keys.get(signal)):
            return []
        results, steps = self._results[signal], sorted(self.index.weights.items())
        return [record for step, weights in steps if (record := results.find(key, step, weights))]

    def rows(self, keys: Mapping[str, str] | None = None) -> Iterator[Measured]:
        for signal, key in (self.keys if keys is None else keys).items():
            for record in self.records(signal, key):
                for row in self._rows_of(signal, record):
                    yield Measured(record.step, signal, row)

    @functools.cached_property
    def _start(self) -> str:
        return self.index.weights[self.index.steps[0]]

    def _rows_of(self, signal: str, record: Record) -> list[Row]:
        """Comparisons with two starts make no one curve, so only those with today's are shown."""
        if (record.compared or "").partition(":")[0] in ("", self._start):
            return record.rows()
        reads = self.index.latest[signal].needs_earlier
        note = "undefined: it was measured from another start than the other steps"
        return [
            row._replace(value=math.nan, note=note)
            if earlier_read_by(row.metric, reads) == "start"
            else row
            for row in record.rows()
        ]

    def _record(self, signal: str, step: int) -> Record | None:
        return self._results[signal].find(self.keys[signal], step, self.index.weights[step])

    def parts(self, key: Key, step: int) -> np.ndarray | None:
        """Of one value of `metrics`, if its signal gave them."""
        record = self._record(key.signal, step)
        return record.parts(key) if record else None

    def array(self, signal: str, metric: str, step: int) -> Array | None:
        if (record := self._record(signal, step)) is None:
            return None
        return next((record.array(x) for x in record.array_labels() if x["metric"] == metric), None)

    @functools.cached_property
    def metrics(self) -> Metrics:
        return collect(self.rows())

    def superseded(self) -> Iterator[tuple[str, Record]]:
        """The records of other settings, models or weights, each with its signal's name."""
        for signal, results in self._results.items():
            shown = set(self.records(signal))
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
            signal: set(steps) - index.damaged.keys() - {r.step for r in self.records(signal)}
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
