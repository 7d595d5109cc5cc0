"""The story of a group of seeds: the phases that most of them share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.comparison import Pooled
from trace_analysis.findings.groups import Names
from trace_analysis.findings.records import Evidence, Findings
from trace_analysis.findings.recurring import Event, turn_name
from trace_analysis.findings.spans import Span, gathered
from trace_analysis.report import mechanism_prose, prose
from trace_analysis.report.charts import Timeline
from trace_analysis.report.document import Card, Claim, Link
from trace_analysis.report.words import listed, number, numbers
from trace_analysis.store.metrics import Key, Metrics

EVERY_SIGNAL = "Every signal"
_MOST_SHOWN = 4
_HEADINGS = {
    "outputs": "Performance",
    "inside": "Changed inside",
    "needs": mechanism_prose.NEEDS,
    "own": "Your signals",
}


class Entry(NamedTuple):
    """A group's findings, with its time axis."""

    name: str
    pooled: Pooled
    time: Timeline
    names: Names

    def windows_title(self, seed: str) -> str:
        """Delays are averaged only over studies that count from one stage and share a tolerance."""
        designs = {
            self.names[run]: (found.plasticity.anchor, found.plasticity.tolerance)
            for run, found in zip(self.pooled.group.runs, self.pooled.findings, strict=True)
            if found.plasticity
        }
        alike = [name for name, design in designs.items() if design == designs[seed]]
        return f"{prose.WINDOWS}: {self.name if len(alike) == len(designs) else ', '.join(alike)}"


class _Turn(NamedTuple):
    """A landmark or a stage, with the evidence of each seed that has it."""

    name: str
    seeds: list[Evidence]
    event: Event | None = None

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


def _turns(pooled: Pooled) -> list[_Turn]:
    """Those that say most come first."""
    told = [_evidence(findings) for findings in pooled.findings]
    stages: dict[str, list[Evidence]] = {}
    for found in (found for own in told for found in own if found.kind == "stage"):
        stages.setdefault(turn_name(found.title, "stage", True), []).append(found)
    turns = [_Turn(name, stages[name]) for name in pooled.seeds.times if name in stages]
    by_place = {(i, e.key, e.kind, e.before, e.after): e for i, own in enumerate(told) for e in own}
    for event in pooled.events:
        seeds = [by_place[i, key, c.kind, c.before, c.after] for i, key, c in event.sightings]
        turns.append(_Turn(event.name, seeds, event))

    def rank(turn: _Turn) -> tuple[object, ...]:
        one = turn.seeds[0]
        return (
            one.kind != "stage",
            turn.restates_loss,
            one.is_internal,
            one.subject == "needs",
            bool(one.key.label),
            one.key.split != "val",
            -len(turn.seeds),
        )

    return sorted(turns, key=rank)


def _when(name: str, entry: Entry, is_tested: bool = False) -> str:
    """A seed in which the test confirms no such landmark may still have a like curve."""
    at, time, runs = entry.pooled.seeds.times[name], entry.time, entry.pooled.seeds.runs
    count = f"{at.seeds} of {runs} seeds"
    if is_tested and at.seeds < runs:
        count = f"confirmed in {count}"
    if at.low is not None and at.high is not None:
        count += f"; 95% interval {time.when(at.low)} to {time.when(at.high)}"
    elif at.seeds > 1:
        count += "; the measurements are too far apart to show how they differ"
    return f"{name} at {time.unit} {time.when(at.mean)} ({count})."


def _legs(event: Event, metrics: Metrics, start: float, stop: float) -> dict[Key, list[float]]:
    """The values at two steps of the event's series, or of its measure for every head."""
    own = event.sightings[0].key
    keys = [own]
    if event.by_role:
        keys = [k for k in metrics if roles.is_head(k) and k._replace(label=own.label) == own]
    return {
        key: np.interp([start, stop], x.steps, x.values).tolist()
        for key in keys
        if (x := metrics.get(key)) and x.steps[0] <= start and stop <= x.steps[-1]
    }


def _in_other_seeds(event: Event, entry: Entry) -> str:
    """What the curves of the seeds without the landmark did meanwhile."""
    having = {one.seed for one in event.sightings}
    steps = [[point.step for point in one.change.course[:2]] for one in event.sightings]
    start, stop = np.mean(steps, 0).tolist()
    way, went = np.sign(event.sightings[0].change.size), []
    for seed, run in enumerate(entry.pooled.group.runs):
        if seed not in having and (legs := _legs(event, run.metrics, start, stop)):
            key, leg = max(legs.items(), key=lambda item: way * (item[1][1] - item[1][0]))
            where = f" in {entry.names[run]} ({key.label})" * event.by_role
            went.append("from {} to {}".format(*numbers(leg)) + where)
    others = "other seeds go" if len(went) > 1 else "other seed goes"
    if event.by_role:
        others = "head that moves furthest that way goes"
    return f" Between {entry.time.span(start, stop)}, the {others} {listed(went)}." if went else ""


