"""What `explain` found, in a few sentences for the first screen and a section for each change."""

from collections.abc import Iterator, Sequence

import numpy as np

from trace_analysis.findings.answers import Answer
from trace_analysis.findings.subjects import (
    accuracy_at_ends,
    opposes_accuracy,
)
from trace_analysis.report import confirmation, examples, parts
from trace_analysis.report.document import Block, Heading, Paragraph, Timeline
from trace_analysis.report.sentences import from_to
from trace_analysis.store.stored_run import StoredRun

_MOST_OF_IT = 0.5


def _ends(answer: Answer, run: StoredRun) -> list[float]:
    return np.interp([answer.before, answer.after], *run.metrics[answer.subject.key][:2]).tolist()


def _went(answer: Answer, run: StoredRun) -> str:
    return f"went {from_to(*_ends(answer, run))}"


def _of_whole(answer: Answer, run: StoredRun) -> str:
    """Empty if the span holds most of the change."""
    values, (start, end) = run.metrics[answer.subject.key].values, _ends(answer, run)
    whole, moved = np.ptp(values[np.isfinite(values)]), abs(end - start)
    if moved >= _MOST_OF_IT * whole:
        return ""
    return f", which is {moved / whole:.0%} of its range in the run"


def _when(answer: Answer, run: StoredRun, time: Timeline) -> str:
    subject, span = answer.subject, time.span(answer.before, answer.after)
    went, measure = _went(answer, run), subject.key.metric
    if not subject.is_skill:
        return f"The validation loss {went} between {span}."
    plainly = f"The {measure} of {answer.skill} {went} between {span}"
    if answer.parts and not answer.parts.changed:
        return f"{plainly}."
    accuracy = [f"{x:.1%}" for x in accuracy_at_ends(run, subject) or ()]
    if opposes_accuracy(run, subject):
        return (
            f"{plainly}, while its accuracy went the other way, from {' to '.join(accuracy)}. It "
            f"is the {measure} that is explained."
        )
    did = "improved" if subject.improved else "got worse"
    said = f"{answer.skill} {did} between {span}: its {measure} {went}{_of_whole(answer, run)}."
    if not accuracy:
        return said
    # A margin can gain much while no answer changes, and "improved" alone would hide that.
    first, last = accuracy
    how = f"stayed at {first}" if first == last else f"went from {first} to {last}"
    return f"{said} Its accuracy {how}."


def in_brief(answer: Answer, run: StoredRun, time: Timeline) -> str:
    """Which change is explained, beside a sentence on the whole skill. A catch is told in full."""
    accuracy = accuracy_at_ends(run, answer.subject)
    if opposes_accuracy(run, answer.subject) or (accuracy and accuracy[0] == accuracy[1]):
        return _when(answer, run, time)
    span = time.span(answer.before, answer.after)
    went = f"{answer.subject.key.metric} {_went(answer, run)}{_of_whole(answer, run)}"
    return f"The change is that between {span}: the {went}."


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


def titles(answer: Answer, time: Timeline) -> dict[str, str]:
    """Of its sections, by the names of `sentences`."""
    name = answer.skill
    if not answer.subject.is_skill:
        name = f"the change in the loss between {time.span(answer.before, answer.after)}"
    elif not answer.subject.improved:
        name = f"the decline of {name}"
    verb = "taught" if answer.subject.improved and answer.subject.is_skill else "made"
    every = {
        "parts": (answer.parts, f"Which parts carry {name}"),
        "data": (answer.data, f"Which data {verb} {name}"),
        "forks": (answer.confirmation, f"Testing the data that {verb} {name}"),
    }
    return {section: title for section, (found, title) in every.items() if found}


def sections(answers: Sequence[Answer], run: StoredRun, time: Timeline) -> Iterator[Block]:
    for answer in answers:
        own = titles(answer, time)
        if answer.parts:
            yield Heading(own["parts"])
            yield Paragraph(_when(answer, run, time))
            yield from parts.section(answer.parts)
        if answer.data:
            yield Heading(own["data"])
            yield from examples.section(answer.data)
            yield from examples.ranking(answer.data, run.folder.path)
        if answer.confirmation:
            yield Heading(own["forks"])
            yield from confirmation.section(answer.confirmation, time)
