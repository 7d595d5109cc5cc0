"""Which data taught a skill: the verdict, the examples at both ends, totals and stability."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trace_analysis.findings.examples import Agreement, DataFinding
from trace_analysis.report.document import (
    Bar,
    Block,
    Bullets,
    Claim,
    Link,
    Paragraph,
    Passages,
    Table,
)
from trace_analysis.report.words import listed, number, plural, some_of
from trace_analysis.store.export import read_table

_MOST_NAMED, _QUOTED_TOKENS = 8, 24
_NEARLY_ALL = 0.8
_COLOURS = (
    "Blue tokens improved the skill and orange ones harmed it. An example's tokens sum to its "
    "score, and grey ones had no loss."
)


def _shared(finding: DataFinding) -> str:
    """A value in some column that marks the culprits out, as a `source` may."""
    count = len(finding.culprits)
    for total in finding.totals:
        if total.culprits >= max(2, _NEARLY_ALL * count) and 2 * total.examples <= finding.ranked:
            if total.culprits == count == total.examples:
                return f" They are exactly those whose {total.column} is “{total.value}”."
            which = "All" if total.culprits == count else f"{total.culprits:,} of them"
            marked = f"{total.examples:,} whose {total.column} is “{total.value}”"
            return f" {which} are among the {marked}."
    return ""


def in_brief(finding: DataFinding) -> str:
    """What the scores say. Only a fork can confirm it."""
    examples = f"the {finding.ranked:,} examples of {finding.data}"
    did = "teaching it" if finding.improved else "harming it"
    if count := len(finding.culprits):
        stand = "stands" if count == 1 else "stand"
        return f"{count:,} of {examples} {stand} out as {did}.{_shared(finding)}"
    helped = "improved" if finding.improved else "harmed"
    share = f"{finding.pushing:,} of {examples} {helped} it"
    return {
        "all": f"The data as a whole had a part in {did}: {share}.",
        "none": f"None of {examples} had a clear part in {did}.",
    }.get(finding.verdict, f"No group of examples stands clearly apart: {share}.")


def sentence(finding: DataFinding) -> str:
    """That, with the culprits' places and scores."""
    if finding.culprits_mean is None or not finding.culprits:
        return f"{in_brief(finding)} So no culprits are named."
    records = some_of(list(map(str, finding.culprits)), _MOST_NAMED)
    return (
        f"{in_brief(finding)} From the strongest: {plural('record', len(finding.culprits))} "
        f"{records}. The mean score is {number(finding.culprits_mean)}, against "
        f"{number(finding.others_mean)} for the rest."
    )


def bars(finding: DataFinding) -> list[Bar]:
    """How many pushed the skill the way that it went, and how many did not."""
    way = "helped" if finding.improved else "harmed"
    counts = {way: finding.pushing, "did not": finding.ranked - finding.pushing}
    if finding.culprits:
        count = len(finding.culprits)
        counts = {"stand out": count, f"others {way}": counts.pop(way) - count} | counts
    return [Bar(name, count / finding.ranked, f"{count:,}") for name, count in counts.items()]


def quoted(finding: DataFinding) -> str:
    """The first culprit whose tokens are kept, around the token that did most."""
    passages = finding.helpful if finding.improved else finding.harmful
    if not (found := next((x for x in passages if x.example in finding.culprits), None)):
        return ""
    sign, texts = 1 if finding.improved else -1, [token.text for token in found.tokens]
    top = int(np.argmax([sign * x.losses[0] if x.losses else -np.inf for x in found.tokens]))
    stop = min(len(texts), max(_QUOTED_TOKENS, top + _QUOTED_TOKENS // 4))
    start = max(0, stop - _QUOTED_TOKENS)
    text = ("… " if start else "") + "".join(texts[start:stop]).strip()
    return f"Record {found.example}: “{text}{' …' if stop < len(texts) else ''}”"


def _method(finding: DataFinding) -> str:
    steps = listed([f"{step:,}" for step in finding.steps])
    moments = "as saved" if finding.has_moments else "estimated from the data"
    return (
        "A score is how much training on an example improved the skill, to first order (TracIn), "
        f"at {plural('step', len(finding.steps))} {steps}, with Adam's moments {moments}. A "
        "score of 1 is as much as training on one of the skill's own examples would have, or on "
        "one of its tokens if it is scored by its loss. A negative score is harm."
    )


def _stability(finding: DataFinding) -> Iterator[Claim]:
    end = "helpful" if finding.improved else "harmful"

    def said(sides: str, found: Agreement) -> str:
        text = f"{sides} share {found.shared} of their {found.top} most {end} examples"
        if found.correlation is None:
            return f"{text}."
        return f"{text}, and their ranks correlate at {found.correlation:z.2f}."

    if found := finding.across_halves:
        note = (
            f"Of {found.examples:,} examples that were scored again: the most {end}, and a random "
            "sample, which alone gives the correlation."
        )
        yield Claim(said("Two halves of the skill's examples", found), note=note)
    if found := finding.across_checkpoints:
        yield Claim(said("Alternate checkpoints", found))


def _totals(finding: DataFinding) -> Iterator[Table]:
    for column, totals in itertools.groupby(finding.totals, lambda total: total.column):
        header = [column, "examples", "summed score", "mean score", "culprits"]
        rows = [[x.value, x.examples, x.score, x.score / x.examples, x.culprits] for x in totals]
        yield Table(f"Scores for {finding.skill} by {column}", header, rows)


def ranking(finding: DataFinding, folder: Path) -> Iterator[Table]:
    """The examples at both ends, with the culprits' end first, and their text from the CSV file."""
    if not (path := folder / finding.table).exists():
        return
    ends = {row.index: row for row in (finding.rows if finding.improved else finding.rows[::-1])}
    header = next(written := read_table(path))
    theirs = header.index("culprit") + 1  # the data's own columns and its text follow
    texts = {int(row[0]): row[theirs:] for row in written if int(row[0]) in ends}
    rows = [
        [str(at), x.score, "culprit" if x.culprit else "", *texts[at]] for at, x in ends.items()
    ]
    which = "Every example" if len(rows) == finding.ranked else "The examples at both ends"
    title = f"{which} of {finding.data}, by score for {finding.skill}"
    columns = ["record", "its score", "verdict", *header[theirs:]]
    yield Table(title, columns, rows, saved=False, file=finding.table)


def section(finding: DataFinding) -> Iterator[Block]:
    table = Link("Every example's score, as CSV", file=finding.table)
    yield Bullets([Claim(sentence(finding), [table], _method(finding)), *_stability(finding)])
    if count := len(finding.undefined):
        records = some_of(list(map(str, finding.undefined)), _MOST_NAMED)
        yield Paragraph(
            f"Not ranked, for a score that is not finite: {plural('record', count)} {records}.",
            "warning",
        )
    ends = [("helpful", finding.helpful), ("harmful", finding.harmful)]
    for end, passages in ends if finding.improved else ends[::-1]:
        if passages:
            title = f"The most {end} examples for {finding.skill}"
            anchor = f"{end}-{finding.table.encode().hex()}"
            yield Passages(title, _COLOURS, "Record", passages, True, anchor, "part in the score")
    yield from _totals(finding)
    notes = list(finding.notes)
    if unread := finding.records - finding.ranked - len(finding.undefined):
        notes.append(f"{unread:,} of its records had no loss in training, and have no score.")
    if notes:
        yield Paragraph(f"How {finding.data} was read. {' '.join(notes)}", "aside")
