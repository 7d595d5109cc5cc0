"""The report of one run: what was found, the figures, then the settings."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.findings.summary import summarise
from trace_analysis.report import overview, prose, style
from trace_analysis.report.page import Page
from trace_analysis.report.plots import add_plot
from trace_analysis.report.windows import add_windows
from trace_analysis.store.export import write_csv
from trace_analysis.store.files import write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import Run


def _crossing_caption(run: Run, crossing: dict[str, Any]) -> str:
    verdict = "there is no lasting fall of curvature below dimension"
    if crossing["step"] is not None:
        verdict = (
            f"curvature last falls below dimension at {run.unit[0]} "
            f"{style.number(crossing['step'] / run.unit[1])}"
        )
    return (
        f"With {crossing['normalisation']}, {verdict}. "
        f"Times that the lines cross: {crossing['crossings']}. "
        "Other axes would move a crossing, so the findings rest on change points."
    )


def _findings(page: Page, run: Run, findings: dict[str, Any], time: style.Timeline) -> None:
    page.section("Findings")
    for caution in prose.cautions(run):
        page.paragraph(caution, "warning")
    page.bullets(prose.sentences(run, findings))
    if findings["transitions"]:
        caption = (
            "A transition is a stretch where a series moves faster than on either side of it, "
            "beyond its noise. About 1 in 20 series of pure noise gets one. Here and below, bands "
            "are one standard error."
        )
        page.figure(
            "Which signal turned when",
            overview.timeline(run.metrics, findings["transitions"], time),
            caption,
            "timeline",
        )
    if findings["crossing"]:
        figure, (axes,) = style.panel_grid(1)
        style.legend(
            figure,
            overview.curvature_and_dimension(axes, run.metrics, time, findings["crossing"]["step"]),
        )
        page.figure("Curvature and dimension", figure, _crossing_caption(run, findings["crossing"]))
    if findings["plasticity"]:
        add_windows(page, {"": findings["plasticity"]}, time)


def _settings(page: Page, run: Run) -> None:
    page.section("Data and settings")
    page.bullets(
        [
            *run.manifest["notes"],
            *(f"Skipped {name}: {why}." for name, why in run.index.skipped.items()),
            "Every setting is listed, also those that do not apply to this data or model.",
        ]
    )
    signals = {
        f"{name}.{k}": v
        for name, entry in run.index.signals.items()
        for k, v in entry["settings"].items()
    }
    versions = run.manifest["versions"] | {"data hash": run.manifest["data_hash"]}
    for title, values in (
        ("Run", run.manifest["config"]),
        ("Signals", signals),
        ("Versions", versions),
    ):
        if values:
            page.table(
                title,
                ("name", "value"),
                [(k, str(v)) for k, v in values.items()],
                folded=True,
                save=False,
            )


def write_report(folder: RunFolder) -> Path:
    """Write `metrics.csv`, `findings.json`, the figures and the page from the stored results."""
    run = Run.read(folder)
    findings = summarise(run)
    write_csv(folder, run.index)
    write_json(folder.path / "findings.json", findings)
    gaps = tuple(map(int, run.index.damaged))
    steps = np.unique(
        np.concatenate([np.array(gaps, int), *(s.steps for s in run.metrics.values())])
    )
    time = style.Timeline(*run.unit, steps, findings["stages"], gaps)
    subtitle = (
        f"{run.manifest['name']} · {run.manifest['parameters']:,} parameters · "
        f"{len(steps):,} points in time"
    )
    page = Page(folder.path, folder.path.name, subtitle)
    with style.styled():
        _findings(page, run, findings, time)
        for signal, plots in itertools.groupby(run.plots(), key=lambda item: item[0]):
            page.section(signal.replace("_", " ").capitalize())
            for _, plot in plots:
                add_plot(page, run.metrics, signal, plot, time)
    _settings(page, run)
    return page.write()
