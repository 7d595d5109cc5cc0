"""A signal's `Plot` as a chart or a table."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.roles import spelled
from trace_analysis.findings.shown import PLACE, belongs, keys_named, references_of
from trace_analysis.findings.wording import Wording
from trace_analysis.report.cells import Cell
from trace_analysis.report.charts import MOST_COLOURED, Chart, Line, Look, Panel, Timeline
from trace_analysis.report.document import Document
from trace_analysis.signals.display import Plot
from trace_analysis.store.metrics import Key, Metrics, Series

_COLUMNS = ("metric", *PLACE)
_FEW_LAYERS = 8  # more than these are easier to read as a grid
Panels = Mapping[str, Sequence[Key]]


def _name(key: Key, columns: Sequence[str], wording: Wording) -> str:
    words = key._replace(metric=spelled(key.metric), split=wording.split(key.split))
    return ", ".join(filter(None, (getattr(words, column) for column in columns)))


def _by_panel(keys: Sequence[Key], plot: Plot, wording: Wording) -> dict[str, list[Key]]:
    panels: dict[str, list[Key]] = {}
    for key in keys:
        panels.setdefault(_name(key, plot.panels, wording), []).append(key)
    return panels


def _varying(groups: Sequence[Sequence[Key]], among: Sequence[str] = _COLUMNS) -> list[str]:
    return [c for c in among if any(len({getattr(key, c) for key in keys}) > 1 for keys in groups)]


def _line_names(panels: Panels, wording: Wording) -> dict[Key, str]:
    """By what tells a panel's lines apart. A head is named even where it is the only one."""
    columns = _varying(list(panels.values()))
    return {
        key: _name(key, columns, wording) or key.label * roles.is_head(key)
        for keys in panels.values()
        for key in keys
    }


def _are_layers(names: Mapping[Key, str]) -> bool:
    return all(
        name == (key.label if roles.is_labelled_by_layer(key) else key.layer)
        for key, name in names.items()
    )


def _looks(metrics: Metrics, panels: Panels, names: Mapping[Key, str]) -> dict[str, Look]:
    """Many layers are shaded by depth. Of many others, each panel in turn colours its highest."""
    every = list(dict.fromkeys(names.values()))
    if len(every) > _FEW_LAYERS and _are_layers(names):
        return {name: Look(shade=index / (len(every) - 1)) for index, name in enumerate(every)}
    ranked = [
        sorted(keys, key=lambda key: -np.nanmax(metrics[key].values, initial=-np.inf))
        for keys in panels.values()
    ]
    in_turn = (key for rank in itertools.zip_longest(*ranked) for key in rank if key)
    highest = list(dict.fromkeys(names[key] for key in in_turn))[:MOST_COLOURED]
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
    count = len(set(names.values()))
    if len(panels) > _FEW_LAYERS and tuple(plot.panels) == ("layer",):
        return "panels"
    is_many = count > (_FEW_LAYERS if _are_layers(names) else MOST_COLOURED)
    return "lines" if is_many or any(map(roles.is_head, names)) else ""


def _lines(
    metrics: Metrics,
    signal: str,
    plot: Plot,
    by_panel: Panels,
    names: Mapping[Key, str],
    time: Timeline,
    seeds: Mapping[Key, Sequence[Series]],
) -> Chart:
    references = references_of(metrics, signal, plot, list(names))
    looks, panels = _looks(metrics, by_panel, names), []
    for title, members in by_panel.items():
        lines = [Line(names[key], metrics[key], looks[names[key]], key=key) for key in members]
        behind = [
            Line(names[key], seed, looks[names[key]], "seed")
            for key in members
            for seed in seeds.get(key, ())
        ]
        panels.append(
            Panel(
                title if plot.y_label else "",
                plot.y_label or title[:1].upper() + title[1:],
                [*behind, *lines, *_references(metrics, lines, references)],
                time,
                plot.log_y,
            )
        )
    return Chart(panels, grid_rows=_grid_rows(plot, by_panel, names))


def _heatmap(
    metrics: Metrics, plot: Plot, by_panel: Panels, names: Mapping[Key, str], time: Timeline
) -> Chart:
    panels = [
        Panel(
            title,
            plot.y_label,
            [Line(names[key] or key.label, metrics[key], key=key) for key in members],
            time,
            plot.log_y,
        )
        for title, members in by_panel.items()
    ]
    return Chart(panels, "heatmap", value_label=spelled(plot.metrics[0]), grid_rows="lines")


def _grey_lines(chart: Chart) -> str:
    looks = {line.name: line.look for panel in chart.panels for line in panel.values}
    text = f"As lines, the {MOST_COLOURED} highest of {len(looks)} are coloured, and the rest grey."
    return text * (Look() in looks.values())


def cell(metrics: Metrics, key: Key, at: int = -1) -> Cell:
    series = metrics[key]
    return Cell(
        float(series.values[at]), float(series.errors[at]), series.notes.get(series.steps[at], "")
    )


def _tables(document: Document, metrics: Metrics, signal: str, plot: Plot) -> None:
    columns = {name: keys for name in plot.metrics if (keys := keys_named(metrics, signal, name))}
    wording = document.wording
    for panel, members in _by_panel(next(iter(columns.values())), plot, wording).items():
        naming = _varying([members], PLACE) or ["split"]
        rows = []
        for member in members:
            row: list[Any] = [_name(member, naming, wording)]
            for name, keys in columns.items():
                key = next((key for key in keys if belongs(key, member)), None)
                row.append(
                    "" if key is None else cell(metrics, key, 0 if name.endswith("@first") else -1)
                )
            rows.append(row)
        title = ", ".join(filter(None, (plot.title, panel)))
        header = [", ".join(naming), *map(spelled, columns)]
        document.table(title, header, rows, folded=bool(plot.panels) or len(rows) > _FEW_LAYERS)


def _reworded(series: Series, wording: Wording) -> Series:
    return series._replace(notes={step: wording.of(note) for step, note in series.notes.items()})


def lacks_metrics(metrics: Metrics, signal: str, plot: Plot) -> bool:
    return not any(keys_named(metrics, signal, name) for name in plot.metrics)


def add_plot(
    document: Document,
    metrics: Metrics,
    signal: str,
    plot: Plot,
    time: Timeline,
    seeds: Mapping[Key, Sequence[Series]] | None = None,
) -> None:
    """`seeds` are drawn faintly behind. A plot that has none of its metrics is left out."""
    keys = [key for name in plot.metrics for key in keys_named(metrics, signal, name)]
    if not keys:
        return
    metrics = metrics | {key: _reworded(metrics[key], document.wording) for key in keys}
    if plot.kind == "table":
        _tables(document, metrics, signal, plot)
        if plot.caption:
            document.paragraph(plot.caption, "aside")
        return
    by_panel = _by_panel(keys, plot, document.wording)
    names = _line_names(by_panel, document.wording)
    if plot.kind == "heatmap":
        chart = _heatmap(metrics, plot, by_panel, names, time)
    else:
        chart = _lines(metrics, signal, plot, by_panel, names, time, seeds or {})
    notes = sorted(
        {note for key in keys for text in metrics[key].notes.values() for note in text.split("; ")}
    )
    marked = f"Marked values: {'; '.join(notes)}." if notes else ""
    caption = " ".join(filter(None, (plot.caption, _grey_lines(chart), marked)))
    document.figure(plot.title, chart, caption)
