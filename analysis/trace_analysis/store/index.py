"""The index: which results hold. It is never stored, but worked out from the writers' journals."""

import copy
import dataclasses
from dataclasses import field
from typing import Any

from trace_analysis.store.schemas import Declaration, ModelRecord
from trace_jax.computation import Computation

LIVE = "live"  # the stamp of weights that were seen during training, and not read from a checkpoint


@dataclasses.dataclass
class Index:
    # The one training that the folder shows: the digest of the weights at each of its steps.
    weights: dict[int, str] = field(default_factory=dict)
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
        return [text for texts in self.caveats.values() for text in texts] + [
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
