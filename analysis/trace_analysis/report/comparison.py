"""The report over several runs: means and bands over seeds, and intervals for what turned when."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.findings import groups
from trace_analysis.findings.comparison import Pooled, pool
from trace_analysis.findings.records import Plasticity
from trace_analysis.findings.roles import HEADLINE_TITLE
from trace_analysis.findings.seeds import Interval, seed_error
from trace_analysis.findings.shown import plots_of
from trace_analysis.report import overview, page, style
from trace_analysis.report.document import Cell, Document
from trace_analysis.report.plots import add_plot
from trace_analysis.report.windows import add_windows
from trace_analysis.store.folder import RunFolder, distinct_names
from trace_analysis.store.outputs import Outputs
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require


class _Entry(NamedTuple):
    """A group's findings, with its time axis."""

    name: str
    pooled: Pooled
    time: style.Timeline


def _entry(group: groups.Group, in_epochs: bool) -> _Entry:
    first = group.runs[0]
    steps = np.unique(np.concatenate([s.steps for run in group.runs for s in run.metrics.values()]))
    unit = (first.unit, first.steps_per_unit) if in_epochs else ("step", 1)
    return _Entry(group.name, pool(group), style.Timeline(*unit, steps))


def _overlay(entries: Sequence[_Entry]) -> Figure:
    watched = [{s.title: s.key for s in e.pooled.findings[0].transitions} for e in entries]
    titles = list(dict.fromkeys(itertools.chain(*watched)))
    figure, grid = style.panel_grid(len(titles))
    legend: dict[str, Any] = {
        entry.name: Line2D([], [], **style.line_style(i)) for i, entry in enumerate(entries)
    }
    longest = max((e.time for e in entries), key=lambda t: t.steps.max() / t.steps_per_unit)
    for axes, title in zip(grid, titles, strict=True):
        for index, ((_, pooled, time), keys) in enumerate(zip(entries, watched, strict=True)):
            if (key := keys.get(title)) in pooled.mean:
                look = style.line_style(index)
                for run in pooled.group.runs:
                    style.draw_seed(axes, run.metrics[key], time, **look)
                legend |= style.draw_series(axes, pooled.mean[key], time, **look)
        style.time_axis(axes, longest)
        axes.set_ylabel(style.wrapped(title, 28))
    style.legend(figure, legend)
    return figure


def _span(estimate: Interval, time: style.Timeline) -> list[Any]:
    steps = estimate.mean, estimate.low, estimate.high
    return ["" if step is None else step / time.steps_per_unit for step in steps]


def _headline(entry: _Entry) -> str:
    seeds, time = entry.pooled.seeds, entry.time
    usual = [
        f"{name} at {time.unit} {time.when(found.mean)} ({found.seeds} of {seeds.runs})"
        for name, found in seeds.times.items()
        if 2 * found.seeds > seeds.runs
    ]
    return f"{entry.name}: {'; '.join(usual) or 'no transition is found in most seeds'}."


def _final_table(document: Document, entries: Sequence[_Entry]) -> None:
    rows = []
    for name, pooled, time in entries:
        cells = [
            Cell(float(np.mean(values)), float(seed_error(values))) if values else ""
            for values in pooled.finals.values()
        ]
        # Runs that stop early, or are not finished, end at different times.
        ends = sorted({min(pooled.last_steps, default=0), max(pooled.last_steps, default=0)})
        rows.append([name, len(pooled.group.runs), *cells, " to ".join(map(time.when, ends))])
    if any(values for entry in entries for values in entry.pooled.finals.values()):
        header = ["group", "seeds", *entries[0].pooled.finals, entries[0].time.unit]
        document.table(HEADLINE_TITLE, header, rows)


def _timing_tables(document: Document, entry: _Entry) -> None:
    name, time, seeds = entry.name, entry.time, entry.pooled.seeds
    times = [
        [what, f"{at.seeds} of {seeds.runs}", *_span(at, time), at.resolution / time.steps_per_unit]
        for what, at in seeds.times.items()
    ]
    lags = [
        [lag.first, lag.second, lag.seeds, *_span(lag, time), "yes" if lag.clear else "no"]
        for lag in seeds.lags
    ]
    if times:
        header = ["what", "seeds", f"mean {time.unit}", "95% from", "to", "± grid"]
        document.table(f"When each series turned: {name}", header, times)
    if lags:
        header = ["first", "second", "seeds", f"lag in {time.unit}s", "95% from", "to", "clear"]
        document.table(f"Leads and lags: {name}", header, lags, folded=True)


