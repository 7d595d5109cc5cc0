"""The report over several runs: the phases that most seeds share, and means and bands over them."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.comparison import Pooled, declared_group, found_groups, pool
from trace_analysis.findings.description import Wording, about
from trace_analysis.findings.differences import ONLY_LOGGED, differences, facts_of
from trace_analysis.findings.glossary import is_head
from trace_analysis.findings.phases import Span, gathered
from trace_analysis.findings.plasticity import interventions
from trace_analysis.findings.records import Evidence, Plasticity
from trace_analysis.findings.seeds import Event, Interval, seed_error, turn_name
from trace_analysis.findings.subjects import principals
from trace_analysis.report import charts, forks, mechanisms, overview, sentences, skills, troubles
from trace_analysis.report.document import (
    Block,
    Bullets,
    Card,
    Chart,
    Claim,
    Document,
    Fold,
    Heading,
    Line,
    Link,
    Look,
    Panel,
    Paragraph,
    Picture,
    Table,
    Timeline,
    linked_series,
)
from trace_analysis.report.sentences import HEADINGS, MOST_SHOWN
from trace_analysis.report.words import listed, measured
from trace_analysis.store.export import page_of
from trace_analysis.store.folder import RunFolder, distinct_names
from trace_analysis.store.results import Key, Metrics, Series
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require

Folders = Mapping[str, Sequence[RunFolder]] | Sequence[RunFolder]  # in declared groups, or not

_EVERY_SIGNAL = "Every signal"
_WHAT_PHASES_ARE = (
    "A landmark is a rise, fall, peak or spike that a test tells from the noise of training. Those "
    "of several seeds count as one if they are alike in size and time. A phase is those that most "
    "of a group's seeds have, and that fall together. A landmark's time is the middle of its "
    "interval."
)
_MEANS = (
    "Faint lines are single seeds. A mean and its band, which is one standard error over the "
    "seeds, cover the span that all its seeds reached; a seed is interpolated at a marked step. A "
    "group of one run has that run's own band."
)
_HEADS_DIFFER = (
    " A head's number is arbitrary, so seeds' heads are averaged only where they share a landmark."
)


class Entry(NamedTuple):
    """A group's findings, with its time axis."""

    name: str
    pooled: Pooled
    time: Timeline
    seeds: list[str]  # the names of its runs

    @property
    def runs(self) -> Sequence[StoredRun]:
        return self.pooled.group.runs

    def curves_of(self, key: Key) -> dict[str, Series]:
        return {self.seeds[place]: series for place, series in self.pooled.curves[key].items()}


def entries_of(folders: Folders, warn: Callable[[str], None]) -> list[Entry]:
    every = list(itertools.chain(*folders.values()) if isinstance(folders, Mapping) else folders)
    require(every, "There are no runs to compare. Give some folders.")
    runs = {folder: StoredRun(folder) for folder in every}
    names = {runs[folder]: name for folder, name in distinct_names(list(runs)).items()}
    for run in names:
        remedy = "Run `trace-jax replay` on it first."
        require(run.measured, f"{run.folder.path} has no measurements. {remedy}")
    if isinstance(folders, Mapping):
        grouped = [
            declared_group(name, [runs[folder] for folder in members], names)
            for name, members in folders.items()
        ]
    else:
        grouped = sorted(found_groups(list(names), names), key=lambda g: g.grid_place)
    # Seeds are averaged step by step, so a group needs one length of epoch to be counted in them.
    in_epochs = all(run.unit == "epoch" for run in names) and all(
        len({run.steps_per_unit for run in group.runs}) == 1 for group in grouped
    )
    entries = []
    for group in grouped:
        for caution in group.cautions:
            warn(caution)
        unit = ("epoch", group.runs[0].steps_per_unit) if in_epochs else ("step", 1)
        pooled, seeds = pool(group), [names[run] for run in group.runs]
        entries.append(Entry(group.name, pooled, Timeline(*unit, pooled.steps), seeds))
    return entries


