"""All that `explain` has found about each change: its parts, its examples, and their forks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trace_analysis.findings.confirmation import Confirmation, confirmation_of
from trace_analysis.findings.examples import DataFinding, data_finding
from trace_analysis.findings.parts import PartsFinding, parts_finding
from trace_analysis.store.explained import Explained, Subject, explained_in
from trace_analysis.store.stored_run import StoredRun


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


def _flat(answer: Answer, row: Any) -> dict[str, Any]:
    return {"skill": answer.skill, **vars(row), "before": answer.before, "after": answer.after}


def part_rows(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """Largest share first."""
    rows = [_flat(x, row) for x in answers if x.parts for row in x.parts.rows]
    return sorted(rows, key=lambda row: (row["share"] is None, -(row["share"] or 0)))


def example_rows(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """Most helpful first."""
    rows = [_flat(x, row) for x in answers if x.data for row in x.data.rows]
    return sorted(rows, key=lambda row: -row["score"])
