"""The section on what changed inside: rankings, tokens in context, and the forks that test them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.mechanisms.explaining import token_losses
from trace_analysis.findings.mechanisms.patterns import patterns_of
from trace_analysis.findings.mechanisms.records import (
    Candidate,
    Example,
    Explanation,
    TokenGroup,
    TokenGroups,
)
from trace_analysis.findings.records import Findings, ForkTest
from trace_analysis.report import mechanism_prose as prose
from trace_analysis.report.charts import (
    Chart,
    DelayLine,
    DelayPanel,
    Delays,
    Line,
    Look,
    Panel,
    Timeline,
)
from trace_analysis.report.document import Document, Passages
from trace_analysis.report.windows import estimate
from trace_analysis.store.metrics import Series
from trace_analysis.store.stored_run import StoredRun

_GROUPS_CAPTION = (
    "Tokens are parted only where few are learned at the times between. They were grouped by these "
    "very curves, so other tokens of the same kinds would differ somewhat less."
)
_GAIN_CAPTION = (
    "Blue is a target whose loss fell, and orange one whose loss rose. Grey text is read and not "
    "scored. Point at a token for its losses."
)
_LOSS_CAPTION = (
    "The deeper the orange, the higher a target's loss. Grey text is read and not scored."
)
_FORKS_CAPTION = (
    "How much later the transition came than in an unfrozen twin. A bar is the 95% interval over "
    "replicates, and an arrow is a lower bound. The dashed line is the delay that does not count."
)


def _ranking(document: Document, title: str, parts: Sequence[Candidate]) -> None:
    metrics = {shift.metric: prose.metric_name(shift) for part in parts for shift in part.shifts}
    rows = []
    for part in parts:
        went = {s.metric: f"{s.start:z.3f} → {s.end:z.3f}" + " *" * s.clear for s in part.shifts}
        cells = (went.get(metric, "") for metric in metrics)
        rows.append([part.part, part.strength, *cells, ", ".join(part.fed_by)])
    if rows:
        header = ["part", "strength", *metrics.values(), "fed by"]
        document.table(f"{title} (* is a clear change)", header, rows)


def _example_row(example: Example) -> list[Any]:
    return [example.context, example.target, example.start, example.end]


def _explanation(document: Document, found: Explanation, time: Timeline) -> None:
    between = f"between {time.span(found.moment.before, found.moment.after)}"
    _ranking(document, f"Heads {between}", found.heads)
    _ranking(document, f"Blocks {between}", found.blocks)
    if (gain := found.gain) and gain.examples:
        document.table(
            f"Tokens that gained most between {time.span(gain.before, gain.after)}",
            ["context", "target", "loss before", "loss after"],
            list(map(_example_row, gain.examples)),
        )
    if gain and gain.labels:
        text = f"Shares of the net gain (and of all tokens): {prose.shares(gain.labels)}."
        document.paragraph(text, "aside")


def _by_name(groups: TokenGroups) -> dict[str, TokenGroup]:
    named = {f"group {number}": group for number, group in enumerate(groups.learned, 1)}
    return named | ({"the rest": groups.rest} if groups.rest else {})


def _group_curves(groups: TokenGroups, time: Timeline) -> Chart:
    lines = [
        Line(
            f"{name} ({group.tokens:,} tokens)",
            Series(np.array(groups.steps), np.array(group.loss), np.array(group.errors), {}),
            Look(index),
        )
        for index, (name, group) in enumerate(_by_name(groups).items())
    ]
    return Chart([Panel("", "Mean loss", lines, time)])


def _groups(document: Document, groups: TokenGroups, time: Timeline) -> None:
    document.figure(prose.GROUPS, _group_curves(groups, time), _GROUPS_CAPTION)
    document.table(
        "Groups of tokens",
        ["group", "size", "half of the gain", "share of the group (of all tokens)", "typical"],
        [
            [
                name,
                group.tokens,
                f"{time.when(group.before or 0)} to {time.when(group.after)}"
                if group.after
                else "",
                prose.shares(group.labels),
                "; ".join(map(prose.quoted, group.examples)),
            ]
            for name, group in _by_name(groups).items()
        ],
        folded=True,
    )


def _delays(test: ForkTest, time: Timeline) -> Delays:
    effects = sorted(test.effects, key=lambda e: (not prose.is_control(test, e), e.delay))
    lines = [
        DelayLine(
            name,
            Look(None if controls else 1),
            [
                estimate(row, found, time)
                for row, found in enumerate(effects)
                if prose.is_control(test, found) == controls
            ],
        )
        for name, controls in (("candidate", False), ("control", True))
    ]
    rows = [f"{found.layer} from {time.when(found.step)}" for found in effects]
    return Delays(
        [DelayPanel("", lines, test.tolerance / time.steps_per_unit)], time.unit, rows=rows
    )


def _fork_test(document: Document, test: ForkTest, time: Timeline) -> None:
    title = prose.forks_title(test, time)
    document.figure(title, _delays(test, time), _FORKS_CAPTION)
    document.table(
        f"{title}: each delay",
        ["frozen", "as", "from", "delay", "95% from", "to", "replicates", "censored", "verdict"],
        [
            [
                e.layer,
                "control" if prose.is_control(test, e) else "candidate",
                *(
                    "" if x is None else x / time.steps_per_unit
                    for x in (e.step, e.delay, e.low, e.high)
                ),
                e.replicates,
                e.censored,
                e.verdict.replace("_", " "),
            ]
            for e in test.effects
        ],
        folded=True,
    )


def _passages(run: StoredRun, findings: Findings, time: Timeline) -> list[Passages]:
    """Across each moment that has a gain, or else across the whole run."""
    if (tokens := token_losses(run)) is None:
        return []
    spans = [(one.gain.before, one.gain.after) for one in findings.explanations if one.gain]
    blocks = []
    for before, after in dict.fromkeys(spans or [(int(tokens.steps[0]), int(tokens.steps[-1]))]):
        title, caption = prose.tokens_title(before, after, time), _GAIN_CAPTION
        if before == after:
            title, caption = "Tokens in context", _LOSS_CAPTION
        if passages := tokens.passages(before, after):
            blocks.append(Passages(title, caption, passages, before != after))
    return blocks


def add_mechanisms(document: Document, run: StoredRun, findings: Findings) -> None:
    time, passages = document.time, _passages(run, findings, document.time)
    document.patterns = patterns_of(run, findings.explanations)
    if passages or findings.explanations or findings.token_groups or findings.fork_tests:
        document.section("What changed inside")
    document.blocks += passages
    for found in findings.explanations:
        between = time.span(found.moment.before, found.moment.after)
        with document.fold(f"What moved between {between}, as tables"):
            _explanation(document, found, time)
    if findings.token_groups:
        _groups(document, findings.token_groups, time)
    for test in findings.fork_tests:
        _fork_test(document, test, time)
