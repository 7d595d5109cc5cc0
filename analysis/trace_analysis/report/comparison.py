"""The report over several runs: means and bands over seeds, and intervals for what turned when."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trace_analysis.findings.groups import Group, group_runs, mean_over_seeds
from trace_analysis.findings.seeds import across_seeds, seed_error
from trace_analysis.findings.summary import CURVATURE, DIMENSION, NORMALISATION, crossing, summarise
from trace_analysis.report import overview, prose, style
from trace_analysis.report.page import Cell, Page
from trace_analysis.report.plots import add_plot
from trace_analysis.report.windows import add_windows
from trace_analysis.store.files import write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.metrics import Key, Metrics
from trace_analysis.store.stored_run import Run
from trace_jax.errors import require

_HEADLINE = ("exact_match", "token_accuracy", "bleu", "perplexity")
_SIZES, _ABLATIONS = ("small", "medium", "large"), ("none", "no_ffn", "single_head")


class _Summary(NamedTuple):
    group: Group
    mean: Metrics
    findings: list[dict[str, Any]]
    seeds: dict[str, Any]
    time: style.Timeline


def _summary(group: Group, in_epochs: bool) -> _Summary:
    findings = [summarise(run) for run in group.runs]
    steps = np.unique(np.concatenate([s.steps for run in group.runs for s in run.metrics.values()]))
    time = style.Timeline(*(group.runs[0].unit if in_epochs else ("step", 1)), steps)
    return _Summary(group, mean_over_seeds(group.runs), findings, across_seeds(findings), time)


def _grid_place(summary: _Summary) -> tuple[int, int]:
    """The paper's order: ablations down, sizes across."""
    named = zip(
        (_ABLATIONS, _SIZES), map(summary.group.settings.get, ("ablation", "size")), strict=True
    )
    row, column = (order.index(name) if name in order else 0 for order, name in named)
    return row, column


def _geometry_grid(summaries: Sequence[_Summary]) -> Figure:
    sizes = len({_grid_place(summary)[1] for summary in summaries})
    figure, grid = style.panel_grid(len(summaries), columns=sizes if sizes > 1 else 0)
    figure.set_figwidth(figure.get_figwidth() * (1.25 if len(summaries) > 2 else 1))
    entries: dict[str, Any] = {}
    for axes, summary in zip(grid, summaries, strict=True):
        step = crossing(summary.mean[CURVATURE], summary.mean[DIMENSION])["step"]
        entries |= overview.curvature_and_dimension(axes, summary.mean, summary.time, step)
        axes.set_title(style.wrapped(summary.group.name, 40))
    style.legend(figure, entries)
    return figure


def _overlay(summaries: Sequence[_Summary]) -> Figure:
    watched = [summary.group.runs[0].watched() for summary in summaries]
    titles = list(dict.fromkeys(title for one in watched for title in one))
    figure, grid = style.panel_grid(len(titles))
    entries: dict[str, Any] = {
        s.group.name: Line2D([], [], **style.line_style(i)) for i, s in enumerate(summaries)
    }
    longest = max(
        (summary.time for summary in summaries), key=lambda t: t.steps.max() / t.steps_per_unit
    )
    for axes, title in zip(grid, titles, strict=True):
        for index, (summary, keys) in enumerate(zip(summaries, watched, strict=True)):
            if (key := keys.get(title)) in summary.mean:
                look, time = style.line_style(index), summary.time
                for series in (run.metrics[key] for run in summary.group.runs):
                    style.draw_seed(axes, series, time, **look)
                entries |= style.draw_series(axes, summary.mean[key], time, **look)
        style.time_axis(axes, longest)
        axes.set_ylabel(style.wrapped(title, 28))
    style.legend(figure, entries)
    return figure


def _span(estimate: dict[str, Any], time: style.Timeline) -> list[Any]:
    return [
        "" if estimate[k] is None else estimate[k] / time.steps_per_unit
        for k in ("mean", "low", "high")
    ]


