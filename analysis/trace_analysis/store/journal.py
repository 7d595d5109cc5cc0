"""Journals: `results/journal-WRITER.jsonl`, in which each writer says what it found and chose."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trace_analysis.store import format_1, logs
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index
from trace_analysis.store.results import SignalResults
from trace_analysis.store.schemas import Declaration, ModelRecord


def _as_json(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(record)))


class Journal:
    """One writer's view of a folder: the `index` as it was read, with its own changes since.

    Opening one writes nothing, and neither does saying what the index already holds.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.writer = folder, logs.Writer()
        self.index = format_1.read_index(folder)
        self.results = functools.cache(functools.partial(SignalResults, folder))
        journals = sorted(folder.results.glob("journal-*.jsonl"))
        events = [event for path in journals for _, event in logs.scan(path)]
        for event in sorted(events, key=lambda event: event["order"]):
            self.writer.saw(event["order"])
            self.index.apply(event)

    @functools.cached_property
    def _path(self) -> Path:
        self.folder.amend()
        return self.folder.results / f"journal-{self.writer.name}.jsonl"

    def _write(self, kind: str, **fields: Any) -> None:
        self.index.apply(self.writer.append(self._path, {"kind": kind, **fields})[1])

    def note_weights(self, step: int, weights: str, stamp: str) -> None:
        index = self.index
        if (index.weights.get(step), index.stamps.get(step)) != (weights, stamp):
            facts = {"step": step, "weights": weights, "stamp": stamp}
            self._write("weights", **facts, generation=index.generation)
        self.note_damage(step, "")

    def note_damage(self, step: int, message: str) -> None:
        """No message says that the step is sound again."""
        if self.index.damaged.get(step, "") != message:
            self._write("damaged", step=step, message=message, generation=self.index.generation)

    def note_logged(self, step: int, entry: tuple[int, str] | None) -> None:
        if self.index.logged.get(step) != entry:
            self._write("logged", step=step, entry=entry, generation=self.index.generation)

    def set_aside(self, steps: Iterable[int], doubted: Iterable[int] = ()) -> None:
        """They are of another training, or may be if `doubted`. Their results stay in the logs."""
        if steps := sorted(steps):
            self._write("set_aside", steps=steps, doubted=sorted(doubted))

    def note_join(self, step: int) -> None:
        if self.index.last_join != step:
            self._write("join", step=step)

    def note_source(self, source: str, arguments: str) -> None:
        if (self.index.source, self.index.arguments) != (source, arguments):
            self._write("source", source=source, arguments=arguments)

    def note_model(self, model: ModelRecord) -> None:
        if self.index.model != model:
            self._write("model", model=_as_json(model))

    def note_signals(self, names: Sequence[str]) -> None:
        """Fixes their order in tables and reports, whichever is finished first."""
        if new := [name for name in names if name not in self.index.declarations]:
            self._write("signals", names=new)

    def note_due(self, names: Sequence[str], steps: Sequence[int]) -> None:
        """The steps that several workers are to measure between them, or none."""
        if changed := [name for name in names if self.index.due.get(name, []) != list(steps)]:
            self._write("due", names=changed, steps=list(steps))

    def declare(self, declaration: Declaration) -> None:
        """From now on, the signal's results are those under this key."""
        fields, latest = _as_json(declaration), self.index.latest.get(declaration.name)
        if latest != Declaration(**fields):
            self._write("declaration", declaration=fields)
        self.note_skip(declaration.name, "")

    def note_skip(self, name: str, reason: str) -> None:
        if self.index.skips.get(name, "") != reason:
            self._write("skipped", name=name, reason=reason)

    def note_caveats(self, topic: str, texts: Sequence[str]) -> None:
        if self.index.caveats.get(topic, []) != list(texts):
            self._write("caveats", topic=topic, texts=texts)

    def note_stages(self, stages: Sequence[str]) -> None:
        if self.index.stages != list(stages):
            self._write("stages", stages=stages)

    def note_requested(self, settings: Mapping[str, Any]) -> None:
        if self.index.requested != settings:
            self._write("requested", settings=dict(settings))


def read_index(folder: RunFolder) -> Index:
    return Journal(folder).index
