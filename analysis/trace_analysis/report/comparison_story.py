"""The story of a group of seeds: the phases that most of them share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.comparison import Pooled
from trace_analysis.findings.groups import Names
from trace_analysis.findings.records import Evidence, Findings
from trace_analysis.findings.seeds import shared_landmarks, turn_name
from trace_analysis.findings.spans import Span, gathered
from trace_analysis.report import mechanism_prose, prose
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Card, Claim, Link
from trace_analysis.report.words import number, numbers

EVERY_SIGNAL = "Every signal"
_MOST_SHOWN = 4


class Entry(NamedTuple):
    """A group's findings, with its time axis."""

    name: str
    pooled: Pooled
    time: Timeline

    def windows_title(self, seed: str, names: Names) -> str:
        """Delays are averaged only over studies that count from one stage and share a tolerance."""
        designs = {
            names[run]: (found.plasticity.anchor, found.plasticity.tolerance)
            for run, found in zip(self.pooled.group.runs, self.pooled.findings, strict=True)
            if found.plasticity
        }
        alike = [name for name, design in designs.items() if design == designs[seed]]
        return f"{prose.WINDOWS}: {self.name if len(alike) == len(designs) else ', '.join(alike)}"


class _Turn(NamedTuple):
    """One that most seeds have, with the evidence of each."""

    name: str
    seeds: list[Evidence]

    @property
    def span(self) -> tuple[float, float]:
        before, after = np.mean([(found.before, found.after) for found in self.seeds], 0).tolist()
        return before, after

    @property
    def lasts_until(self) -> float | None:
        ends = [found.course[1].step for found in self.seeds if found.kind == "onset"]
        return float(np.mean(ends)) if ends else None

    @property
    def restates_loss(self) -> bool:
        return 2 * sum(found.restates_loss for found in self.seeds) > len(self.seeds)


def _evidence(findings: Findings) -> list[Evidence]:
    return [*(found for phase in findings.phases for found in phase.evidence), *findings.unplaced]


def _usual_turns(pooled: Pooled) -> list[_Turn]:
    """Those that say most come first."""
    by_name: dict[str, list[Evidence]] = {}
    told = [
        {(e.title, e.kind, e.before, e.after): e for e in _evidence(findings)}
        for findings in pooled.findings
    ]
    for found in (found for own in told for found in own.values() if found.kind == "stage"):
        by_name.setdefault(turn_name(found.title, "stage", True), []).append(found)
    for name, title, by_seed in shared_landmarks(pooled.findings):
        by_name[name] = [
            told[seed][title, c.kind, c.before, c.after] for seed, c in by_seed.items()
        ]
    usual = [n for n, at in pooled.seeds.times.items() if 2 * at.seeds > pooled.seeds.runs]
    turns = [_Turn(name, by_name[name]) for name in usual if name in by_name]

    def rank(turn: _Turn) -> tuple[object, ...]:
        one = turn.seeds[0]
        is_inside = one.subject == "inside"
        return (
            one.kind != "stage",
            turn.restates_loss,
            is_inside,
            bool(one.key.label),
            one.key.split != "val",
        )

    return sorted(turns, key=rank)


def _when(name: str, entry: Entry) -> str:
    at, time = entry.pooled.seeds.times[name], entry.time
    text = f"{name} at {time.unit} {time.when(at.mean)}"
    text += f" ({at.seeds} of {entry.pooled.seeds.runs} seeds"
    if at.low is not None and at.low == at.high:
        text += "; the measurements are too far apart to show how they differ"
    elif at.low is not None and at.high is not None:
        text += f"; 95% interval {time.when(max(0, at.low))} to {time.when(at.high)}"
    return text + ")."


