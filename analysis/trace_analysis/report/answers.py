"""What `explain` found, in a few sentences for the first screen and a section for each change."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.answers import Answer
from trace_analysis.report import confirmation, examples, parts
from trace_analysis.report.document import Block, Claim, Heading, Link, Timeline
from trace_analysis.report.words import numbers
from trace_analysis.store.stored_run import StoredRun


def _when(answer: Answer, run: StoredRun, time: Timeline) -> str:
    subject, span = answer.subject, time.span(answer.before, answer.after)
    series = run.metrics[subject.key]
    start, end = numbers(np.interp([answer.before, answer.after], *series[:2]).tolist())
    if not subject.is_skill:
        return f"The validation loss went from {start} to {end} between {span}."
    went = "improved" if subject.improved else "got worse"
    if answer.parts and not answer.parts.changed:
        went = "did not clearly change"
    measure = subject.key.metric
    return f"{answer.skill} {went} between {span}: its {measure} went from {start} to {end}."


def sentences(answer: Answer, run: StoredRun) -> dict[str, str]:
    """By what each answers: "when", "parts", "data" and "forks". Only those that are known."""
    time = Timeline(run.unit, run.steps_per_unit, np.array([]))
    said = {"when": _when(answer, run, time)}
    if answer.parts:
        said["parts"] = parts.sentence(answer.parts)
    if answer.data:
        said["data"] = examples.sentence(answer.data)
    if answer.confirmation:
        said["forks"] = confirmation.sentence(answer.confirmation, time)
    elif answer.data and answer.data.culprits:
        said["forks"] = "This is unconfirmed: no fork has finished. Repeat `explain`."
    return said


def _titles(answer: Answer, time: Timeline) -> tuple[str, str]:
    """Of its sections on parts and on data."""
    name = answer.skill
    if not answer.subject.is_skill:
        name = f"the change in the loss between {time.span(answer.before, answer.after)}"
    elif not answer.subject.improved:
        name = f"the decline of {name}"
    verb = "taught" if answer.subject.improved and answer.subject.is_skill else "made"
    return f"Which parts carry {name}", f"Which data {verb} {name}"


def opening(answers: Sequence[Answer], run: StoredRun, time: Timeline) -> dict[str, list[Claim]]:
    claims = []
    for answer in answers:
        evidence = zip(("parts", "data"), _titles(answer, time), strict=True)
        said = sentences(answer, run)
        links = [Link(name, to=title) for name, title in evidence if name in said]
        claims.append(Claim(" ".join(said.values()), links))
    return {"Explained": claims}


def sections(answers: Sequence[Answer], time: Timeline) -> Iterator[Block]:
    for answer in answers:
        of_parts, of_data = _titles(answer, time)
        if answer.parts:
            yield Heading(of_parts)
            yield from parts.section(answer.parts)
        if answer.data:
            yield Heading(of_data)
            yield from examples.section(answer.data)
        if answer.confirmation:
            yield from confirmation.section(answer.confirmation, time)
