"""The report of logs alone: what went wrong, when things changed, how each run ended, figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.description import about
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Findings
from trace_analysis.logs import declaration
from trace_analysis.logs.log import SIGNAL, Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.report import charts, sentences
from trace_analysis.report.document import (
    Block,
    Bullets,
    Claim,
    Document,
    Fold,
    Heading,
    Link,
    Paragraph,
    Picture,
    Table,
    Timeline,
)
from trace_analysis.report.words import number, plural, some_of
from trace_analysis.store.results import Key
from trace_analysis.store.stored_run import StoredRun

_MOST_NAMED, _MOST_TOLD, _MOST_FOLDED, _MOST_COLUMNS = 6, 8, 100, 4
_WHAT_LANDMARKS_ARE = (
    "A landmark is a rise, fall, peak or spike that a test tells from the noise of training. A "
    "change that is gradual has none."
)


def document_of(run: StoredRun, findings: Findings) -> Document:
    glossary, time = Glossary(run), _timeline(run)
    names = _by_news(run, findings)
    drawn = run.kept_logs.chosen or names[: declaration.MOST_DRAWN]
    figures = list(_figures(glossary, findings, drawn, time))
    # Beside the opening there is room for one panel, and no long legend.
    has_lead = figures and len(figures[0].chart.panels) == len(run.logs) == 1
    lead = figures.pop(0) if has_lead else None
    blocks: list[Block] = [*_sudden_changes(glossary, findings, time)]
    blocks += [Heading("How it ended"), *_endings(glossary, drawn), _every_series(glossary, names)]
    blocks += [Heading("Figures"), *figures] if figures else []
    blocks += _left_out(run, drawn)
    blocks += _sources(run)
    return Document(
        run.folder.path.name,
        time,
        blocks,
        cautions=findings.cautions,
        opening={"Log": [_described(run.logs, time)], "Outcome": [*_outcome(glossary, drawn)]},
        lead=lead,
    )


def _timeline(run: StoredRun) -> Timeline:
    """A logarithmic axis suits only steps that crowd at the start, as Pythia's checkpoints do."""
    steps = np.unique(np.concatenate([series.steps for series in run.logged.values()]))
    return Timeline("step", 1, steps, is_linear=bool(20 * np.quantile(steps, 0.25) > steps[-1]))


def _by_news(run: StoredRun, findings: Findings) -> list[str]:
    """The metrics to report. Of a wide table's, those with the surest landmarks come first."""
    surest: dict[str, float] = {}
    for series in findings.transitions:
        p_values = (found.p_value for found in series.landmarks)
        surest[series.key.metric] = min([surest.get(series.key.metric, 1.0), *p_values])
    names = declaration.reported(run.kept_logs)
    return sorted(names, key=lambda x: -1 if meaning_of(x).is_plain else surest.get(x, 1.0))


def _described(logs: Sequence[Log], time: Timeline) -> Claim:
    count = len({name for log in logs for name in log.series})
    runs = f"{len(logs):,} runs" if logs[1:] else f"The run {logs[0].run}"
    steps = " to ".join(map(time.when, sorted({time.steps[0], time.steps[-1]})))
    notes = list(dict.fromkeys(note for log in logs for note in log.notes))
    return Claim(
        f"{runs}, with {count:,} {plural('metric', count)} at "
        f"{plural('step', len(time.steps))} {steps}.",
        note=" ".join(notes[:_MOST_NAMED]),
    )


def _keys_of(glossary: Glossary, names: Sequence[str]) -> list[Key]:
    """The watched series of those metrics, in their order."""
    place = {name: index for index, name in enumerate(names)}
    keys = [key for key in glossary.watched if key.metric in place]
    return sorted(keys, key=lambda key: place[key.metric])