def _claim(turn: _Turn, entry: Entry) -> Claim:
    seeds, event = turn.seeds, turn.event
    key, span = event.key if event else seeds[0].key, entry.time.in_units(*turn.span)
    link = Link("figure", key, span, EVERY_SIGNAL, entry.name)
    text = _when(turn.name, entry, is_tested=bool(event))
    if any(len(found.course) < 2 for found in seeds):
        return Claim(text, [link])
    start, end = numbers([float(np.mean([e.course[i].value for e in seeds])) for i in (0, 1)])
    baselines = {"the first value": [found.first.value for found in seeds]}
    for baseline in (baseline for found in seeds for baseline in found.baselines):
        baselines.setdefault(baseline.name, []).append(baseline.value)
    means = "; ".join(
        f"{name}, {number(float(np.mean(values)))}" for name, values in baselines.items()
    )
    flagged = " Some of those values are flagged." * any(found.flagged for found in seeds)
    note = f"On average from {start} to {end}. To compare: {means}.{flagged}"
    if event and event.by_role:
        runs = entry.pooled.group.runs
        heads = [f"{one.key.label} in {entry.names[runs[one.seed]]}" for one in event.sightings]
        note += f" The {'heads are' if len(heads) > 1 else 'head is'} {listed(heads)}."
    if returns := sum(found.only_returns for found in seeds):
        text += f" In {returns} of them that is a move back, and not clearly past the first value."
    if recurs := sum(found.recurs for found in seeds):
        text += f" In {recurs} of them it often moves as far in one step, so this may be its noise."
    return Claim(text + _in_other_seeds(event, entry) if event else text, [link], note)


def _card(number: int, turns: Sequence[_Turn], entry: Entry) -> Card:
    lead, *others = turns
    news = [lead, *(turn for turn in others if not turn.restates_loss)]
    parts, rest = {}, list[Claim]()
    for subject, heading in _HEADINGS.items():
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


def phases(entry: Entry) -> tuple[list[Card], list[Claim], list[Claim]]:
    """The cards; what most seeds have that is on none; and the main landmarks of fewer seeds."""
    every, seeds = _turns(entry.pooled), entry.pooled.seeds
    usual = [name for name, at in seeds.times.items() if 2 * at.seeds > seeds.runs]
    turns = [turn for turn in every if turn.name in usual]
    groups = gathered(
        [
            Span(
                *turn.span,
                must_lead=turn.seeds[0].kind == "stage",
                may_lead=not (turn.restates_loss or all(e.recurs for e in turn.seeds)),
                stands_alone=not (turn.seeds[0].is_internal and turn.seeds[0].key.label),
                lasts_until=turn.lasts_until,
            )
            for turn in turns
        ]
    )
    cards = [_card(n, [turns[i] for i in group], entry) for n, group in enumerate(groups, 1)]
    placed = {index for group in groups for index in group}
    rest = [_claim(turn, entry) for index, turn in enumerate(turns) if index not in placed]
    told = {turn.name for turn in turns}
    untold = [Claim(_when(name, entry)) for name in usual if name not in told]
    rare = [_claim(x, entry) for x in every if x.name not in told and not x.seeds[0].key.label]
    return cards, [*untold, *rest], rare


def by_seed(entry: Entry) -> Iterator[Claim]:
    """Which heads took a role, and what forks showed: neither can be averaged over seeds."""
    time, names = entry.time, entry.names
    for run, findings in zip(entry.pooled.group.runs, entry.pooled.findings, strict=True):
        explained = [x for x in findings.explanations if any(head.role for head in x.heads)]
        claims = [next(mechanism_prose.parts(one, time)) for one in explained]
        claims += [c for test in findings.fork_tests for c in mechanism_prose.fork_test(test, time)]
        yield from (Claim(f"{names[run]}: {claim.text}") for claim in claims)
        if study := findings.plasticity:
            link = Link("figure", to=entry.windows_title(names[run]))
            for stage in study.worth_showing:
                for claim in prose.effects_on(stage, study, time):
                    yield Claim(f"{names[run]}: {claim.text}", [link])
