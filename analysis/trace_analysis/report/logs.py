"""The report of logs alone: what went wrong, when things changed, how each run ended, figures."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.changes import as_meant
from trace_analysis.findings.description import about
from trace_analysis.findings.differences import ONLY_LOGGED, differences, logged_facts
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.records import Evidence, Findings, Timed
from trace_analysis.logs import declaration
from trace_analysis.logs.log import SIGNAL
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.report import charts, overview, sentences, single, timings, troubles
from trace_analysis.report.document import (
    Block,
    Board,
    Bullets,
    Chart,
    Claim,
    Document,
    Fold,
    Heading,
    Paragraph,
    Picture,
    Stretch,
    Table,
    Tile,
    Timeline,
)
from trace_analysis.report.words import number, plural, some_of
from trace_analysis.store.results import Key
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require

_MOST_NAMED, _MOST_TOLD, _MOST_FOLDED, _MOST_LEADING = 6, 8, 100, 4
_MOST_UNDIRECTED = 2
_COURSES = {  # by whether each move is a gain
    (True,): "Improved",
    (True, False): "Improved, then got worse",
    (False,): "Got worse",
}
_TROUBLES = {"nan": "NaN", "burst": "burst of spikes", "late": "worse at the last step"}
_WHAT_LANDMARKS_ARE = (
    "A landmark is a rise, fall, peak or spike that a test tells from the noise of training. A "
    "change that is gradual has none."
)


def document_of(run: StoredRun, findings: Findings) -> Document:
    require(run.logs, f"{run.folder.logs} is missing. Repeat `trace-jax logs`.")
    glossary, time = Glossary(run), overview.with_occasions(_timeline(run), run)
    drawn = run.kept_logs.chosen or _by_news(run, findings)[: declaration.MOST_DRAWN]
    figures = list(_figures(glossary, findings, drawn, time))
    blocks = list(troubles.overflow(glossary, findings, time))
    if figures:
        blocks += [Heading("Figures"), *figures]
    blocks += _left_out(run, drawn)
    blocks += timings.section(findings, time)
    blocks += _sudden_changes(glossary, findings, time)
    blocks += [Heading("Data"), _every_series(glossary), _sources(run)]
    leading = _leading(glossary, drawn)
    few = leading if len(leading) <= _MOST_LEADING else []
    timed = [one for key in few for one in findings.timings if one.key == key]
    answers: list[Block] = (
        [Board("", "", [_tile(x, figures, time) for x in timed])] if timed else []
    )
    if run.logs[1:]:
        answers += [_endings(glossary, findings, drawn), Paragraph(ONLY_LOGGED, "aside")]
    told = leading if run.logs[1:] else _keys_of(glossary, drawn)
    stretches = _stretches(glossary, findings, told, time)
    opening = troubles.opening(glossary, findings, time) | _in_brief(stretches, time)
    opening["Also changed"] = _undirected(glossary, findings, set(told) - set(few), time)
    opening["Order"] = timings.opening(glossary, findings, time, [])
    opening["Outcome"] = list(_outcome(glossary, leading))
    described = [_described(glossary, time), *timings.more_points(glossary, findings, time, few)]
    lead, name = overview.picture(stretches, time), run.folder.path.name
    return Document(
        name, time, blocks, findings.cautions, opening, lead, answers, {"Log": described}
    )


def _stretches(
    glossary: Glossary, findings: Findings, keys: Sequence[Key], time: Timeline
) -> list[Stretch]:
    """In order of time. A flip between two constant answers is neither a gain nor a loss."""
    failed = {x.key: x.after for x in findings.troubles if x.kind == "nan" and not x.recovered}
    found: list[Stretch] = []
    for one in sorted(findings.timings, key=lambda one: one.moves[0].half or 0):
        if one.key in failed:
            one = dataclasses.replace(
                one, title=f"{one.title} (NaN from {time.at(failed[one.key])})"
            )
        if one.key in keys and one.cause != "constant_answer":
            found += overview.of_series(one, glossary.better(one.key), time)
    return found


def _in_brief(stretches: Sequence[Stretch], time: Timeline) -> dict[str, list[Claim]]:
    named: dict[str, list[str]] = {heading: [] for heading in _COURSES.values()}
    for row, group in itertools.groupby(stretches, lambda one: one.row):
        own = list(group)
        halves = " and then ".join(time.when(round(one.timing.half or 0)) for one in own)
        heading = _COURSES[tuple(one.is_gain for one in own)]
        named[heading].append(f"{row} around {time.unit} {halves}")
    return {x: [Claim(f"{some_of(own, _MOST_LEADING)}.")] for x, own in named.items() if own}


def _undirected(
    glossary: Glossary, findings: Findings, keys: Collection[Key], time: Timeline
) -> list[Claim]:
    """The user's own metrics that changed and are not known to be better either way."""
    own = {key for key in keys if not (glossary.better(key) or meaning_of(key.metric).is_plain)}
    moved = [one for one in findings.timings if one.key in own and one.moves[0].changed]
    moved.sort(key=lambda one: one.timing.p_value)
    claims = [timings.claim(one, time)._replace(note="") for one in moved[:_MOST_UNDIRECTED]]
    if rest := [one.title for one in moved[_MOST_UNDIRECTED:]]:
        claims.append(Claim(f"So did {some_of(rest, _MOST_LEADING)}."))
    return claims


