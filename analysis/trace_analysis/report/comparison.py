"""The report over several runs: means and bands over seeds, and intervals for what turned when."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trace_analysis.findings import groups, roles
from trace_analysis.findings.about import about
from trace_analysis.findings.comparison import pool
from trace_analysis.findings.records import Plasticity
from trace_analysis.findings.seeds import Interval, seed_error
from trace_analysis.findings.shown import plots_of, scores_of
from trace_analysis.findings.wording import Wording, wording_of
from trace_analysis.report import comparison_story, overview
from trace_analysis.report.cells import Cell, Shown
from trace_analysis.report.charts import Chart, Line, Look, Panel, Timeline
from trace_analysis.report.comparison_story import EVERY_SIGNAL, Entry
from trace_analysis.report.document import Claim, Document
from trace_analysis.report.plots import add_plot
from trace_analysis.report.windows import add_windows
from trace_analysis.report.writing import write
from trace_analysis.store.folder import RunFolder, distinct_names
from trace_analysis.store.metrics import Key
from trace_analysis.store.outputs import Outputs
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require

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


def _entry(group: groups.Group, names: groups.Names, in_epochs: bool) -> Entry:
    first, pooled = group.runs[0], pool(group)
    unit = (first.unit, first.steps_per_unit) if in_epochs else ("step", 1)
    return Entry(group.name, pooled, Timeline(*unit, pooled.steps), names)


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
                seeds = pooled.curves[key] if len(pooled.curves[key]) > 1 else []
                behind = [mean._replace(series=seed, role="seed", key=None) for seed in seeds]
                lines.setdefault(title, []).extend([*behind, mean])
    return Chart([Panel("", title, own, _longest(entries)) for title, own in lines.items()])


def _every_signal(document: Document, entries: Sequence[Entry]) -> None:
    """Series with a label can number thousands, so only those of the findings are drawn."""
    curves = [curve for entry in entries for curve in _curves(entry).items()]
    linked = {link.key for link in document.links()}
    is_all = all(key.label for _, key in curves)
    drawn = {title for title, key in curves if not key.label or key in linked or is_all}
    if drawn:
        watched = [series for entry in entries for series in entry.pooled.findings[0].transitions]
        caption = _MEANS
        if any(roles.is_head(series.key) for series in watched):
            caption += _HEADS_DIFFER
        if left_out := len({series.title for series in watched} - drawn):
            caption += f" Each run's own report has {left_out:,} more series."
        document.figure(EVERY_SIGNAL, _overlay(entries, drawn), caption)


def _span(estimate: Interval, time: Timeline) -> Iterator[float | str]:
    return map(time.cell, (estimate.mean, estimate.low, estimate.high))


def _ends(steps: Sequence[int], time: Timeline) -> Shown:
    """Runs that stop early, or are not finished, end at different times."""
    if not steps:
        return Shown("", {})
    text = " to ".join(map(time.when, sorted({min(steps), max(steps)})))
    return Shown(text, {"from": time.cell(min(steps)), "to": time.cell(max(steps))})


def _final_table(document: Document, entries: Sequence[Entry]) -> None:
    rows = []
    for name, pooled, time, _ in entries:
        cells = [
            Cell(float(np.mean(values)), float(seed_error(values))) if values else ""
            for values in pooled.finals.values()
        ]
        rows.append([name, len(pooled.group.runs), *cells, _ends(pooled.last_steps, time)])
    if any(values for entry in entries for values in entry.pooled.finals.values()):
        header = ["group", "seeds", *entries[0].pooled.finals, entries[0].time.unit]
        document.table(document.wording.of(roles.HEADLINE_TITLE), header, rows)


def _timing_tables(document: Document, entry: Entry) -> None:
    name, time, seeds = entry.name, entry.time, entry.pooled.seeds
    times = [
        [what, at.seeds, seeds.runs, *_span(at, time), time.cell(at.resolution)]
        for what, at in seeds.times.items()
    ]
    lags = [
        [lag.first, lag.second, lag.seeds, *_span(lag, time), "yes" if lag.clear else "no"]
        for lag in seeds.lags
    ]
    if times:
        header = [
            "what",
            "confirmed in",
            "of seeds",
            f"mean {time.unit}",
            "95% from",
            "to",
            "resolution",
        ]
        document.table(f"When each series turned: {name}", header, times, folded=True)
    if lags:
        header = ["first", "second", "seeds", f"lag in {time.unit}s", "95% from", "to", "clear"]
        document.table(f"Leads and lags: {name}", header, lags, folded=True)


def _group_section(document: Document, entry: Entry, names: groups.Names) -> None:
    runs, pooled = entry.pooled.group.runs, entry.pooled
    document.section(entry.name)
    document.paragraph("Runs: " + ", ".join(names[run] for run in runs), "aside")
    _timing_tables(document, entry)
    designs: dict[str, dict[str, Plasticity]] = {}
    for run, findings in zip(runs, pooled.findings, strict=True):
        if study := findings.plasticity:
            designs.setdefault(entry.windows_title(names[run]), {})[names[run]] = study
    for title, studies in designs.items():
        add_windows(document, studies, entry.time, title)
    for signal, plot in plots_of(runs[0]):
        if plot.compare:
            titled = dataclasses.replace(plot, title=f"{plot.title}: {entry.name}")
            add_plot(document, pooled.mean, signal, titled, entry.time, pooled.curves)


def _shared(by_group: Mapping[str, Claim]) -> list[Claim]:
    """What several groups have alike is said once."""
    sharing: dict[Claim, list[str]] = {}
    for name, claim in by_group.items():
        sharing.setdefault(claim, []).append(name)
    return [
        claim._replace(text=f"{'; '.join(names)}: " * (len(sharing) > 1) + claim.text)
        for claim, names in sharing.items()
    ]


def _opening(entries: Sequence[Entry], how: str) -> dict[str, list[Claim]]:
    abouts = {entry.name: about(entry.pooled.group.runs[0]) for entry in entries}
    opening = {
        "Task": _shared({name: Claim(x.task, note=x.notes) for name, x in abouts.items()}),
        "Model": _shared({name: Claim(x.model) for name, x in abouts.items()}),
    }
    sizes = "; ".join(f"{entry.name} ({len(entry.pooled.group.runs)})" for entry in entries)
    note = "The task and the model are those of each group's first run."
    return opening | {"Groups": [Claim(f"{how}: {sizes}.", note=note)]}


def _story(document: Document, entry: Entry, names: groups.Names) -> None:
    group = entry.pooled.group
    document.cautions += entry.pooled.cautions
    for run, findings in zip(group.runs, entry.pooled.findings, strict=True):
        document.cautions += [f"{names[run]}: {caution}" for caution in findings.cautions]
    cards, rest, rare = comparison_story.phases(entry)
    document.blocks += cards
    if not (cards or rest):
        document.paragraph(f"{entry.name}: no landmark is alike in most seeds.")
    document.bullets(comparison_story.by_seed(entry))
    with document.fold(f"{entry.name}: in no phase ({len(rest):,})", is_open=not cards):
        document.bullets(rest)
    title = f"{entry.name}: in half of the seeds or fewer ({len(rare):,})"
    with document.fold(title, is_open=not cards):
        document.bullets(rare)


def _crossings(document: Document, entries: Sequence[Entry]) -> None:
    crossed = [(entry, entry.pooled.crossing) for entry in entries if entry.pooled.crossing]
    if panels := [overview.crossing_panel(x, e.pooled.mean, e.time, e.name) for e, x in crossed]:
        columns, first = len({e.pooled.group.grid_place[1] for e, _ in crossed}), crossed[0][1]
        caption = (
            "Means over seeds, with bands of one standard error. A crossing is found with "
            f"{first.normalisation}."
        )
        document.figure(first.title, Chart(panels, "crossing", columns * (columns > 1)), caption)


def _document(
    entries: Sequence[Entry], names: groups.Names, how: str, cautions: Sequence[str]
) -> Document:
    wording = Wording(any(wording_of(run).of_samples for run in names))
    document = Document(f"Comparison of {len(names)} runs", _longest(entries), wording)
    document.opening, document.cautions = _opening(entries, how), list(cautions)
    if (loss := _overlay(entries, {scores_of(run)[roles.LOSS] for run in names})).panels:
        document.lead_figure("The course of training", loss, _MEANS, "loss")
    document.section("Findings")
    document.paragraph(_WHAT_PHASES_ARE, "aside")
    for entry in entries:
        _story(document, entry, names)
    _final_table(document, entries)
    document.section("Side by side")
    _crossings(document, entries)
    _every_signal(document, entries)
    for entry in entries:
        _group_section(document, entry, names)
    return document


def write_comparison(
    folders: Mapping[str, Sequence[RunFolder]] | Sequence[RunFolder],
    out: Path,
    warn: Callable[[str], None],
    cautions: Sequence[str] = (),
) -> Path:
    """Of groups that the user declares by name, or of runs whose groups are found.

    `cautions` head the page, such as one for each run that had to be left out.
    """
    require(not RunFolder(out).exists, f"{out} is a run folder. Give the comparison another --out.")
    every = list(itertools.chain(*folders.values()) if isinstance(folders, Mapping) else folders)
    require(every, "There are no runs to compare. Give some folders.")
    runs = {folder: StoredRun(folder) for folder in every}
    names = {runs[folder]: name for folder, name in distinct_names(list(runs)).items()}
    for run in names:
        require(
            run.metrics,
            f"{run.folder.path} has no measurements. Run `trace-jax replay` on it first.",
        )
    if isinstance(folders, Mapping):
        how = "The runs of each declared group are averaged"
        grouped = [
            groups.declared_group(name, [runs[folder] for folder in members], names)
            for name, members in folders.items()
        ]
    else:
        how = "Runs that differ only in their seed are averaged"
        grouped = sorted(groups.found_groups(list(names), names), key=lambda g: g.grid_place)
    for caution in (caution for group in grouped for caution in group.cautions):
        warn(caution)
    # Seeds are averaged step by step, so a group needs one length of epoch to be counted in them.
    in_epochs = all(run.unit == "epoch" for run in names) and all(
        len({run.steps_per_unit for run in group.runs}) == 1 for group in grouped
    )
    entries, outputs = [_entry(group, names, in_epochs) for group in grouped], Outputs(out)
    outputs.findings({"groups": {e.name: dataclasses.asdict(e.pooled.seeds) for e in entries}})
    return write(_document(entries, names, how, cautions), outputs)
