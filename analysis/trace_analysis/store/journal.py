"""Journals, and the index that is worked out from them.

In `results/journal-WRITER.jsonl` each writer says what it found and chose, as events. The index
says which results hold now. It is never stored: every reader applies all the events, in order.
"""

import bisect
import copy
import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

from trace_analysis.store import format1
from trace_analysis.store.files import Writer, scan
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import SignalResults
from trace_analysis.store.schemas import LIVE, Declaration, ModelRecord
from trace_jax.computation_record import Computation


@dataclasses.dataclass
class Index:
    # The one training that the folder shows: the digest of the weights at each of its steps.
    weights: dict[int, str] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)  # those steps, in order
    stamps: dict[int, str] = field(default_factory=dict)  # of the checkpoints that held them
    # For a Trainer's checkpoint, the last entry in its log: that entry's step and its digest.
    logged: dict[int, tuple[int, str]] = field(default_factory=dict)
    damaged: dict[int, str] = field(default_factory=dict)
    source: str = ""  # where a user's checkpoints were last read
    arguments: str = ""  # the digest of the arguments of the Trainer that saved them
    last_join: int = -1  # the last step that later ones were joined to without proof
    # The index as it was each time that steps were set aside, oldest first.
    _before: list["Index"] = field(default_factory=list)
    doubted: list[int] = field(default_factory=list)  # in those: the steps that went without proof
    # Counts the times that steps were set aside. A writer that has not seen the latest is still at
    # work on the training before, so what it says about steps is ignored.
    generation: int = 0
    models: dict[str, ModelRecord] = field(default_factory=dict)  # by id; the current one last
    first_model: ModelRecord | None = None
    declarations: dict[str, list[Declaration]] = field(default_factory=dict)  # oldest first
    due: dict[str, list[int]] = field(default_factory=dict)  # of signals that workers share
    skips: dict[str, str] = field(default_factory=dict)
    caveats: dict[str, list[str]] = field(default_factory=dict)  # by topic
    stages: list[str] = field(default_factory=list)  # thresholds, beside those in the run's config
    requested: dict[str, Any] = field(default_factory=dict)  # signals' settings, from the trainer

    def apply(self, event: dict[str, Any]) -> None:
        """`Journal` has a method that writes each kind."""
        if event.get("generation", self.generation) != self.generation:
            return
        match event:
            case {"kind": "weights", "step": step, "weights": weights, "stamp": stamp}:
                if step not in self.weights:
                    bisect.insort(self.steps, step)
                self.weights[step], self.stamps[step] = weights, stamp
                self.damaged.pop(step, None)
            case {"kind": "logged", "step": step, "entry": entry}:
                _set_or_clear(self.logged, step, entry and tuple(entry))
            case {"kind": "damaged", "step": step, "message": message}:
                _set_or_clear(self.damaged, step, message)
            case {"kind": "set_aside", "steps": steps}:
                self._before.append(self._copy(doubted=event.get("doubted", steps)))
                self.generation += 1
                for facts in (self.weights, self.stamps, self.logged, self.damaged):
                    for step in steps:
                        facts.pop(step, None)
                self.steps = sorted(self.weights)
            case {"kind": "join", "step": step}:
                self.last_join = step
            case {"kind": "source", "source": source}:
                self.source, self.arguments = source, event.get("arguments", "")
            case {"kind": "model", "model": fields}:
                model = ModelRecord(
                    **fields | {"computation": Computation(**fields["computation"])}
                )
                self.models.pop(model.id, None)
                self.models[model.id] = model
                if self.first_model is None and not model.contradicts_format_1:
                    self.first_model = model
            case {"kind": "signals", "names": names}:
                for name in names:
                    self.declarations.setdefault(name, [])
            case {"kind": "due", "names": names, "steps": steps}:
                for name in names:
                    _set_or_clear(self.due, name, steps)
            case {"kind": "declaration", "declaration": fields}:
                self.declarations.setdefault(fields["name"], []).append(Declaration(**fields))
                self.skips.pop(fields["name"], None)
            case {"kind": "skipped", "name": name, "reason": reason}:
                _set_or_clear(self.skips, name, reason)
            case {"kind": "caveats", "topic": topic, "texts": texts}:
                _set_or_clear(self.caveats, topic, texts)
            case {"kind": "stages", "stages": stages}:
                self.stages = stages
            case {"kind": "requested", "settings": settings}:
                self.requested = settings

    def _copy(self, doubted: list[int]) -> "Index":
        fields: dict[str, Any] = {name: copy.copy(value) for name, value in vars(self).items()}
        fields["declarations"] = {name: [declared] for name, declared in self.latest.items()}
        return dataclasses.replace(Index(**fields), _before=[], doubted=doubted)

    @property
    def set_aside(self) -> list["Index"]:
        """The other trainings that the folder has shown, the latest first."""
        found = [self]
        for earlier in reversed(self._before):
            if not any(earlier.weights.items() <= later.weights.items() for later in found):
                found.append(earlier)
        return found[1:]

    @property
    def model(self) -> ModelRecord | None:
        return next(reversed(self.models.values()), None)

    @property
    def latest(self) -> dict[str, Declaration]:
        """Each signal as it was last measured."""
        return {name: history[-1] for name, history in self.declarations.items() if history}

    def is_of_current_model(self, declaration: Declaration) -> bool:
        if self.model is None:
            return True
        if declaration.model not in self.models:
            return not self.model.contradicts_format_1
        return self.models[declaration.model].computes_as(self.model)

    def _outdated(self, declaration: Declaration) -> str:
        """Why its results may not be shown beside the others, if so."""
        if not self.is_of_current_model(declaration):
            return "its results are of another model or loss; replay it with this one"
        if any(self.weights.get(int(s)) != digest for s, digest in declaration.anchors.items()):
            return "its results read checkpoints that have since been replaced; replay it"
        return ""

    @property
    def signals(self) -> dict[str, Declaration]:
        """Those whose results hold."""
        return {name: d for name, d in self.latest.items() if not self._outdated(d)}

    @property
    def skipped(self) -> dict[str, str]:
        """The others, and those that could not be measured, each with the reason."""
        return {n: why for n, d in self.latest.items() if (why := self._outdated(d))} | self.skips

    def warnings(self) -> list[str]:
        twins: dict[str, list[int]] = {}
        for step, weights in sorted(self.weights.items()):
            if self.stamps[step] != LIVE:
                twins.setdefault(weights, []).append(step)
        cautions = [text for texts in self.caveats.values() for text in texts]
        cautions += [declared.caution for declared in self.signals.values() if declared.caution]
        return cautions + [
            f"Steps {', '.join(map(str, steps[:-1]))} and {steps[-1]} hold the same weights. "
            "One may have been copied over another."
            for steps in twins.values()
            if len(steps) > 1
        ]


def _set_or_clear(facts: dict[Any, Any], name: Any, value: Any) -> None:
    if value:
        facts[name] = value
    else:
        facts.pop(name, None)


def _as_json(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(record)))


class Journal:
    """One writer's view of a folder: the `index` as it was read, with its own changes since.

    Opening one writes nothing, and neither does saying what the index already holds.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.writer, self.index = folder, Writer(), Index()
        self.results = functools.cache(
            lambda name: SignalResults(folder.results / name, format1.results(folder.path, name))
        )
        for event in format1.events(folder.path):
            self.index.apply(event)
        journals = sorted(folder.results.glob("journal-*.jsonl"))
        events = [event for path in journals for _, event in scan(path)]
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