def _tile(timed: Timed, figures: Sequence[Picture], time: Timeline) -> Tile:
    """Its picture is its own line of a figure, and so has that figure's axis."""
    shadings, picture = timings.half_ways(timed.moves), None
    for panel in (x for one in figures if isinstance(one.chart, Chart) for x in one.chart.panels):
        if lines := [line for line in panel.values if line.key == timed.key]:
            small = panel._replace(title="", y_label="", lines=lines, shadings=shadings)
            picture = Picture("", Chart([small]), name=f"small-{timed.title}")
    return Tile(
        timed.title, [timings.claim(timed, time)], *timings.sureness(timed.moves[0]), picture
    )


def _timeline(run: StoredRun) -> Timeline:
    """A logarithmic axis suits only steps that crowd at the start, as Pythia's checkpoints do."""
    steps = np.unique(np.concatenate([series.steps for series in run.logged.values()]))
    return Timeline("step", 1, steps, is_linear=bool(20 * np.quantile(steps, 0.25) > steps[-1]))


def _by_news(run: StoredRun, findings: Findings) -> list[str]:
    """The metrics to report: the usual ones, and then by turns those with each kind of finding."""
    names = declaration.reported(run.kept_logs)
    troubled = [one.key.metric for one in findings.troubles]
    marked = [found.key.metric for found in _evidence(findings)]
    changed = [one for one in findings.timings if one.timing.changed]
    changed.sort(key=lambda one: (not meaning_of(one.key.metric).better, one.timing.p_value))
    moved = [one.key.metric for one in changed]
    kinds = (dict.fromkeys(own) for own in (troubled, marked, moved))
    by_turns = [name for turn in itertools.zip_longest(*kinds) for name in turn if name]
    usual = [name for name in names if meaning_of(name).is_plain]
    return list(dict.fromkeys([*usual, *by_turns, *names]))


def _evidence(findings: Findings) -> list[Evidence]:
    """The confirmed landmarks: those of the usual metrics first, and then the surest."""
    found = [*(one for phase in findings.phases for one in phase.evidence), *findings.unplaced]
    return sorted(found, key=lambda one: (not meaning_of(one.key.metric).is_plain, one.p_value))


def _described(glossary: Glossary, time: Timeline) -> Claim:
    logs = glossary.run.logs
    count = len({name for log in logs for name in log.series})
    runs = f"{len(logs):,} runs" if logs[1:] else f"The run {logs[0].run}"
    steps = " to ".join(map(time.when, sorted({time.steps[0], time.steps[-1]})))
    notes = list(dict.fromkeys(note for log in logs for note in log.notes))
    text = f"{runs}, with {count:,} {plural('metric', count)} at "
    text += f"{plural('step', len(time.steps))} {steps}."
    if not glossary.watched:
        text += " None that can show learning has two values, so there is nothing to time."
    return Claim(text, note=" ".join(notes[:_MOST_NAMED]))


def _keys_of(glossary: Glossary, names: Sequence[str]) -> list[Key]:
    """The watched series of those metrics, in their order."""
    place = {name: index for index, name in enumerate(names)}
    keys = [key for key in glossary.watched if key.metric in place]
    return sorted(keys, key=lambda key: place[key.metric])