def document_of(
    entries: Sequence[Entry], folders: Folders, cautions: Sequence[str], out: Path
) -> Document:
    glossaries = {x.run: x for entry in entries for x in entry.pooled.glossaries}.values()
    wording = max(glossary.wording for glossary in glossaries)  # the one that claims least
    runs = [
        skills.OfRun(seed, glossary, findings.skills, time)
        for _, pooled, time, seeds in entries
        for seed, glossary, findings in zip(seeds, pooled.glossaries, pooled.findings, strict=True)
    ]
    blocks: list[Block] = [Heading("Findings"), Paragraph(_WHAT_PHASES_ARE, "aside")]
    cautions = [*cautions, *skills.unlike(runs)]
    for entry in entries:
        blocks += _story(entry)
        cautions += entry.pooled.cautions
        for seed, findings in zip(entry.seeds, entry.pooled.findings, strict=True):
            cautions += [f"{seed}: {caution}" for caution in findings.cautions]
    blocks += [Heading("Side by side"), *_crossings(entries)]
    blocks += _every_signal(entries, linked_series(blocks))
    for entry in entries:
        blocks += _group_section(entry)
    loss = _overlay(entries, {x.scores[x.loss] for x in glossaries if x.loss})
    course = Picture("The course of training", loss, _MEANS, "loss") if loss.panels else None
    pictures = [picture for picture in (_when_learned(runs), course) if picture]
    tables = [*_what_differs(entries), *_final_table(entries, wording), skills.compared(runs)]
    return Document(
        f"Comparison of {len(glossaries)} runs",
        _longest(entries),
        blocks,
        cautions,
        _opening(entries, runs, out, are_declared=isinstance(folders, Mapping)),
        next(iter(pictures), None),
        [*tables, *pictures[1:]],
        _about(entries),
    )


def _what_differs(entries: Sequence[Entry]) -> Iterator[Block]:
    """Of each group's first run, since the others are its seeds."""
    differing = differences(facts_of([entry.runs[0] for entry in entries]))
    if differing[0]:
        rows = [[name, *(own[name] for own in differing)] for name in differing[0]]
        yield Table("What differs", ["setting", *(entry.name for entry in entries)], rows)
    if entries[1:] and not all(entry.runs[0].manifest.trained_here for entry in entries):
        yield Paragraph(ONLY_LOGGED, "aside")


def _when_learned(runs: Sequence[skills.OfRun]) -> Picture | None:
    """The runs of one skill stand together. They need one unit of time."""
    if len({run.time.steps_per_unit for run in runs}) > 1:
        return None
    stretches = [
        (found.name, one)
        for run in runs
        for found in principals(run.skills)
        for one in overview.of_skill(found, run.time, f"{found.name}, {run.name}")
    ]
    time = max((run.time for run in runs), key=lambda time: time.steps.max())
    time = overview.with_occasions(time, *(run.glossary.run for run in runs))
    return overview.picture([one for _, one in sorted(stretches, key=lambda x: x[0])], time)


def _reports(entry: Entry, out: Path) -> Claim:
    pages = (
        os.path.relpath(page_of(run.folder.path).resolve(), out.resolve()) for run in entry.runs
    )
    links = [
        Link(seed, file=Path(x).as_posix()) for seed, x in zip(entry.seeds, pages, strict=True)
    ]
    return Claim("" if entry.seeds == [entry.name] else f"{entry.name}:", links)


