"""All that `explain` has found about each change: its parts, its examples, and their forks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from trace_analysis.findings.confirmation import Confirmation, confirmation_of
from trace_analysis.findings.examples import DataFinding, data_finding
from trace_analysis.findings.parts import PartsFinding, parts_finding
from trace_analysis.findings.records import CarryingPart, TeachingExample
from trace_analysis.store.explained import Explained, Subject, explained_in
from trace_analysis.store.stored_run import StoredRun

T = TypeVar("T", CarryingPart, TeachingExample)


@dataclasses.dataclass(frozen=True)
class Answer:
    """Each of the three is None until it has been asked for and is finished."""

    skill: str  # or the title of the loss
    before: int
    after: int
    parts: PartsFinding | None
    data: DataFinding | None
    confirmation: Confirmation | None
    subject: Subject = dataclasses.field(repr=False)


def answer_of(run: StoredRun, explained: Explained) -> Answer:
    subject, data = explained.subject, data_finding(explained)
    found = parts_finding(explained), data, confirmation_of(run, explained, data)
    return Answer(subject.name, subject.before, subject.after, *found, subject)


def answers_of(run: StoredRun) -> tuple[Answer, ...]:
    every = (answer_of(run, explained) for explained in explained_in(run))
    return tuple(answer for answer in every if answer.parts or answer.data)


def _listed(kind: type[T], answer: Answer, row: Any) -> T:
    known = vars(row) | vars(answer)
    return kind(**{field.name: known[field.name] for field in dataclasses.fields(kind)})


def carrying_parts(answers: Sequence[Answer]) -> tuple[CarryingPart, ...]:
    rows = [_listed(CarryingPart, x, row) for x in answers if x.parts for row in x.parts.rows]
    return tuple(sorted(rows, key=lambda row: (row.share is None, -(row.share or 0))))


def teaching_examples(answers: Sequence[Answer]) -> tuple[TeachingExample, ...]:
    rows = [_listed(TeachingExample, x, row) for x in answers if x.data for row in x.data.rows]
    return tuple(sorted(rows, key=lambda row: -row.score))
