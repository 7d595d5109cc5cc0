"""Where forks ended, as sentences, as curves beside their twins' and the run's, and as a table."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from trace_analysis.findings.outcomes import Bounded, Fidelity, ForkOutcome
from trace_analysis.findings.records import Findings
from trace_analysis.report.document import (
    Block,
    Bullets,
    Chart,
    Claim,
    Line,
    Look,
    Panel,
    Paragraph,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.report.forks import Descriptions
from trace_analysis.report.words import Cell, number
from trace_analysis.store.results import Series

CURVES = (
    "Forks and twins are means over the replicates, with a band of one standard error. The dashed "
    "line joins the run's own checkpoints, which a faithful twin follows."
)
_MOST_DRAWN = 6  # skills, and forks of each
_VERDICTS = {
    "better": "better",
    "worse": "worse",
    "no_effect": "no material effect",
    "unresolved": "unresolved",
}


def change_in_words(change: Bounded) -> str:
    text = f"{change.mean:+.3g}"
    if change.low is not None:
        text += f", 95% interval {change.low:+.3g} to {change.high:+.3g}"
    return re.sub("(?<!e)-", "−", text)


def change_cell(change: Bounded) -> Cell:
    ends = {"": change.mean, "95% from": change.low, "to": change.high}
    return Cell(change_in_words(change), {name: x for name, x in ends.items() if x is not None})


def verdict_in_words(verdict: str, change: Bounded) -> str:
    return "untested" if change.low is None else _VERDICTS[verdict]


def how_faithful(found: Fidelity, metric: str) -> str:
    """Goes on from "The twin"."""
    if math.isnan(found.gap):
        return "cannot be compared with the run, which has no later checkpoint in that time"
    near = f"its {metric} is at most {number(found.gap)} from that of a checkpoint"
    made = "" if found.share is None else f"it made {found.share:.0%} of the run's change, and "
    return f"{'is like' if found.faithful else 'is not like'} the run: {made}{near}"


def curves_panel(
    title: str, metric: str, run: Series, forks: Mapping[str, Series], time: Timeline
) -> Panel:
    lines = [Line(name, curve, Look(index)) for index, (name, curve) in enumerate(forks.items())]
    end = max(curve.steps[-1] for curve in forks.values())
    lines.append(Line("the run", run.where(run.steps <= end), Look(), "reference"))
    return Panel(title, metric.capitalize(), lines, time._replace(stages={}, is_linear=True))


def assumptions(assumed: Sequence[str]) -> Iterator[Block]:
    if assumed:
        yield Paragraph("To train this run again, these things had to be assumed.")
        yield Bullets([Claim(sentence) for sentence in assumed])


def _leading(findings: Findings) -> list[ForkOutcome]:
    """A folder of skills is told of by its mean."""
    members = {skill.name for skill in findings.skills if skill.group}
    return [found for found in findings.fork_outcomes if found.skill not in members]


def _score(found: ForkOutcome) -> str:
    return (
        found.skill
        if found.skill.endswith(found.metric)
        else f"the {found.metric} of {found.skill}"
    )


def claims(findings: Findings, described: Descriptions, time: Timeline) -> Iterator[Claim]:
    """The largest effects, beside their tolerance."""

    def size(found: ForkOutcome) -> float:
        return abs(found.change.mean) / (found.tolerance or 1)

    for found in sorted(_leading(findings), key=size, reverse=True)[:_MOST_DRAWN]:
        text = (
            f"With {described[found.layer]} from {time.at(found.step)}, {_score(found)} at "
            f"{time.at(found.until)} is {number(found.fork)}, against {number(found.twin)} in the "
            f"twin ({change_in_words(found.change)}): "
            f"{verdict_in_words(found.verdict, found.change)}."
        )
        twin = f"The twin {how_faithful(found.fidelity, found.metric)}."
        if found.fidelity.faithful:
            yield Claim(text, note=twin)
        else:
            yield Claim(f"{text} {twin} So this may not hold for the run.")


def _panels(
    outcomes: Sequence[ForkOutcome], described: Descriptions, time: Timeline
) -> Iterator[Panel]:
    """Twins of one step take the same batches, so the longest stands for all."""
    for skill in list(dict.fromkeys(found.skill for found in outcomes))[:_MOST_DRAWN]:
        own = [found for found in outcomes if found.skill == skill]
        curves = {"twin": max(own, key=lambda found: (found.until, found.replicates)).curves.twin}
        curves |= {described[found.layer]: found.curves.fork for found in own}
        yield curves_panel(skill, own[0].metric, own[0].curves.run, curves, time)


def blocks(findings: Findings, described: Descriptions, time: Timeline) -> Iterator[Block]:
    yield Bullets(list(claims(findings, described, time)))
    in_order = sorted(_leading(findings), key=lambda found: found.step)
    for step, own in itertools.groupby(in_order, lambda found: found.step):
        chart = Chart(list(_panels(list(own), described, time)))
        yield Picture(f"Forks from {time.at(step)}, their twin and the run", chart, CURVES)
    for found in findings.fork_outcomes[:1]:
        yield from assumptions(found.assumed)
    rows = [
        [
            Cell(described[found.layer], {"": found.layer, "in words": described[found.layer]}),
            *map(time.cell, (found.step, found.until)),
            *(found.skill, found.metric, found.twin, found.fork, change_cell(found.change)),
            *(found.tolerance, found.replicates, verdict_in_words(found.verdict, found.change)),
            "yes" if found.fidelity.faithful else "no",
        ]
        for found in findings.fork_outcomes
    ]
    header = ["fork", "from", "to", "skill", "measure", "in the twin", "in the fork", "change"]
    header += ["tolerance", "replicates", "verdict", "twin like the run"]
    yield Table("Final scores of the forks", header, rows, folded=len(rows) > 2 * _MOST_DRAWN)
