"""What `explain` has stored: a folder under `explained/` for each change that was asked about."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trace_analysis.store.files import read_json, write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Key
from trace_analysis.store.schemas import parse
from trace_analysis.store.stored_run import StoredRun
from trace_data import Skill
from trace_data.storage import skills_digest

_EXPLAINED, _SUBJECT, _DATA = "explained", "subject.json", "data.json"


@dataclasses.dataclass(frozen=True)
class Subject:
    """A change in a skill, or in the validation loss, between two checkpoints."""

    name: str  # of the skill or the folder of skills; for the loss, its title
    series: Sequence[str]  # the fields of the `Key` of the run's own curve of its score
    steps: Sequence[int]  # the checkpoints from the one before the change to the one after it
    improved: bool
    weights: Sequence[str] = ()  # the digest of each of those checkpoints
    model: str = ""  # a `ModelRecord.id`
    examples: str = ""  # the digest of the skill; empty for the loss

    @property
    def key(self) -> Key:
        return Key(*self.series)

    @property
    def before(self) -> int:
        return self.steps[0]

    @property
    def after(self) -> int:
        return self.steps[-1]

    @property
    def is_skill(self) -> bool:
        return bool(self.examples)


@dataclasses.dataclass(frozen=True)
class Explained:
    """The path is a hash of the subject, so all that lies there is of its weights and examples."""

    path: Path
    subject: Subject

    @property
    def relative(self) -> str:
        """The path within the run folder, for the report's links."""
        return f"{_EXPLAINED}/{self.path.name}"


def digest_of(skills: Sequence[Skill], name: str) -> str:
    """Of the skill of that name, or the folder's. Empty if there is none."""
    own = [skill for skill in skills if name in (skill.name, skill.group)]
    return skills_digest(own) if own else ""


def begin(folder: RunFolder, subject: Subject) -> Explained:
    """Note that this was the last to be asked about."""
    fields = dataclasses.asdict(subject)
    path = folder.path / _EXPLAINED / hashlib.sha256(repr(fields).encode()).hexdigest()[:12]
    folder.amend()
    write_json(path / _SUBJECT, fields | {"asked": time.time_ns()})
    return Explained(path, subject)


def note_data(folder: RunFolder, flags: Mapping[str, Any]) -> None:
    """The file of training examples that a command was last given, and how to read it."""
    write_json(folder.path / _EXPLAINED / _DATA, flags)


def last_data(folder: RunFolder) -> dict[str, Any]:
    return read_json(folder.path / _EXPLAINED / _DATA)


def _holds(subject: Subject, run: StoredRun) -> bool:
    index = run.index
    if [index.weights.get(step) for step in subject.steps] != list(subject.weights):
        return False
    if index.model and subject.model in index.models:
        return index.models[subject.model].computes_as(index.model)
    return True


def explained_in(run: StoredRun) -> list[Explained]:
    """Those of the training, model and skills that the folder shows; for a skill, its last span."""
    stored = {path: read_json(path) for path in run.folder.path.glob(f"{_EXPLAINED}/*/{_SUBJECT}")}
    skills = run.folder.skills() if stored else []
    latest: dict[object, Explained] = {}
    for path in sorted(stored, key=lambda path: stored[path].get("asked", 0)):
        subject = parse(Subject, stored[path], path)
        is_same = not subject.is_skill or subject.examples == digest_of(skills, subject.name)
        if is_same and _holds(subject, run):
            which = subject.name if subject.is_skill else (subject.before, subject.after)
            latest[which] = Explained(path.parent, subject)
    return sorted(latest.values(), key=lambda one: (one.subject.after, one.subject.name))
