"""The section on what changed inside: rankings, tokens in context, and the forks that test them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.findings.mechanisms.records import (
    Candidate,
    Example,
    Explanation,
    TokenGroup,
    TokenGroups,
)
from trace_analysis.findings.records import Findings, ForkTest
from trace_analysis.report import mechanism_prose as prose
from trace_analysis.report import style
from trace_analysis.report.document import Document
from trace_analysis.report.style import Timeline
from trace_analysis.store.metrics import Series

_GROUPS_CAPTION = (
    "Tokens are parted only where few are learned at the times between. They were grouped by these "
    "very curves, so other tokens of the same kinds would differ somewhat less."
)
_FORKS_CAPTION = (
    "How much later the transition came than in an unfrozen twin. A bar is the 95% interval over "
    "replicates, and an arrow is a lower bound. The dashed line is the delay that does not count."
)


def sentences(findings: Findings, time: Timeline) -> list[str]:
    has_parts = any(found.measured for found in findings.explanations)
    return [
        *(prose.explanation(found, time) for found in findings.explanations),
        *([prose.groups(findings.token_groups, time)] if findings.token_groups else ()),
        *[prose.NOT_A_CAUSE] * has_parts,
        *(text for test in findings.fork_tests for text in prose.fork_test(test, time)),
        *[prose.REPLACEABLE] * (has_parts or bool(findings.fork_tests)),
    ]


def _ranking(document: Document, title: str, parts: Sequence[Candidate]) -> None:
    metrics = {shift.metric: prose.metric_name(shift) for part in parts for shift in part.shifts}
    rows = []
    for part in parts:
        went = {s.metric: f"{s.start:z.3f} → {s.end:z.3f}" + " *" * s.clear for s in part.shifts}
        cells = (went.get(metric, "") for metric in metrics)
        rows.append([part.part, part.strength, *cells, ", ".join(part.fed_by)])
    if rows:
        header = ["part", "strength", *metrics.values(), "fed by"]
        document.table(f"{title} (* is a clear change)", header, rows, folded=True)


def _example_row(example: Example) -> list[Any]:
    return [example.context, example.target, example.start, example.end]


def _explanation(document: Document, found: Explanation, time: Timeline) -> None:
    between = f"between {prose.span(found.moment.before, found.moment.after, time)}"
    _ranking(document, f"Heads {between}", found.heads)
    _ranking(document, f"Blocks {between}", found.blocks)
    if (gain := found.gain) and gain.examples:
        document.table(
            f"Tokens that gained most between {prose.span(gain.before, gain.after, time)}",
            ["context", "target", "loss before", "loss after"],
            list(map(_example_row, gain.examples)),
        )
    if gain and gain.labels:
        text = f"Shares of the net gain (and of all tokens): {prose.shares(gain.labels)}."
        document.paragraph(text, "aside")


def _by_name(groups: TokenGroups) -> dict[str, TokenGroup]:
    named = {f"group {number}": group for number, group in enumerate(groups.learned, 1)}
    return named | ({"the rest": groups.rest} if groups.rest else {})


def _group_curves(groups: TokenGroups, time: Timeline) -> Figure:
    figure, (axes,) = style.panel_grid(1)
    entries: dict[str, Any] = {}
    for index, (name, group) in enumerate(_by_name(groups).items()):
        look = {"color": style.GREY} if group is groups.rest else style.line_style(index)
        curve = Series(np.array(groups.steps), np.array(group.loss), np.array(group.errors), {})
        entries[f"{name} ({group.tokens:,} tokens)"] = Line2D([], [], **look)
        entries |= style.draw_series(axes, curve, time, **look)
    style.time_axis(axes, time)
    axes.set_ylabel("Mean loss")
    style.legend(figure, entries)
    return figure


def _groups(document: Document, groups: TokenGroups, time: Timeline) -> None:
    draw = functools.partial(_group_curves, groups, time)
    document.figure("Tokens that are learned together", draw, _GROUPS_CAPTION)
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
    )


def _delays(test: ForkTest, time: Timeline) -> Figure:
    effects = sorted(test.effects, key=lambda e: (not prose.is_control(test, e), e.delay))
    figure = Figure(figsize=(6.4, 1 + 0.3 * len(effects)), layout="constrained")
    axes, unit = figure.subplots(), time.steps_per_unit
    for row, effect in enumerate(effects):
        colour = style.GREY if prose.is_control(test, effect) else style.COLOURS[1]
        ends = [effect.delay if end is None else end for end in (effect.low, effect.high)]
        axes.plot(np.divide(ends, unit), [row, row], color=colour)
        axes.plot(effect.delay / unit, row, ">" if effect.censored else "o", color=colour)
    axes.set_yticks(range(len(effects)), [f"{e.layer} from {time.when(e.step)}" for e in effects])
    axes.axvline(test.tolerance / unit, color=style.GREY, linestyle="--", linewidth=0.9)
    axes.set_xlabel(f"Delay ({time.unit}s)")
    colours = {"candidate": style.COLOURS[1], "control": style.GREY}
    style.legend(figure, {k: Line2D([], [], color=c, marker="o") for k, c in colours.items()})
    return figure


def _fork_test(document: Document, test: ForkTest, time: Timeline) -> None:
    title = f"Freezing before the transition between {prose.span(test.before, test.after, time)}"
    document.figure(title, functools.partial(_delays, test, time), _FORKS_CAPTION)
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


def add_mechanisms(document: Document, findings: Findings, time: Timeline) -> None:
    if findings.explanations or findings.token_groups or findings.fork_tests:
        document.section("What changed inside")
    for found in findings.explanations:
        _explanation(document, found, time)
    if findings.token_groups:
        _groups(document, findings.token_groups, time)
    for test in findings.fork_tests:
        _fork_test(document, test, time)