def _claim(turn: _Turn, entry: Entry) -> Claim:
    seeds = turn.seeds
    link = Link("figure", seeds[0].key, entry.time.in_units(*turn.span), EVERY_SIGNAL, entry.name)
    if any(len(found.course) < 2 for found in seeds):
        return Claim(_when(turn.name, entry), [link])
    start, end = numbers([float(np.mean([e.course[i].value for e in seeds])) for i in (0, 1)])
    baselines = {"the first value": [found.first.value for found in seeds]}
    for baseline in (baseline for found in seeds for baseline in found.baselines):
        baselines.setdefault(baseline.name, []).append(baseline.value)
    means = "; ".join(
        f"{name}, {number(float(np.mean(values)))}" for name, values in baselines.items()
    )
    flagged = " Some of those values are flagged." * any(found.flagged for found in seeds)
    note = f"On average from {start} to {end}. To compare: {means}.{flagged}"
    text = _when(turn.name, entry)
    if returns := sum(found.only_returns for found in seeds):
        text += f" In {returns} of them that is a move back, and not clearly past the first value."
    if recurs := sum(found.recurs for found in seeds):
        text += f" In {recurs} of them it often moves as far in one step, so this may be its noise."
    return Claim(text, [link], note)


def _card(number: int, turns: Sequence[_Turn], entry: Entry) -> Card:
    lead, *others = turns
    news = [lead, *(turn for turn in others if not turn.restates_loss)]
    headings = {"outputs": "Performance", "inside": "Changed inside", "own": "Your signals"}
    parts, rest = {}, list[Claim]()
    for subject, heading in headings.items():
        if own := [_claim(turn, entry) for turn in news if turn.seeds[0].subject == subject]:
            parts[heading], rest = own[:_MOST_SHOWN], [*rest, *own[_MOST_SHOWN:]]
    echoes = [_claim(turn, entry) for turn in others if turn.restates_loss]
    folded = {
        f"More landmarks in this phase ({len(rest):,})": rest,
        f"Landmarks that only restate the loss ({len(echoes):,})": echoes,
    }
    before, after = map(entry.time.when, lead.span)
    return Card(
        number,
        f"{entry.name} · {entry.time.unit}s {before} to {after}, on average",
        lead.name,
        entry.time.in_units(*lead.span),
        parts,
        {heading: claims for heading, claims in folded.items() if claims},
    )


def phases(entry: Entry) -> tuple[list[Card], list[Claim]]:
    """The cards, and what most seeds have that is on none of them."""
    turns = _usual_turns(entry.pooled)
    groups = gathered(
        [
            Span(
                *turn.span,
                must_lead=turn.seeds[0].kind == "stage",
                may_lead=not (turn.restates_loss or all(e.recurs for e in turn.seeds)),
                stands_alone=turn.seeds[0].subject != "inside" or not turn.seeds[0].key.label,
                lasts_until=turn.lasts_until,
            )
            for turn in turns
        ]
    )
    cards = [_card(n, [turns[i] for i in group], entry) for n, group in enumerate(groups, 1)]
    placed = {index for group in groups for index in group}
    rest = [_claim(turn, entry) for index, turn in enumerate(turns) if index not in placed]
    seeds, told = entry.pooled.seeds, {turn.name for turn in turns}
    untold = [n for n, at in seeds.times.items() if 2 * at.seeds > seeds.runs and n not in told]
    return cards, [*(Claim(_when(name, entry)) for name in untold), *rest]


def by_seed(entry: Entry, names: Names) -> Iterator[Claim]:
    """Which heads took a role, and what forks showed: neither can be averaged over seeds."""
    time = entry.time
    for run, findings in zip(entry.pooled.group.runs, entry.pooled.findings, strict=True):
        explained = [x for x in findings.explanations if any(head.role for head in x.heads)]
        claims = [next(mechanism_prose.parts(one, time)) for one in explained]
        claims += [c for test in findings.fork_tests for c in mechanism_prose.fork_test(test, time)]
        yield from (Claim(f"{names[run]}: {claim.text}") for claim in claims)
        if study := findings.plasticity:
            link = Link("figure", to=entry.windows_title(names[run], names))
            for stage in study.worth_showing:
                for claim in prose.effects_on(stage, study, time):
                    yield Claim(f"{names[run]}: {claim.text}", [link])