def _outcome(glossary: Glossary, drawn: Sequence[str]) -> Iterator[Claim]:
    """Of one run. Several have a table."""
    keys = [key for key in _keys_of(glossary, drawn) if glossary.better(key) and not key.label]
    for key in keys[:_MOST_COLUMNS]:
        series = glossary.run.logged[key]
        went = f"went from {number(series.values[0])} to" if len(series.steps) > 1 else "is"
        yield Claim(f"{glossary.watched[key]} {went} {charts.cell(series)}.", [Link("figure", key)])


def _sudden_changes(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Block]:
    narrator = sentences.Narrator(glossary, about(glossary.run), time)
    found = [*(one for phase in findings.phases for one in phase.evidence), *findings.unplaced]
    found.sort(key=lambda one: (not meaning_of(one.key.metric).is_plain, one.p_value))
    told, rest = sorted(found[:_MOST_TOLD], key=lambda one: one.after), found[_MOST_TOLD:]
    yield Heading("Sudden changes", in_notebook=True)
    yield Paragraph(_WHAT_LANDMARKS_ARE, "aside")
    yield Bullets([*map(narrator.claim, told)] or [Claim("No series has a confirmed landmark.")])
    folded = Bullets([*map(narrator.claim, rest[:_MOST_FOLDED])])
    yield Fold(f"More landmarks ({len(folded.claims):,} of {len(rest):,})", [folded])


def _endings(glossary: Glossary, drawn: Sequence[str]) -> Iterator[Table]:
    logs = glossary.run.logs
    keys = {key.metric: key for key in _keys_of(glossary, drawn)}
    names = list(keys)[:_MOST_COLUMNS]
    rows = [
        [
            log.run,
            max(int(series.steps[-1]) for series in log.series.values()),
            *(charts.cell(log.series[name]) if name in log.series else "" for name in names),
        ]
        for log in logs
    ]
    header = ["run", "last step", *(f"last {glossary.metric(keys[x]).title}" for x in names)]
    if logs[1:]:
        yield Table("How each run ended", header, rows)


def _every_series(glossary: Glossary, names: Sequence[str]) -> Table:
    rows, logs = [], glossary.run.logs
    for key in _keys_of(glossary, names):
        series, better = glossary.run.logged[key], glossary.better(key)
        finite = series.where(np.isfinite(series.values))
        best: list[Any] = ["", ""]
        if better and len(finite.steps):
            at = int(finite.values.argmin() if better == "lower" else finite.values.argmax())
            best = [charts.cell(finite, at), int(finite.steps[at])]
        ends = charts.cell(series, 0), charts.cell(series)
        rows.append([key.label or logs[0].run, key.metric, better or "not known", *ends, *best])
    header = ["run", "metric", "better", "first", "last", "best", "best at step"]
    return Table("Every metric", header, rows, folded=bool(logs[1:]) or len(rows) > _MOST_TOLD)


def _figures(
    glossary: Glossary, findings: Findings, drawn: Sequence[str], time: Timeline
) -> Iterator[Picture]:
    plotter = charts.Plotter(glossary, glossary.run.logged, time)
    for plot in declaration.plots_of(glossary.run.kept_logs, drawn):
        for block in plotter.blocks(SIGNAL, plot):
            assert isinstance(block, Picture)
            yield charts.with_landmarks(block, findings.transitions)


def _left_out(run: StoredRun, drawn: Sequence[str]) -> Iterator[Block]:
    names = [name for name in dict.fromkeys(key.metric for key in run.logged) if name not in drawn]
    if names:
        yield Paragraph(
            f"Not drawn, but in metrics.csv: {some_of(names, _MOST_NAMED)}. Choose what to draw "
            "and search with --metrics.",
            "aside",
        )


def _sources(run: StoredRun) -> Iterator[Block]:
    rows = [
        [log.run, log.source, ", ".join(f"{step:,}" for step in log.resumes), " ".join(log.notes)]
        for log in run.logs
    ]
    yield Heading("Data")
    yield Table("What was read", ["run", "from", "resumed at step", "notes"], rows, saved=False)