def _leading(glossary: Glossary, drawn: Sequence[str]) -> list[Key]:
    """Of one run its first few measures of performance, and of several one that they share."""
    keys = _keys_of(glossary, drawn)
    keys = [key for key in keys if glossary.better(key)] or keys
    if glossary.run.logs[1:]:
        # On its training data, the run that overfits most would look best.
        counts = collections.Counter(key.metric for key in keys if key.split != "train")
        first = next(
            (name for name, count in counts.items() if count == len(glossary.run.logs)), ""
        )
        return [key for key in keys if key.metric == (first or keys[0].metric)]
    return keys[:_MOST_LEADING]


def _outcome(glossary: Glossary, leading: Sequence[Key]) -> Iterator[Claim]:
    """How far apart several runs ended."""
    ends = [(float(as_meant(glossary, key).values[-1]), key) for key in leading if key.label]
    if len(ends := sorted(end for end in ends if np.isfinite(end[0]))) > 1:
        least, greatest = (
            f"{number(value)} ({key.label}, at step {glossary.run.logged[key].steps[-1]:,})"
            for value, key in (ends[0], ends[-1])
        )
        title = glossary.metric(leading[0]).title
        yield Claim(f"The last {title} ranges from {least} to {greatest}.")


def _sudden_changes(glossary: Glossary, findings: Findings, time: Timeline) -> Iterator[Block]:
    narrator, found = sentences.Narrator(glossary, about(glossary.run), time), _evidence(findings)
    told = sorted(found[:_MOST_TOLD], key=lambda one: (one.key.label, one.after))
    rest = found[_MOST_TOLD:]
    yield Heading("Sudden changes", in_notebook=True)
    yield Paragraph(_WHAT_LANDMARKS_ARE, "aside")
    yield Bullets([*map(narrator.claim, told)] or [Claim("No series has a confirmed landmark.")])
    claims = [*map(narrator.claim, rest[:_MOST_FOLDED])]
    yield Fold(f"More landmarks ({len(claims):,} of {len(rest):,})", [Bullets(claims)])
    unconfirmed = Bullets(list(sentences.unconfirmed(findings.transitions, time)))
    yield Fold("Seen, but not confirmed", [unconfirmed])
    yield single.landmark_table(findings.transitions, time)


def _endings(glossary: Glossary, findings: Findings, drawn: Sequence[str]) -> Table:
    """Of several runs: what differs between them, and the last values of the first few metrics."""
    keys = {(key.metric, key.label): key for key in _keys_of(glossary, drawn)}
    titles = {key.metric: glossary.metric(key).title for key in keys.values()}
    names, rows = list(titles)[:_MOST_LEADING], []
    differing = differences([logged_facts(log) for log in glossary.run.logs])
    for log, facts in zip(glossary.run.logs, differing, strict=True):
        own = (keys.get((name, log.run)) for name in names)
        last = [charts.cell(as_meant(glossary, key)) if key else "" for key in own]
        kinds = dict.fromkeys(x.kind for x in findings.troubles if x.key.label == log.run)
        end = max(int(series.steps[-1]) for series in log.series.values())
        wrong = ", ".join(_TROUBLES.get(x, x) for x in kinds)
        rows.append([log.run, *facts.values(), end, *last, wrong])
    header = [
        "run",
        *differing[0],
        "last step",
        *(f"last {titles[x]}" for x in names),
        "went wrong",
    ]
    return Table("How each run ended", header, rows)


def _every_series(glossary: Glossary) -> Table:
    """Also those that were logged only once, which no figure shows."""
    rows, logs, shown = [], glossary.run.logs, set(glossary.watched)
    shown |= {key for key in glossary.run.logged if glossary.better(key)}
    for key in (key for key in glossary.run.logged if key in shown):
        series, better = as_meant(glossary, key), glossary.better(key)
        finite = series.where(np.isfinite(series.values))
        best: list[Any] = ["", ""]
        if better and len(finite.steps):
            at = int(finite.values.argmin() if better == "lower" else finite.values.argmax())
            best = [charts.cell(finite, at), int(finite.steps[at])]
        ends = charts.cell(series, 0), charts.cell(series)
        rows.append([key.label or logs[0].run, key.metric, better or "not known", *ends, *best])
    header = ["run", "metric", "better", "first", "last", "best", "best at step"]
    return Table("Every metric", header, rows, folded=len(rows) > _MOST_TOLD)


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


def _sources(run: StoredRun) -> Table:
    rows = [
        [log.run, log.source, ", ".join(f"{step:,}" for step in log.resumes), " ".join(log.notes)]
        for log in run.logs
    ]
    header = ["run", "from", "resumed at step", "notes"]
    return Table("What was read", header, rows, folded=len(rows) > _MOST_NAMED, saved=False)