def _group_section(document: Document, entry: _Entry, names: groups.Names) -> None:
    runs, pooled = entry.pooled.group.runs, entry.pooled
    document.section(entry.name)
    document.paragraph("Runs: " + ", ".join(names[run] for run in runs), "aside")
    _timing_tables(document, entry)
    # Delays are averaged only over studies that count from one stage and share a tolerance.
    designs: dict[tuple[str, float], dict[str, Plasticity]] = {}
    for run, findings in zip(runs, pooled.findings, strict=True):
        if study := findings.plasticity:
            designs.setdefault((study.anchor, study.tolerance), {})[names[run]] = study
    for studies in designs.values():
        whose = ", ".join(studies) if len(designs) > 1 else entry.name
        add_windows(document, studies, entry.time, f"Plasticity windows: {whose}")
    for signal, plot in plots_of(runs[0]):
        if plot.compare:
            titled = dataclasses.replace(plot, title=f"{plot.title}: {entry.name}")
            add_plot(document, pooled.mean, signal, titled, entry.time, [r.metrics for r in runs])


def _document(entries: Sequence[_Entry], names: groups.Names, subtitle: str) -> Document:
    document = Document(f"Comparison of {len(names)} runs", subtitle)
    document.section("Findings")
    for _, pooled, _ in entries:
        for caution in pooled.group.cautions:
            document.paragraph(caution, "warning")
        for run, findings in zip(pooled.group.runs, pooled.findings, strict=True):
            for caution in findings.cautions:
                document.paragraph(f"{names[run]}: {caution}", "warning")
    document.bullets(map(_headline, entries))
    crossed = [entry for entry in entries if entry.pooled.crossing]
    if panels := [
        overview.Panel(pooled.crossing, pooled.mean, time, name)
        for name, pooled, time in crossed
        if pooled.crossing
    ]:
        columns = len({column for _, column in (e.pooled.group.grid_place for e in crossed)})
        caption = (
            "Means over seeds, with bands of one standard error. A crossing is found with "
            f"{panels[0].crossing.normalisation}."
        )
        draw = functools.partial(overview.crossings, panels, columns if columns > 1 else 0)
        document.figure(panels[0].crossing.title, draw, caption)
    if any(entry.pooled.findings[0].transitions for entry in entries):
        caption = (
            "Faint lines are single seeds. A mean and its band cover the steps that all its seeds "
            "reached."
        )
        document.figure("Every signal", functools.partial(_overlay, entries), caption)
    _final_table(document, entries)
    for entry in entries:
        _group_section(document, entry, names)
    return document


def write_comparison(
    folders: Mapping[str, Sequence[RunFolder]] | Sequence[RunFolder],
    out: Path,
    warn: Callable[[str], None],
) -> Path:
    """Of groups that the user declares by name, or of runs whose groups are found."""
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
        subtitle = "The runs of each declared group are averaged"
        grouped = [
            groups.declared_group(name, [runs[folder] for folder in members], names)
            for name, members in folders.items()
        ]
    else:
        subtitle = "Runs that differ only in their seed are averaged"
        grouped = sorted(groups.found_groups(list(names), names), key=lambda g: g.grid_place)
    for caution in (caution for group in grouped for caution in group.cautions):
        warn(caution)
    # Seeds are averaged step by step, so a group needs one length of epoch to be counted in them.
    in_epochs = all(run.unit == "epoch" for run in names) and all(
        len({run.steps_per_unit for run in group.runs}) == 1 for group in grouped
    )
    entries, outputs = [_entry(group, in_epochs) for group in grouped], Outputs(out)
    outputs.findings({"groups": {e.name: dataclasses.asdict(e.pooled.seeds) for e in entries}})
    return page.write(_document(entries, names, subtitle), outputs)