def _opening(
    entries: Sequence[Entry], runs: Sequence[skills.OfRun], out: Path, are_declared: bool
) -> dict[str, list[Claim]]:
    how = (
        "The runs of each declared group" if are_declared else "Runs that differ only in their seed"
    )
    sizes = "; ".join(f"{entry.name} ({len(entry.runs)})" for entry in entries)
    note = "The task and the model are those of each group's first run."
    averaged = [Claim(f"{how} are averaged: {sizes}.", note=note)]
    wrong = [
        Claim(f"{seed}: {claim.text}")
        for _, pooled, time, seeds in entries
        for seed, glossary, findings in zip(seeds, pooled.glossaries, pooled.findings, strict=True)
        for claim in troubles.went_wrong(glossary, findings.troubles, time)[:1]
    ]
    return {
        troubles.WRONG: wrong,
        "Skills differ": list(skills.disagreements(runs))[:MOST_SHOWN],
        "Groups": averaged if any(entry.runs[1:] for entry in entries) else [],
        "Reports": [_reports(entry, out) for entry in entries],
    }


def _about(entries: Sequence[Entry]) -> dict[str, list[Claim]]:
    abouts = {entry.name: about(entry.runs[0]) for entry in entries}
    return {
        "Task": _said_once({name: Claim(x.task, note=x.notes) for name, x in abouts.items()}),
        "Model": _said_once({name: Claim(x.model) for name, x in abouts.items()}),
    }


def _said_once(by_group: Mapping[str, Claim]) -> list[Claim]:
    """With the names of the groups that each is true of, unless it is true of all."""
    sharing: dict[Claim, list[str]] = {}
    for name, claim in by_group.items():
        sharing.setdefault(claim, []).append(name)
    if len(sharing) == 1:
        return list(sharing)
    return [x._replace(text=f"{'; '.join(names)}: {x.text}") for x, names in sharing.items()]


# A group's phases.


class _Turn(NamedTuple):
    """A landmark or a stage, with the evidence of each seed that has it."""

    name: str
    seeds: list[Evidence]
    event: Event | None = None

    @property
    def restates_loss(self) -> bool:
        return 2 * sum(found.restates_loss for found in self.seeds) > len(self.seeds)

    @property
    def span(self) -> Span:
        one, ends = self.seeds[0], [e.course[1].step for e in self.seeds if e.kind == "onset"]
        before, after = np.mean([(found.before, found.after) for found in self.seeds], 0).tolist()
        return Span(
            before,
            after,
            must_lead=one.kind == "stage",
            may_lead=not (self.restates_loss or all(found.occasion for found in self.seeds)),
            stands_alone=not (one.is_internal and one.key.label),
            lasts_until=float(np.mean(ends)) if ends else None,
        )

    @property
    def rank(self) -> tuple[object, ...]:
        """Those that say most come first."""
        one = self.seeds[0]
        return (
            one.kind != "stage",
            self.restates_loss,
            one.is_internal,
            one.subject == "needs",
            bool(one.key.label),
            one.key.split != "val",
            -len(self.seeds),
        )


def _turns(pooled: Pooled) -> list[_Turn]:
    stages: dict[str, list[Evidence]] = {}
    by_place = {}
    for seed, findings in enumerate(pooled.findings):
        for found in itertools.chain(*(x.evidence for x in findings.phases), findings.unplaced):
            by_place[seed, found.key, found.kind, found.before, found.after] = found
            if found.kind == "stage":
                stages.setdefault(turn_name(found.title, "stage", True), []).append(found)
    turns = [_Turn(name, stages[name]) for name in pooled.seeds.times if name in stages]
    for event in pooled.events:
        seeds = [by_place[i, key, c.kind, c.before, c.after] for i, key, c in event.sightings]
        turns.append(_Turn(event.name, seeds, event))
    return sorted(turns, key=lambda turn: turn.rank)


