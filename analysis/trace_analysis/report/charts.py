"""Charts of a run's series: a signal's `Plot`, and those that set several signals side by side."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.records import Change, Crossing, Findings, Watched
from trace_analysis.findings.roles import spelled
from trace_analysis.findings.shown import PLACE, belongs, keys_named, references_of
from trace_analysis.findings.wording import Wording
from trace_analysis.report.document import (
    COLOURS,
    Block,
    Chart,
    Line,
    Look,
    Panel,
    Paragraph,
    Picture,
    Shading,
    Table,
    Timeline,
)
from trace_analysis.report.words import Cell, measured
from trace_analysis.signals.display import Plot
from trace_analysis.store.metrics import Key, Metrics, Series

_MOST_COLOURED = 2 * len(COLOURS)  # the second time round they are dotted
_FEW_LAYERS = 8  # more than these are easier to read as a grid
Panels = Mapping[str, Sequence[Key]]  # by title


def phases(
    metrics: Metrics, scores: Mapping[Key, str], findings: Findings, time: Timeline
) -> Chart:
    """The loss, and the series that leads each phase, with the phases shaded."""
    titles = {key: title for key, title in scores.items() if key in metrics}
    watched = {series.key: series.title for series in findings.transitions}
    leaders = [phase.evidence[0] for phase in findings.phases]
    titles |= {found.key: watched.get(found.key, found.title) for found in leaders}
    shadings = [
        Shading(phase.before, phase.after, "phase", str(number))
        for number, phase in enumerate(findings.phases, 1)
    ]
    strips = [_strip(metrics, key, title, shadings, time) for key, title in titles.items()]
    return Chart(strips, "strips")


def timeline(metrics: Metrics, watched: Sequence[Watched], time: Timeline) -> Chart:
    """A strip for each watched series, with its landmarks shaded."""
    strips = [
        _strip(metrics, series.key, series.title, list(map(_shading, series.landmarks)), time)
        for series in watched
    ]
    return Chart(strips, "strips")


def _strip(
    metrics: Metrics, key: Key, title: str, shadings: Sequence[Shading], time: Timeline
) -> Panel:
    return Panel("", title, [Line(title, metrics[key], key=key)], time, shadings=shadings)


def _shading(change: Change) -> Shading:
    way = "transition up" if change.size > 0 else "transition down"
    return Shading(change.before, change.after, way if change.kind == "transition" else change.kind)


def crossing_panel(crossing: Crossing, metrics: Metrics, time: Timeline, title: str = "") -> Panel:
    lines = [
        Line(curve.label, metrics[curve.key], Look(side), on_right=bool(side))
        for side, curve in enumerate((crossing.falling, crossing.rising))
    ]
    return Panel(title, crossing.falling.label, lines, time, crossing=crossing.step)


def cell(series: Series, at: int = -1) -> Cell:
    note = series.notes.get(series.steps[at], "")
    return measured(float(series.values[at]), float(series.errors[at]), note)


def of_plot(
    metrics: Metrics,
    signal: str,
    plot: Plot,
    time: Timeline,
    wording: Wording,
    seeds: Mapping[Key, Sequence[Series]],
) -> list[Block]:
    """Its figure or tables, or none if it has none of its metrics. `seeds` are drawn behind."""
    keys = [key for name in plot.metrics for key in keys_named(metrics, signal, name)]
    if not keys:
        return []
    metrics = metrics | {key: _reworded(metrics[key], wording) for key in keys}
    if plot.kind == "table":
        return list(_tables(metrics, signal, plot, wording))
    panels = _by_panel(keys, plot, wording)
    names = _line_names(panels, wording)
    if plot.kind == "heatmap":
        chart = _heatmap(metrics, plot, panels, names, time)
    else:
        chart = _lines(metrics, signal, plot, panels, names, time, seeds)
    return [Picture(plot.title, chart, _caption(plot, chart))]


def _reworded(series: Series, wording: Wording) -> Series:
    return series._replace(notes={step: wording.of(note) for step, note in series.notes.items()})


def _name(key: Key, columns: Sequence[str], wording: Wording) -> str:
    words = key._replace(metric=spelled(key.metric), split=wording.split(key.split))
    return ", ".join(filter(None, (getattr(words, column) for column in columns)))


def _by_panel(keys: Sequence[Key], plot: Plot, wording: Wording) -> Panels:
    panels: dict[str, list[Key]] = {}
    for key in keys:
        panels.setdefault(_name(key, plot.panels, wording), []).append(key)
    return panels


def _varying(groups: Sequence[Sequence[Key]], among: Sequence[str]) -> list[str]:
    """The columns that tell the keys of some group apart."""
    return [c for c in among if any(len({getattr(key, c) for key in keys}) > 1 for keys in groups)]


def _line_names(panels: Panels, wording: Wording) -> dict[Key, str]:
    """By what tells a panel's lines apart. A head is named even where it is the only one."""
    columns = _varying(list(panels.values()), ("metric", *PLACE))
    return {
        key: _name(key, columns, wording) or (key.label if roles.is_head(key) else "")
        for keys in panels.values()
        for key in keys
    }


