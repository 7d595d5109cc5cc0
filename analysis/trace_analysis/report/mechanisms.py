"""The section on heads, blocks and tokens: rankings, passages, and the forks that test them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.mechanisms.candidates import by_need
from trace_analysis.findings.mechanisms.explaining import token_losses
from trace_analysis.findings.mechanisms.patterns import patterns_of
from trace_analysis.findings.mechanisms.records import (
    Candidate,
    Example,
    Explanation,
    LabelShare,
    Shift,
    TokenGroup,
    TokenGroups,
)
from trace_analysis.findings.records import Findings, ForkTest
from trace_analysis.findings.roles import spelled
from trace_analysis.report import mechanism_prose as prose
from trace_analysis.report.cells import Shown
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


def _went(shift: Shift) -> Shown:
    text = f"{shift.start:z.3f} → {shift.end:z.3f}" + (" *" if shift.clear else "")
    change = {"change stderr": shift.error, "change clear": "yes" if shift.clear else "no"}
    return Shown(text, {"before": shift.start, "after": shift.end, **change})


def _attention(document: Document, title: str, heads: Sequence[Candidate]) -> None:
    metrics = dict.fromkeys(s.metric for head in heads for s in head.shifts if not s.is_cost)
    rows = []
    for head in heads:
        went = {shift.metric: _went(shift) for shift in head.shifts}
        cells = (went.get(metric, "") for metric in metrics)
        rows.append([head.part, head.strength, *cells, ", ".join(head.fed_by)])
    if metrics:
        document.table(title, ["part", "strength", *map(spelled, metrics), "fed by"], rows)


def _needs(document: Document, title: str, found: Explanation) -> None:
    parts = [*by_need(found.blocks), *by_need(found.heads)]
    if rows := [[part.part, _went(part.cost)] for part in parts if part.cost]:
        document.table(title, ["part", "ablation cost"], rows)
        document.paragraph(prose.WHAT_COST_IS, "aside")


def _example_row(example: Example) -> list[Any]:
    return [example.context, example.target, example.start, example.end]


def _explanation(document: Document, found: Explanation, time: Timeline) -> None:
    if found.measured:
        span = time.span(*found.measured)
        document.paragraph("In these tables, * marks a clear change.", "aside")
        _attention(document, f"The attention of heads between {span}", found.heads)
        _needs(document, f"What the model needs at {span}", found)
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


def _half_gained(group: TokenGroup, time: Timeline) -> Shown:
    if group.before is None or group.after is None:
        return Shown("", {})
    text = f"{time.when(group.before)} to {time.when(group.after)}"
    return Shown(text, {"from": time.cell(group.before), "to": time.cell(group.after)})


def _label_row(label: LabelShare) -> list[Any]:
    shares = (Shown(f"{share:.0%}", {"": share}) for share in (label.share, label.overall))
    return [label.annotation, label.label, *shares]


def _groups(document: Document, groups: TokenGroups, time: Timeline) -> None:
    document.figure(prose.GROUPS, _group_curves(groups, time), _GROUPS_CAPTION)
    named = _by_name(groups).items()
    rows = [
        [
            name,
            group.tokens,
            _half_gained(group, time),
            "; ".join(map(prose.quoted, group.examples)),
        ]
        for name, group in named
    ]
    header = ["group", "size", "half of the gain", "typical"]
    document.table("Groups of tokens", header, rows, folded=True)
    if rows := [[name, *_label_row(label)] for name, group in named for label in group.labels]:
        header = ["group", "annotation", "label", "share of the group", "share of all tokens"]
        document.table("Labels in the groups of tokens", header, rows, folded=True)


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
        if test.controls or not controls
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
                *map(time.cell, (e.step, e.delay, e.low, e.high)),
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
        document.section("Heads, blocks and tokens")
    document.blocks += passages
    for found in findings.explanations:
        between = time.span(found.moment.before, found.moment.after)
        with document.fold(f"Between {between}, as tables"):
            _explanation(document, found, time)
    if findings.token_groups:
        _groups(document, findings.token_groups, time)
    for test in findings.fork_tests:
        _fork_test(document, test, time)