def _story(entry: Entry) -> Iterator[Block]:
    """The cards; what most seeds have that is on none; and the main landmarks of fewer seeds."""
    every, seeds = _turns(entry.pooled), entry.pooled.seeds
    usual = [name for name, at in seeds.times.items() if 2 * at.seeds > seeds.runs]
    turns = [turn for turn in every if turn.name in usual]
    phases = gathered([turn.span for turn in turns])
    for number, members in enumerate(phases, 1):
        yield _card(number, [turns[index] for index in members], entry)
    told, placed = {turn.name for turn in turns}, set(itertools.chain(*phases))
    rest = [Claim(_when(name, entry)) for name in usual if name not in told]
    rest += [_claim(turn, entry) for index, turn in enumerate(turns) if index not in placed]
    rare = [_claim(x, entry) for x in every if x.name not in told and not x.seeds[0].key.label]
    if not (phases or rest):
        yield Paragraph(f"{entry.name}: no landmark is alike in most seeds.")
    yield Bullets(list(_by_seed(entry)))
    for where, claims in (("in no phase", rest), ("in half of the seeds or fewer", rare)):
        yield Fold(f"{entry.name}: {where} ({len(claims):,})", [Bullets(claims)], not phases)


def _card(number: int, turns: Sequence[_Turn], entry: Entry) -> Card:
    def told(own: Sequence[_Turn]) -> list[Claim]:
        return [_claim(turn, entry) for turn in own]

    lead, *others = turns
    news = [lead, *(turn for turn in others if not turn.restates_loss)]
    parts, rest = {}, list[_Turn]()
    for subject, heading in HEADINGS.items():
        own = [turn for turn in news if turn.seeds[0].subject == subject]
        parts[heading] = told(own[:MOST_SHOWN])
        rest += own[MOST_SHOWN:]
    folded = sentences.folded(rest, [turn for turn in others if turn.restates_loss], told)
    before, after = map(entry.time.when, lead.span[:2])
    when = f"{entry.name} · {entry.time.unit}s {before} to {after}, on average"
    return Card(number, when, lead.name, parts, folded)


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
    return f"{name} at {time.at(at.mean)} ({count})."


def _claim(turn: _Turn, entry: Entry) -> Claim:
    seeds, event = turn.seeds, turn.event
    key, span = event.key if event else seeds[0].key, entry.time.in_units(*turn.span[:2])
    link = Link("figure", key, span, _EVERY_SIGNAL, entry.name)
    text = _when(turn.name, entry, is_tested=bool(event))
    if any(len(found.course) < 2 for found in seeds):
        return Claim(text, [link])
    start, end = (float(np.mean([found.course[i].value for found in seeds])) for i in (0, 1))
    baselines = {"the first value": [found.first.value for found in seeds]}
    for baseline in (baseline for found in seeds for baseline in found.baselines):
        baselines.setdefault(baseline.name, []).append(baseline.value)
    means = [(name, float(np.mean(values))) for name, values in baselines.items()]
    note = f"On average {sentences.from_to(start, end)}. {sentences.to_compare(means)}"
    if any(found.flagged for found in seeds):
        note += " Some of those values are flagged."
    if event and event.by_role:
        heads = [f"{one.key.label} in {entry.seeds[one.seed]}" for one in event.sightings]
        note += f" The {'heads are' if len(heads) > 1 else 'head is'} {listed(heads)}."
    if returns := sum(found.only_returns for found in seeds):
        text += f" In {returns} of them that is a move back, and not clearly past the first value."
    if causes := [found.occasion.what for found in seeds if found.occasion]:
        text += f" In {len(causes)} of them that is where {causes[0]}."
    return Claim(text + _in_other_seeds(event, entry) if event else text, [link], note)


def _in_other_seeds(event: Event, entry: Entry) -> str:
    """What the curves of the seeds without the landmark did meanwhile."""
    having = {one.seed for one in event.sightings}
    steps = [[point.step for point in one.change.course[:2]] for one in event.sightings]
    start, stop = np.mean(steps, 0).tolist()
    way, went = np.sign(event.sightings[0].change.size), []
    for seed, run in enumerate(entry.runs):
        if seed not in having and (legs := _legs(event, run.metrics, start, stop)):
            key, leg = max(legs.items(), key=lambda item: way * (item[1][1] - item[1][0]))
            where = f" in {entry.seeds[seed]} ({key.label})" if event.by_role else ""
            went.append(sentences.from_to(*leg) + where)
    others = "other seeds go" if len(went) > 1 else "other seed goes"
    if event.by_role:
        others = "head that moves furthest that way goes"
    return f" Between {entry.time.span(start, stop)}, the {others} {listed(went)}." if went else ""


