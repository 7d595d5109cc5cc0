"""The report of one run: what was found, the figures, then the settings."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trace_analysis.findings.about import about, settings_of
from trace_analysis.findings.records import Crossing, Findings
from trace_analysis.findings.shown import plots_of, undrawn_metrics
from trace_analysis.findings.summary import summarise
from trace_analysis.findings.wording import wording_of
from trace_analysis.report import landmark_prose, mechanisms, overview, prose
from trace_analysis.report.charts import Chart, Timeline
from trace_analysis.report.document import Document
from trace_analysis.report.plots import add_plot, lacks_metrics
from trace_analysis.report.story import add_story
from trace_analysis.report.windows import add_windows
from trace_analysis.report.words import listed
from trace_analysis.report.writing import write
from trace_analysis.signals import catalogue
from trace_analysis.store.export import write_csv
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.labelled import array_names
from trace_analysis.store.outputs import Outputs
from trace_analysis.store.stored_run import StoredRun

_TIMELINE_CAPTION = (
    "Shading marks where each confirmed landmark lies. Each was tested against noise that may "
    "wander like a random walk, and against the error of the examples. The tests of all the series "
    "together aim to keep false ones under 1 in 20 of those confirmed. Here and below, a band is "
    "one standard error over the examples, unless a caption says otherwise."
)
_MAX_LABELLED_STRIPS = 12


def _crossing_caption(crossing: Crossing, time: Timeline) -> str:
    falling, rising = crossing.falling.noun, crossing.rising.noun
    verdict = f"there is no lasting fall of {falling} below {rising}"
    if crossing.step is not None:
        verdict = f"{falling} last falls below {rising} at {time.unit} {time.when(crossing.step)}"
    return (
        f"With {crossing.normalisation}, {verdict}. "
        f"Times that the lines cross: {crossing.crossings}. "
        "Other axes would move a crossing, so the findings rest on landmarks."
    )


def _landmarks(document: Document, run: StoredRun, findings: Findings) -> None:
    """The timeline has every landmark that no signal's figure has, so each has a link."""
    time, watched = document.time, findings.transitions
    drawn = {
        (signal, metric)
        for signal, plot in plots_of(run)
        if plot.kind != "table"
        for metric in plot.metrics
    }
    labelled = [series for series in watched if series.key.label]
    plain = [series for series in watched if not series.key.label]
    marked = [series for series in labelled if series.landmarks or not plain]
    marked = [
        s
        for i, s in enumerate(marked)
        if i < _MAX_LABELLED_STRIPS or (s.landmarks and s.key[:2] not in drawn)
    ]
    if strips := [*plain, *marked]:
        left_out = f" Of {len(labelled)} series by label, {len(marked)} are drawn." * bool(labelled)
        chart = overview.timeline(run.metrics, strips, time)
        with document.fold("Every watched series on one time axis"):
            document.figure(
                "Which signal turned when", chart, _TIMELINE_CAPTION + left_out, "timeline"
            )
    header, rows = landmark_prose.table(watched, time)
    if rows:
        document.table("Landmarks", header, rows, folded=True)
    if crossing := findings.crossing:
        chart = Chart([overview.crossing_panel(crossing, run.metrics, time)], "crossing")
        with document.fold("The crossing that TRACE looks for"):
            document.figure(crossing.title, chart, _crossing_caption(crossing, time))


def _signals(document: Document, run: StoredRun, time: Timeline) -> None:
    for signal, plots in itertools.groupby(plots_of(run), key=lambda item: item[0]):
        document.section(signal.replace("_", " ").capitalize())
        for _, plot in plots:
            add_plot(document, run.metrics, signal, plot, time)
            # A built-in plot may be of metrics that do not apply to this task.
            if lacks_metrics(run.metrics, signal, plot) and not run.index.signals[signal].built_in:
                known = sorted({key.metric for key in run.metrics if key.signal == signal})
                document.paragraph(
                    f"{plot.title} draws {list(plot.metrics)}, but the signal's metrics that can "
                    f"be drawn are {known}. Mend the Plot and replay.",
                    "warning",
                )
        if undrawn := undrawn_metrics(run, signal):
            document.paragraph(
                f"Not drawn, but in metrics.csv: {', '.join(undrawn)}. Give the signal `plots` to "
                "choose its figures.",
                "aside",
            )


def _arrays(document: Document, run: StoredRun) -> None:
    if arrays := array_names(run):
        rows = [
            [k.signal, k.metric, k.split, k.layer, ", ".join(dims)] for k, dims in arrays.items()
        ]
        document.table(
            "Arrays: read each with trace_analysis.open_run(folder).array(signal, metric)",
            ["signal", "metric", "split", "layer", "dimensions"],
            rows,
            folded=True,
            save=False,
        )


def _unmeasured(run: StoredRun) -> Iterator[str]:
    index, wording = run.index, wording_of(run)
    yield from (f"Skipped {name}: {wording.of(why)}." for name, why in index.skipped.items())
    asked = dict.fromkeys([*run.manifest.signals, *index.declarations, *index.skipped])
    if waiting := [name for name in asked if not (name in index.skipped or run.records(name))]:
        yield f"Asked for, but not measured yet: {listed(waiting)}."
    if others := [name for name in catalogue.stored()["summaries"] if name not in asked]:
        yield f"Built-in signals that were not asked for: {listed(others)}."


def _signal_settings(run: StoredRun) -> Iterator[tuple[str, object]]:
    """A folder leaves out some settings that are at their defaults, which never change."""
    for name, declared in run.index.signals.items():
        defaults = catalogue.defaults(name) if declared.built_in else {}
        yield from ((f"{name}.{k}", v) for k, v in {**defaults, **declared.settings}.items())


def _settings(document: Document, run: StoredRun) -> None:
    manifest, signals = run.manifest, dict(_signal_settings(run))
    document.section("Data and settings")
    which = "Every setting" if manifest.trained_here else "Every setting but those of training"
    caveat = f"{which} is listed, also those that do not apply to this data or model."
    document.bullets([*_unmeasured(run), caveat])
    _arrays(document, run)
    versions = manifest.versions | {"data hash": manifest.data_hash}
    for title, values in (("Run", settings_of(run)), ("Signals", signals), ("Versions", versions)):
        if rows := [(name, str(value)) for name, value in values.items()]:
            document.table(title, ("name", "value"), rows, folded=True, save=False)


def document_of(run: StoredRun, findings: Findings) -> Document:
    gaps = tuple(findings.damaged)
    steps = np.unique(
        np.concatenate([np.array(gaps, int), *(s.steps for s in run.metrics.values())])
    )
    time = Timeline(run.unit, run.steps_per_unit, steps, findings.stages, gaps)
    document = Document(run.folder.path.name, time, wording_of(run))
    add_story(document, run, findings, about(run))
    _landmarks(document, run, findings)
    if findings.plasticity:
        document.section("Freezing")
        add_windows(document, {"": findings.plasticity}, time, prose.WINDOWS)
    mechanisms.add_mechanisms(document, run, findings)
    _signals(document, run, time)
    _settings(document, run)
    return document


def write_report(folder: RunFolder) -> Path:
    """Write `metrics.csv`, `findings.json`, the figures and the page from the stored results."""
    with folder.exporting():
        run, outputs = StoredRun(folder), Outputs(folder.path)
        findings = summarise(run)
        write_csv(run)
        outputs.findings(findings.as_json())
        return write(document_of(run, findings), outputs)