def _are_many_layers(names: Mapping[Key, str]) -> bool:
    return len(set(names.values())) > _FEW_LAYERS and all(
        name == (key.label if roles.is_labelled_by_layer(key) else key.layer)
        for key, name in names.items()
    )


def _looks(metrics: Metrics, panels: Panels, names: Mapping[Key, str]) -> dict[str, Look]:
    """Many layers are shaded by depth. Of many others, each panel in turn colours its highest."""
    every = list(dict.fromkeys(names.values()))
    if _are_many_layers(names):
        return {name: Look(shade=index / (len(every) - 1)) for index, name in enumerate(every)}
    ranked = [
        sorted(keys, key=lambda key: -np.nanmax(metrics[key].values, initial=-np.inf))
        for keys in panels.values()
    ]
    in_turn = (key for rank in itertools.zip_longest(*ranked) for key in rank if key)
    highest = list(dict.fromkeys(names[key] for key in in_turn))[:_MOST_COLOURED]
    coloured = [name for name in every if name in highest]
    return {name: Look(coloured.index(name) if name in coloured else None) for name in every}


def _references(
    metrics: Metrics, lines: Sequence[Line], references: Mapping[Key, Mapping[Key, bool]]
) -> Iterator[Line]:
    """One that is the same for several lines is drawn once, in grey."""
    users: dict[tuple[str, bytes], list[tuple[Key, Line, bool]]] = {}
    for line in lines:
        for key, is_own in references[line.key].items() if line.key else ():
            name = spelled(key.metric.partition("(")[0])
            users.setdefault((name, metrics[key].values.tobytes()), []).append((key, line, is_own))
    for (name, _), ((key, line, is_own), *others) in users.items():
        look = line.look if is_own and not others else Look()
        yield Line(name, metrics[key], look, "reference", of="" if others else line.name)


def _grid_rows(
    plot: Plot, panels: Panels, names: Mapping[Key, str]
) -> Literal["", "lines", "panels"]:
    if len(panels) > _FEW_LAYERS and tuple(plot.panels) == ("layer",):
        return "panels"
    is_many = _are_many_layers(names) or len(set(names.values())) > _MOST_COLOURED
    return "lines" if is_many or any(map(roles.is_head, names)) else ""


def _lines(
    metrics: Metrics,
    signal: str,
    plot: Plot,
    panels: Panels,
    names: Mapping[Key, str],
    time: Timeline,
    seeds: Mapping[Key, Sequence[Series]],
) -> Chart:
    references = references_of(metrics, signal, plot, list(names))
    looks, drawn = _looks(metrics, panels, names), []
    for title, keys in panels.items():
        values = [Line(names[key], metrics[key], looks[names[key]], key=key) for key in keys]
        behind = [
            Line(names[key], seed, looks[names[key]], "seed")
            for key in keys
            for seed in seeds.get(key, ())
        ]
        lines = [*behind, *values, *_references(metrics, values, references)]
        y_label = plot.y_label or title[:1].upper() + title[1:]
        drawn.append(Panel(title if plot.y_label else "", y_label, lines, time, plot.log_y))
    return Chart(drawn, grid_rows=_grid_rows(plot, panels, names))


def _heatmap(
    metrics: Metrics, plot: Plot, panels: Panels, names: Mapping[Key, str], time: Timeline
) -> Chart:
    drawn = []
    for title, keys in panels.items():
        rows = [Line(names[key] or key.label, metrics[key], key=key) for key in keys]
        drawn.append(Panel(title, plot.y_label, rows, time, plot.log_y))
    return Chart(drawn, "heatmap", value_label=spelled(plot.metrics[0]), grid_rows="lines")


def _caption(plot: Plot, chart: Chart) -> str:
    values = [line for line in chart.lines if line.role == "value"]
    said, looks = [plot.caption], {line.name: line.look for line in values}
    if Look() in looks.values():
        count = f"the {_MOST_COLOURED} highest of {len(looks)}"
        said.append(f"As lines, {count} are coloured, and the rest grey.")
    texts = {text for line in values for text in line.series.notes.values()}
    if notes := {note for text in texts for note in text.split("; ")}:
        said.append(f"Marked values: {'; '.join(sorted(notes))}.")
    return " ".join(filter(None, said))


def _tables(metrics: Metrics, signal: str, plot: Plot, wording: Wording) -> Iterator[Block]:
    """One for each panel, with a column for each metric."""
    columns = {name: keys for name in plot.metrics if (keys := keys_named(metrics, signal, name))}
    for panel, members in _by_panel(next(iter(columns.values())), plot, wording).items():
        naming = _varying([members], PLACE) or ["split"]
        rows = []
        for member in members:
            row: list[Any] = [_name(member, naming, wording)]
            for name, keys in columns.items():
                key = next((key for key in keys if belongs(key, member)), None)
                row.append(cell(metrics[key], 0 if name.endswith("@first") else -1) if key else "")
            rows.append(row)
        title = ", ".join(filter(None, (plot.title, panel)))
        header = [", ".join(naming), *map(spelled, columns)]
        yield Table(title, header, rows, folded=bool(plot.panels) or len(rows) > _FEW_LAYERS)
    if plot.caption:
        yield Paragraph(plot.caption, "aside")