def _legs(event: Event, metrics: Metrics, start: float, stop: float) -> dict[Key, list[float]]:
    """The values at two steps of the event's series, or of its measure for every head."""
    own = event.sightings[0].key
    keys = [own]
    if event.by_role:
        keys = [k for k in metrics if is_head(k) and k._replace(label=own.label) == own]
    return {
        key: np.interp([start, stop], x.steps, x.values).tolist()
        for key in keys
        if (x := metrics.get(key)) and x.steps[0] <= start and stop <= x.steps[-1]
    }


def _by_seed(entry: Entry) -> Iterator[Claim]:
    """Which heads took a role, and what forks showed: neither can be averaged over seeds."""
    titles = {seed: title for title, studies in _studies(entry).items() for seed in studies}
    for seed, run, findings in zip(entry.seeds, entry.runs, entry.pooled.findings, strict=True):
        for found in findings.explanations:
            if text := mechanisms.roles_taken(found, entry.time):
                yield Claim(f"{seed}: {text}")
        windows = titles.get(seed, "")
        for claim in forks.claims(findings, interventions(run), entry.time, windows=windows):
            yield Claim(f"{seed}: {claim.text}", claim.links)


def _studies(entry: Entry) -> dict[str, forks.Studies]:
    """By the title of their figure. To be averaged, they must share an anchor and a tolerance."""
    designs: dict[tuple[str, float], dict[str, Plasticity]] = {}
    for seed, findings in zip(entry.seeds, entry.pooled.findings, strict=True):
        if study := findings.plasticity:
            designs.setdefault((study.anchor, study.tolerance), {})[seed] = study
    return {
        f"{forks.WINDOWS}: {entry.name if len(designs) == 1 else ', '.join(alike)}": alike
        for alike in designs.values()
    }


# The groups side by side, and then each one's own figures and tables.


def _longest(entries: Sequence[Entry]) -> Timeline:
    return max((entry.time for entry in entries), key=lambda t: t.steps.max() / t.steps_per_unit)


def _curves(entry: Entry) -> dict[str, Key]:
    """The group's means, by their titles."""
    pooled = entry.pooled
    keys = {series.title: series.key for series in pooled.findings[0].transitions}
    keys |= {event.name: event.key for event in pooled.events if event.by_role}
    return {title: key for title, key in keys.items() if key in pooled.mean}


def _overlay(entries: Sequence[Entry], titles: Collection[str]) -> Chart:
    lines: dict[str, list[Line]] = {}
    for index, entry in enumerate(entries):
        pooled, unit = entry.pooled, entry.time.steps_per_unit
        for title, key in _curves(entry).items():
            if title in titles:
                mean = Line(entry.name, pooled.mean[key], Look(index), key=key, steps_per_unit=unit)
                behind = charts.seeds_of(mean, entry.curves_of(key))
                if len(entries) == 1:  # the colours are not needed for groups
                    behind = [
                        line._replace(name=entry.seeds[place], look=Look(1 + place))
                        for line, place in zip(behind, pooled.curves[key], strict=False)
                    ]
                lines.setdefault(title, []).extend([*behind, mean])
    return Chart([Panel("", title, own, _longest(entries)) for title, own in lines.items()])


