"""The charts of a document as the JSON that the page's scripts read. Times are in units."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings import roles
from trace_analysis.findings.mechanisms.patterns import Patterns
from trace_analysis.report.charts import COLOURS, Chart, Delays, Line, Panel, Timeline
from trace_analysis.report.document import Document
from trace_analysis.report.page.links import Targets
from trace_analysis.store.metrics import Key

MOST_VALUES = 1_200_000  # on one page; about 6 MB
_FEWEST_STEPS, _DIGITS, _ERROR_DIGITS = 24, 4, 2
Json = dict[str, Any]


def _rounded(values: np.ndarray, digits: int) -> list[float | None]:
    return [float(f"{x:.{digits}g}") if math.isfinite(x) else None for x in values.tolist()]


def _digits(values: np.ndarray) -> int:
    """More for a series that moves little beside its size."""
    finite = values[np.isfinite(values)]
    if not finite.size or not (spread := finite.max() / 2 - finite.min() / 2):
        return _DIGITS + 2
    return _DIGITS + max(0, round(math.log10(np.abs(finite).max() / spread / 2)))


def _share(sizes: Sequence[int]) -> float:
    """The most values that one chart may keep, if the smaller ones keep all theirs."""
    left = MOST_VALUES
    for index, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - index) > left:
            return left / (len(sizes) - index)
        left -= size
    return math.inf


def _spread(steps: np.ndarray, count: int) -> np.ndarray:
    """About `count` of them: some evenly spread, and some for a logarithmic axis."""
    if len(steps) <= count:
        return steps
    even, early = (
        np.linspace(1, len(steps), 2 * count // 3),
        np.geomspace(1, len(steps), count // 3),
    )
    return steps[np.union1d(even.round(), early.round()).astype(int) - 1]


class _Packer:
    """Series share their lists of times, and those in `whole` are never thinned."""

    def __init__(self, whole: Collection[Key | None]) -> None:
        self.times: dict[tuple[float, ...], int] = {}
        self._whole = whole

    def _time(self, steps: np.ndarray, per_unit: int) -> int:
        return self.times.setdefault(tuple((steps / per_unit).tolist()), len(self.times))

    def _line(self, line: Line, panel: Panel, most: int) -> Json:
        series = line.series
        if len(series.steps) > most and line.key not in self._whole:
            series = series.where(np.isin(series.steps, _spread(series.steps, most)))
        notes: dict[str, list[int]] = {}
        for index, step in enumerate(series.steps.tolist() if series.notes else ()):
            if step in series.notes:
                notes.setdefault(series.notes[step], []).append(index)
        has_errors = line.role == "value" and np.nanmax(series.errors, initial=0) > 0
        return {
            "name": line.name,
            "role": line.role,
            "look": line.look._asdict(),
            "of": line.of,
            "onRight": line.on_right,
            "isHead": bool(line.key and roles.is_head(line.key)),
            "x": self._time(series.steps, panel.per_unit(line)),
            "y": _rounded(series.values, _digits(series.values)),
            "errors": _rounded(series.errors, _ERROR_DIGITS) if has_errors else None,
            "notes": list(notes.items()),
        }

    def panel(self, panel: Panel, most: int) -> Json:
        time, unit = panel.time, panel.time.steps_per_unit
        columns = [_spread(line.series.steps, most) / panel.per_unit(line) for line in panel.values]
        return {
            "title": panel.title,
            "yLabel": panel.y_label,
            "logY": panel.log_y,
            "lines": [self._line(line, panel, most) for line in panel.lines],
            "columns": self._time(np.unique(np.concatenate(columns)), 1),
            "shadings": [
                [*time.in_units(s.before, s.after), s.kind, s.label] for s in panel.shadings
            ],
            "stages": [[name, at / unit] for name, at in time.stages.items() if at is not None],
            "gaps": [step / unit for step in time.gaps],
            "crossing": None if panel.crossing is None else panel.crossing / unit,
        }


def _delays(chart: Delays) -> Json:
    def line_of(line: Any) -> Json:
        estimates = [found._asdict() for found in line.estimates]
        return {
            "name": line.name,
            "role": "value",
            "look": line.look._asdict(),
            "estimates": estimates,
        }

    panels = [
        {
            "title": panel.title,
            "tolerance": panel.tolerance,
            "lines": list(map(line_of, panel.lines)),
        }
        for panel in chart.panels
    ]
    return {"kind": "delays", "panels": panels, "atLabel": chart.at_label, "rows": list(chart.rows)}


def _percent(shares: np.ndarray) -> list[int | None]:
    values = (100 * shares.astype(float)).round().ravel().tolist()
    return [int(value) if math.isfinite(value) else None for value in values]


def _patterns(patterns: Patterns, time: Timeline) -> Json:
    return {
        "times": [step / time.steps_per_unit for step in patterns.steps],
        "heads": patterns.heads,
        "examples": [
            {
                "title": title,
                "tokens": tokens,
                "percent": _percent(shares),
            }
            for title, tokens, shares in patterns.examples
        ],
    }


def _cut(lines: Sequence[Line], most: int) -> str:
    longest = max((line.series.steps for line in lines), key=len)
    if len(longest) <= most:
        return ""
    return (
        f"To keep the page small, it holds {len(_spread(longest, most)):,} of this figure's "
        f"{len(longest):,} points in time, so a brief spike may be missing. Series that a finding "
        "links to are whole, and so are the figure's files and metrics.csv."
    )


def payload_of(document: Document, targets: Targets) -> tuple[Json, Mapping[str, str]]:
    """Also, by the name of each figure that was thinned, a sentence that says so."""
    pictures, time = document.pictures(), document.time
    lines = {
        name: [line for panel in picture.chart.panels for line in panel.lines]
        for name, picture in pictures.items()
        if isinstance(picture.chart, Chart)
    }
    share = _share([sum(len(line.series.steps) for line in own) for own in lines.values()])
    packer, figures, cuts = _Packer({link.key for link in document.links()} - {None}), {}, {}
    for name, picture in pictures.items():
        if isinstance(chart := picture.chart, Delays):
            figures[targets.anchor(picture)] = _delays(chart)
            continue
        lengths = [len(line.series.steps) for line in lines[name]]
        most = (
            max(lengths) if sum(lengths) <= share else max(_FEWEST_STEPS, int(share / len(lengths)))
        )
        cuts[name] = _cut(lines[name], most)
        figures[targets.anchor(picture)] = {
            "kind": chart.kind,
            "gridRows": chart.grid_rows,
            "valueLabel": chart.value_label,
            "panels": [packer.panel(panel, most) for panel in chart.panels],
        }
    payload = {
        "axis": {"unit": time.unit, "knee": time.knee, "log": time.spans_decades},
        "colours": COLOURS,
        "times": list(packer.times),
        "figures": figures,
        "patterns": document.patterns and _patterns(document.patterns, time),
    }
    return payload, cuts