def _headline(summary: _Summary) -> str:
    unit, runs = summary.time.unit, summary.seeds["runs"]
    usual = [
        f"{name} at {unit} {style.number(found['mean'] / summary.time.steps_per_unit)} "
        f"({found['seeds']} of {runs})"
        for name, found in summary.seeds["times"].items()
        if 2 * found["seeds"] > runs
    ]
    return f"{summary.group.name}: {'; '.join(usual) or 'no transition is found in most seeds'}."


def _final(summary: _Summary, metric: str) -> Cell | str:
    key = Key("performance", metric, "val")
    values = [run.metrics[key].values[-1] for run in summary.group.runs if key in run.metrics]
    return Cell(float(np.mean(values)), float(seed_error(values))) if values else ""


def _timing_tables(page: Page, summary: _Summary) -> None:
    name, time, seeds = summary.group.name, summary.time, summary.seeds
    interval = [f"mean {time.unit}", "95% from", "to"]
    times = [
        [
            what,
            f"{found['seeds']} of {seeds['runs']}",
            *_span(found, time),
            found["resolution"] / time.steps_per_unit,
        ]
        for what, found in seeds["times"].items()
    ]
    lags = [
        [
            lag["first"],
            lag["second"],
            lag["seeds"],
            *_span(lag, time),
            "yes" if lag["clear"] else "no",
        ]
        for lag in seeds["lags"]
    ]
    if times:
        page.table(
            f"When each series turned: {name}", ["what", "seeds", *interval, "± grid"], times
        )
    if lags:
        page.table(
            f"Leads and lags: {name}",
            ["first", "second", "seeds", f"lag in {time.unit}s", *interval[1:], "clear"],
            lags,
            folded=True,
        )


def _group_section(page: Page, summary: _Summary) -> None:
    group = summary.group
    page.section(group.name)
    page.paragraph("Runs: " + ", ".join(run.folder.path.name for run in group.runs), "aside")
    _timing_tables(page, summary)
    studies = {
        r.folder.path.name: f["plasticity"]
        for r, f in zip(group.runs, summary.findings, strict=True)
        if f["plasticity"]
    }
    if studies:
        add_windows(page, studies, summary.time, f"Plasticity windows: {group.name}")
    for signal, plot in group.runs[0].plots():
        if plot.compare:
            titled = dataclasses.replace(plot, title=f"{plot.title}: {group.name}")
            add_plot(
                page,
                summary.mean,
                signal,
                titled,
                summary.time,
                [run.metrics for run in group.runs],
            )


def write_comparison(folders: Sequence[RunFolder], out: Path) -> Path:
    """Runs that differ only in their seed are averaged."""
    require(not RunFolder(out).exists, f"{out} is a run folder. Give the comparison another --out.")
    runs = [Run.read(folder) for folder in folders]
    for run in runs:
        require(
            run.metrics,
            f"{run.folder.path} has no measurements. Run `trace-jax replay` on it first.",
        )
    in_epochs = all(run.unit[0] == "epoch" for run in runs)
    summaries = sorted((_summary(group, in_epochs) for group in group_runs(runs)), key=_grid_place)
    write_json(out / "findings.json", {"groups": {s.group.name: s.seeds for s in summaries}})
    page = Page(
        out,
        f"Comparison of {len(runs)} runs",
        "Runs that differ only in their seed are averaged",
    )
    page.section("Findings")
    for run in runs:
        for caution in prose.cautions(run):
            page.paragraph(f"{run.folder.path.name}: {caution}", "warning")
    page.bullets(map(_headline, summaries))
    with style.styled():
        if measured := [s for s in summaries if CURVATURE in s.mean and DIMENSION in s.mean]:
            caption = (
                "Means over seeds, with bands of one standard error. A crossing is "
                f"found with {NORMALISATION}."
            )
            page.figure("Curvature and dimension", _geometry_grid(measured), caption)
        caption = (
            "Faint lines are single seeds. A mean and its band cover the steps that "
            "all its seeds reached."
        )
        page.figure("Every signal", _overlay(summaries), caption)
        rows = [
            [s.group.name, len(s.group.runs), *(_final(s, metric) for metric in _HEADLINE)]
            for s in summaries
        ]
        if any(row[-1] for row in rows):
            page.table(
                "Validation performance at the last step", ["group", "seeds", *_HEADLINE], rows
            )
        for summary in summaries:
            _group_section(page, summary)
    return page.write()