def _every_signal(entries: Sequence[Entry], linked: Collection[Key]) -> Iterator[Picture]:
    """Series with a label can number thousands, so only those that are `linked` to are drawn."""
    curves = [curve for entry in entries for curve in _curves(entry).items()]
    is_all = all(key.label for _, key in curves)
    if drawn := {title for title, key in curves if not key.label or key in linked or is_all}:
        watched = [series for entry in entries for series in entry.pooled.findings[0].transitions]
        caption = _MEANS
        if any(is_head(series.key) for series in watched):
            caption += _HEADS_DIFFER
        if left_out := len({series.title for series in watched} - drawn):
            caption += f" Each run's own report has {left_out:,} more series."
        yield Picture(_EVERY_SIGNAL, _overlay(entries, drawn), caption)


def _crossings(entries: Sequence[Entry]) -> Iterator[Picture]:
    if crossed := [(entry, entry.pooled.crossing) for entry in entries if entry.pooled.crossing]:
        panels = [charts.crossing_panel(x, e.pooled.mean, e.time, e.name) for e, x in crossed]
        columns, first = len({e.pooled.group.grid_place[1] for e, _ in crossed}), crossed[0][1]
        yield Picture(
            first.title,
            Chart(panels, "crossing", columns if columns > 1 else 0),
            "Means over seeds, with bands of one standard error. A crossing is found with "
            f"{first.normalisation}.",
        )


def _final_table(entries: Sequence[Entry], wording: Wording) -> Iterator[Table]:
    glossaries = [glossary for entry in entries for glossary in entry.pooled.glossaries]
    columns, rows = dict.fromkeys(name for x in glossaries for name in x.compared), []
    for name, pooled, time, seeds in entries:
        by_column = [
            [x.run.metrics[key] for x in pooled.glossaries if (key := x.compared.get(column))]
            for column in columns
        ]
        finals = ([series.values[-1] for series in own] for own in by_column)
        cells = [measured(float(np.mean(x)), float(seed_error(x))) if x else "" for x in finals]
        # Runs that stop early, or are not finished, end at different times.
        ends = [int(series.steps[-1]) for own in by_column for series in own]
        span = min(ends, default=None), max(ends, default=None)
        rows.append([name, len(seeds), *cells, time.range_cell(*span)])
    if any(key for glossary in glossaries for key in glossary.compared.values()):
        header = ["group", "seeds", *columns, entries[0].time.unit]
        yield Table(wording.of("Validation performance at the last step"), header, rows)


def _group_section(entry: Entry) -> Iterator[Block]:
    name, pooled, time, _ = entry
    yield Heading(name)
    yield from _timing_tables(entry)
    described = {fork: text for run in entry.runs for fork, text in interventions(run).items()}
    for title, studies in _studies(entry).items():
        yield from forks.study_blocks(studies, described, time, title)
    behind = {key: entry.curves_of(key) for key in pooled.curves}
    plotter = charts.Plotter(pooled.glossaries[0], pooled.mean, time, behind)
    for signal, plot in pooled.glossaries[0].plots:
        if plot.compare:
            yield from plotter.blocks(
                signal, dataclasses.replace(plot, title=f"{plot.title}: {name}")
            )


def _timing_tables(entry: Entry) -> Iterator[Table]:
    def cells(found: Interval) -> Iterator[float | str]:
        return map(time.cell, (found.mean, found.low, found.high))

    time, seeds = entry.time, entry.pooled.seeds
    header = ["what", "confirmed in", "of seeds", f"mean {time.unit}", "95% from", "to"]
    times = [
        [what, at.seeds, seeds.runs, *cells(at), time.cell(at.resolution)]
        for what, at in seeds.times.items()
    ]
    yield Table(f"When each series turned: {entry.name}", [*header, "resolution"], times, True)
    header = ["first", "second", "seeds", f"lag in {time.unit}s", "95% from", "to", "clear"]
    lags = [
        [lag.first, lag.second, lag.seeds, *cells(lag), "yes" if lag.clear else "no"]
        for lag in seeds.lags
    ]
    yield Table(f"Leads and lags: {entry.name}", header, lags, folded=True)
