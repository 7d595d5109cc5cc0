"""Charts of a run's series: a signal's `Plot`, and those that set several signals side by side."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.glossary import (
    PLACE,
    Glossary,
    belongs,
    is_head,
    keys_named,
    references_of,
)
from trace_analysis.findings.records import Change, Crossing, Findings, Watched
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
from trace_analysis.report.words import Cell, measured, short_names
from trace_analysis.signals.display import Plot
from trace_analysis.store.results import Key, Metrics, Series

_MOST_COLOURED = 2 * len(COLOURS)  # the second time round they are dotted
_FEW_LAYERS = 8  # more than these are easier to read as a grid
_HEADROOM, _HEADROOM_BY_RATIOS = 5, 1000  # times the usual values, at which an axis may be cut
_FAR = 10  # times that again, which some value must pass for it to be
Panels = Mapping[str, Sequence[Key]]  # by title


def phases(glossary: Glossary, findings: Findings, time: Timeline) -> Chart:
    """The loss, and the series that leads each phase, with the phases shaded."""
    metrics, leaders = glossary.run.metrics, [phase.evidence[0] for phase in findings.phases]
    titles = glossary.scores | {x.key: glossary.watched.get(x.key, x.title) for x in leaders}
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


def with_landmarks(picture: Picture, watched: Sequence[Watched]) -> Picture:
    """Shaded in each panel whose lines are all of one run."""
    assert isinstance(picture.chart, Chart)
    found, panels = {series.key: series.landmarks for series in watched}, []
    for panel in picture.chart.panels:
        keys = [line.key for line in panel.values if line.key]
        if len({key.label for key in keys}) == 1:
            shadings = [_shading(change) for key in keys for change in found.get(key, ())]
            panel = panel._replace(shadings=shadings)
        panels.append(panel)
    return picture._replace(chart=picture.chart._replace(panels=panels))


def crossing_panel(crossing: Crossing, metrics: Metrics, time: Timeline, title: str = "") -> Panel:
    lines = [
        Line(curve.label, metrics[curve.key], Look(side), on_right=bool(side))
        for side, curve in enumerate((crossing.falling, crossing.rising))
    ]
    return Panel(title, crossing.falling.label, lines, time, crossing=crossing.step)


def seeds_of(mean: Line, seeds: Mapping[str, Series]) -> list[Line]:
    """The lines to draw behind a mean, which one seed alone does not need."""
    behind = mean._replace(role="seed", key=None, of=mean.name)
    return [
        behind._replace(name=", ".join(filter(None, [mean.name, name])), series=series)
        for name, series in seeds.items()
        if len(seeds) > 1
    ]


def cell(series: Series, at: int = -1) -> Cell:
    note = series.notes.get(series.steps[at], "")
    return measured(float(series.values[at]), float(series.errors[at]), note)


@dataclasses.dataclass(frozen=True)
class Plotter:
    """Draws signals' plots, of one run's `metrics` or of means with their `seeds` behind."""

    glossary: Glossary
    metrics: Metrics
    time: Timeline
    seeds: Mapping[Key, Mapping[str, Series]] = dataclasses.field(default_factory=dict)

    def blocks(self, signal: str, plot: Plot) -> list[Block]:
        """Its figure or its tables, or nothing if it has none of its metrics."""
        named = {
            name: own for name in plot.metrics if (own := keys_named(self.metrics, signal, name))
        }
        if not named:
            return []
        if plot.kind == "table":
            return list(self._tables(plot, named))
        panels = self._panels(plot, [key for keys in named.values() for key in keys])
        chart = (
            self._heatmap(plot, panels)
            if plot.kind == "heatmap"
            else self._lines(signal, plot, panels)
        )
        return [Picture(plot.title, chart, _caption(plot, chart))]

    @functools.cached_property
    def _runs(self) -> dict[str, str]:
        return short_names([log.run for log in self.glossary.run.logs])

    def _series(self, key: Key) -> Series:
        series, worded = self.metrics[key], self.glossary.wording.of
        return series._replace(notes={step: worded(note) for step, note in series.notes.items()})

    def _name(self, key: Key, columns: Sequence[str]) -> str:
        title, split = self.glossary.metric(key).title, self.glossary.wording.split(key.split)
        words = key._replace(metric=title, split=split)
        if key in self.glossary.run.logged:  # its title already names its split
            words = words._replace(split="", label=self._runs.get(key.label, ""))
        return ", ".join(filter(None, (getattr(words, column) for column in columns)))

    def _panels(self, plot: Plot, keys: Sequence[Key]) -> Panels:
        panels: dict[str, list[Key]] = {}
        for key in keys:
            panels.setdefault(self._name(key, plot.panels), []).append(key)
        return panels

    def _line_names(self, panels: Panels) -> dict[Key, str]:
        """By what tells a panel's lines apart. A head or a run is named even if it is alone."""
        columns = _varying(list(panels.values()), ("metric", *PLACE))
        logged = self.glossary.run.logged
        return {
            key: self._name(key, columns)
            or (self._name(key, ["label"]) if is_head(key) or key in logged else "")
            for keys in panels.values()
            for key in keys
        }

    def _lines(self, signal: str, plot: Plot, panels: Panels) -> Chart:
        names = self._line_names(panels)
        every = list(dict.fromkeys(names.values()))
        are_many_layers = len(every) > _FEW_LAYERS and all(
            name == (key.label if self.glossary.metric(key).by == "layer" else key.layer)
            for key, name in names.items()
        )
        if are_many_layers:
            looks = {name: Look(shade=index / (len(every) - 1)) for index, name in enumerate(every)}
        else:
            looks = self._colours(panels, names)
        references, drawn = references_of(self.metrics, signal, plot, list(names)), []
        for title, keys in panels.items():
            values = {k: Line(names[k], self._series(k), looks[names[k]], key=k) for k in keys}
            behind = [
                x for k, line in values.items() for x in seeds_of(line, self.seeds.get(k, {}))
            ]
            lines = [*behind, *values.values(), *self._references(values, references)]
            y_label = plot.y_label or title[:1].upper() + title[1:]
            panel = Panel(title if plot.y_label else "", y_label, lines, self.time, plot.log_y)
            drawn.append(panel._replace(top=self._top(keys)))
        if len(panels) > _FEW_LAYERS and tuple(plot.panels) == ("layer",):
            return Chart(drawn, grid_rows="panels")
        # Runs are logged at different steps, which would leave a grid full of holes.
        are_many = len(every) > _MOST_COLOURED and not self.glossary.run.manifest.only_logs
        is_grid = are_many_layers or are_many or any(map(is_head, names))
        return Chart(drawn, grid_rows="lines" if is_grid else "")

    def _top(self, keys: Sequence[Key]) -> float | None:
        """Of the axis of logged series, if some value is far above their start and their floor."""
        by_ratios = self.glossary.is_logarithmic(keys[0])
        may_diverge = by_ratios or self.glossary.better(keys[0]) == "lower"
        if not (may_diverge and keys[0] in self.glossary.run.logged):
            return None
        every = (self.metrics[key].values for key in keys)
        finite = [own for values in every if len(own := values[np.isfinite(values)])]
        usual = max((max(values[0], np.quantile(values, 0.1)) for values in finite), default=0)
        top = float(usual) * (_HEADROOM_BY_RATIOS if by_ratios else _HEADROOM)
        return top if top > 0 and max(values.max() for values in finite) > _FAR * top else None

    def _colours(self, panels: Panels, names: Mapping[Key, str]) -> dict[str, Look]:
        """Where there are too few for every line, each panel in turn colours its highest."""
        if 1 < len(self._runs) <= _MOST_COLOURED:  # a run has one colour in every figure
            return {name: Look(index) for index, name in enumerate(self._runs.values())}
        ranked = [
            sorted(keys, key=lambda key: -np.nanmax(self.metrics[key].values, initial=-np.inf))
            for keys in panels.values()
        ]
        in_turn = (key for rank in itertools.zip_longest(*ranked) for key in rank if key)
        highest = list(dict.fromkeys(names[key] for key in in_turn))[:_MOST_COLOURED]
        coloured = [name for name in dict.fromkeys(names.values()) if name in highest]
        return {x: Look(coloured.index(x) if x in coloured else None) for x in names.values()}

    def _references(
        self, lines: Mapping[Key, Line], references: Mapping[Key, Mapping[Key, bool]]
    ) -> list[Line]:
        """One that is the same for several lines is drawn once, in grey."""
        drawn: dict[tuple[str, bytes], Line] = {}
        for of, line in lines.items():
            for key, is_own in references[of].items():
                name, series = self.glossary.metric(key).title.partition("(")[0], self.metrics[key]
                if (same := (name, series.values.tobytes())) in drawn:
                    drawn[same] = drawn[same]._replace(look=Look(), of="")
                else:
                    look = line.look if is_own else Look()
                    drawn[same] = Line(name, series, look, "reference", of=line.name)
        return list(drawn.values())

    def _heatmap(self, plot: Plot, panels: Panels) -> Chart:
        names, drawn = self._line_names(panels), []
        for title, keys in panels.items():
            rows = [Line(names[key] or key.label, self._series(key), key=key) for key in keys]
            drawn.append(Panel(title, plot.y_label, rows, self.time, plot.log_y))
        colour = self.glossary.metric(next(iter(names))).title
        return Chart(drawn, "heatmap", value_label=colour, grid_rows="lines")

    def _tables(self, plot: Plot, columns: Mapping[str, Sequence[Key]]) -> Iterator[Block]:
        """One for each panel, with a column for each of the plot's metrics."""
        places = {name: 0 if name.endswith("@first") else -1 for name in columns}
        titles = [
            self.glossary.metric(keys[0]).title
            + (" at the first step" if places[name] == 0 else "")
            for name, keys in columns.items()
        ]
        for panel, members in self._panels(plot, next(iter(columns.values()))).items():
            naming, rows = _varying([members], PLACE) or ["split"], []
            for member in members:
                row: list[Any] = [self._name(member, naming)]
                for name, keys in columns.items():
                    key = next((key for key in keys if belongs(key, member)), None)
                    row.append(cell(self._series(key), places[name]) if key else "")
                rows.append(row)
            title = f"{plot.title}, {panel}" if panel else plot.title
            is_folded = bool(plot.panels) or len(rows) > _FEW_LAYERS
            yield Table(title, [", ".join(naming), *titles], rows, is_folded)
        if plot.caption:
            yield Paragraph(plot.caption, "aside")


def _varying(groups: Sequence[Sequence[Key]], among: Sequence[str]) -> list[str]:
    """The columns that tell the keys of some group apart."""
    return [c for c in among if any(len({getattr(key, c) for key in keys}) > 1 for keys in groups)]


def _caption(plot: Plot, chart: Chart) -> str:
    values = [line for line in chart.lines if line.role == "value"]
    said, looks = [plot.caption], {line.name: line.look for line in values}
    if Look() in looks.values():
        count = f"the {_MOST_COLOURED} highest of {len(looks)}"
        said.append(f"As lines, {count} are coloured, and the rest grey.")
    if any(panel.top for panel in chart.panels):
        said.append("Values that are far above the rest run off the top.")
    texts = {text for line in values for text in line.series.notes.values()}
    if notes := {note for text in texts for note in text.split("; ")}:
        said.append(f"Marked values: {'; '.join(sorted(notes))}.")
    return " ".join(filter(None, said))
