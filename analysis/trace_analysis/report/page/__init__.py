"""A document as one HTML page that needs no network.

Users' text reaches it in two ways, and is never read as markup in either. The templates escape all
that they print. The charts' data is compressed JSON, which the scripts put on the page as text.
"""

import base64
import functools
import gzip
import importlib.resources
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
import plotly.offline

from trace_analysis.findings.explanations import Patterns
from trace_analysis.findings.glossary import is_head
from trace_analysis.findings.records import Token
from trace_analysis.report.document import (
    COLOURS,
    GREY,
    OCCASIONS,
    SHADINGS,
    SIGNED,
    Chart,
    Delays,
    Document,
    Grid,
    Heading,
    Line,
    Look,
    Panel,
    Passages,
    Picture,
    Stretches,
    Table,
    Timeline,
)
from trace_analysis.report.words import Cell, in_full, number
from trace_analysis.store.export import figure_file, table_file
from trace_analysis.store.results import Key

MOST_VALUES = 1_200_000  # on one page; about 6 MB
_FEWEST_STEPS, _DIGITS, _ERROR_DIGITS = 24, 4, 2
_SCRIPTS = ("state.js", "view.js", "panels.js", "figure.js", "page.js")  # joined into one module
_THINNED = (
    "To keep the page small, it holds {:,} of this figure's {:,} points in time, so a brief spike "
    "may be missing. Series that a finding links to are whole, and so are the figure's files and "
    "metrics.csv."
)
Json = dict[str, Any]


def rendered(document: Document) -> str:
    payload, cuts = _payload(document)
    data = _packed(json.dumps(payload, separators=(",", ":"), allow_nan=False))
    page = _templates().get_template("page.html")
    return page.render(
        document=document, targets=_targets(document), cuts=cuts, data=data, **_assets()
    )


def for_notebook(document: Document) -> str:
    """The opening and the findings, in plain markup that takes the notebook's own style."""
    blocks: Any = _templates().get_template("blocks.html").make_module({"targets": {}})
    return str(blocks.notebook(document))


def _packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


@functools.cache
def _assets() -> dict[str, str]:
    static = importlib.resources.files(__package__) / "static"
    return {
        "css": (static / "page.css").read_text("utf-8"),
        "script": "\n".join((static / name).read_text("utf-8") for name in _SCRIPTS),
        "library": _packed(plotly.offline.get_plotlyjs()),
    }


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"cell": _cell_text, "notes": _notes, "number": number}
    templates.filters |= {"shade": _shade, "fullest": _fullest, "figure_file": figure_file}
    templates.filters["table_file"] = table_file
    templates.filters["kind"] = lambda block: type(block).__name__
    return templates


def _cell_text(cell: Any) -> str:
    return in_full(cell) if isinstance(cell, int | float) else str(cell)


def _notes(table: Table) -> str:
    notes = {
        cell.fields.get("note") for row in table.rows for cell in row if isinstance(cell, Cell)
    }
    return "; ".join(sorted({note.removeprefix("undefined: ") for note in notes if note}))


def _shade(token: Token, block: Passages) -> float:
    """Its gain, or less its loss, or NaN if either loss is not finite."""
    start, end = token.losses or (0.0, 0.0)
    return start - end if block.shows_gain else -end


def _fullest(block: Passages) -> float:
    """The size of shade that gets the full colour."""
    sizes = (abs(_shade(token, block)) for passage in block.passages for token in passage.tokens)
    return max((size for size in sizes if size > 0), default=1.0)


class _Target(NamedTuple):
    anchor: str
    panel: int | None = None
    line: str = ""


def _targets(document: Document) -> dict[tuple[Key | None, str, str], _Target]:
    """Where a link leads, by its `key`, `to` and `line`. The first block that fits is taken."""
    targets: dict[tuple[Key | None, str, str], _Target] = {}
    for block in document.walk():
        if isinstance(block, Picture | Passages):
            targets.setdefault((None, block.title, ""), _Target(block.anchor))
    for place, block in enumerate(document.blocks, 1):
        if isinstance(block, Heading):
            targets.setdefault((None, block.text, ""), _Target(f"s{place}"))
    charts = [(x, x.chart) for x in document.pictures().values() if isinstance(x.chart, Chart)]
    # A signal's own figure has the baselines, so it is preferred to a strip.
    for picture, chart in sorted(charts, key=lambda pair: pair[1].kind == "strips"):
        for index, panel in enumerate(chart.panels):
            for line in (line for line in panel.values if line.key):
                target = _Target(picture.anchor, index, line.name)
                targets.setdefault((line.key, "", ""), target)
                targets.setdefault((line.key, picture.title, line.name), target)
    return targets


def _payload(document: Document) -> tuple[Json, dict[str, str]]:
    """What the scripts read, with times in units; and by anchor, how each figure was thinned."""
    pictures, time = [*document.pictures().values(), *document.small_pictures()], document.time
    lengths = {
        picture.anchor: [len(line.series.steps) for line in picture.chart.lines]
        for picture in pictures
        if isinstance(picture.chart, Chart)
    }
    share = _share(list(map(sum, lengths.values())))
    packer = _Packer(document.linked_series())
    figures, cuts = {}, {}
    for picture in pictures:
        anchor, chart = picture.anchor, picture.chart
        if not isinstance(chart, Chart):
            figures[anchor] = _other(chart)
            continue
        own = lengths[anchor]
        most = max(own) if sum(own) <= share else max(_FEWEST_STEPS, int(share / len(own)))
        figures[anchor] = {
            "kind": chart.kind,
            "gridRows": chart.grid_rows,
            "valueLabel": chart.value_label,
            "panels": [packer.panel(panel, most) for panel in chart.panels],
        }
        if most < max(own):
            cuts[anchor] = _THINNED.format(len(_spread(np.arange(max(own)), most)), max(own))
    payload = {
        "axis": {"unit": time.unit, "knee": time.knee, "log": time.spans_decades},
        "shadings": {kind: colour for kind, (colour, _) in SHADINGS.items()},
        "occasions": OCCASIONS,
        "times": list(packer.times),
        "figures": figures,
        "patterns": document.patterns and _patterns(document.patterns, time),
    }
    return payload, cuts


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
    even = np.linspace(1, len(steps), 2 * count // 3)
    early = np.geomspace(1, len(steps), count // 3)
    return steps[np.union1d(even.round(), early.round()).astype(int) - 1]


class _Packer:
    """Series share their lists of times, and those in `whole` are never thinned."""

    def __init__(self, whole: Collection[Key]) -> None:
        self.times: dict[tuple[float, ...], int] = {}
        self._whole = whole

    def panel(self, panel: Panel, most: int) -> Json:
        """With `most` points of each line."""
        time, unit = panel.time, panel.time.steps_per_unit
        columns = [_spread(line.series.steps, most) / panel.per_unit(line) for line in panel.values]
        return {
            "title": panel.title,
            "yLabel": panel.y_label,
            "logY": panel.log_y,
            "top": panel.top,
            "lines": [self._line(line, panel, most) for line in panel.lines],
            "columns": self._shared(np.unique(np.concatenate(columns))),
            "shadings": [
                [*time.in_units(a, b), kind, label] for a, b, kind, label in panel.shadings
            ],
            **_marks(time),
            "crossing": None if panel.crossing is None else panel.crossing / unit,
        }

    def _line(self, line: Line, panel: Panel, most: int) -> Json:
        series = line.series
        if len(series.steps) > most and line.key not in self._whole:
            series = series.where(np.isin(series.steps, _spread(series.steps, most)))
        notes: dict[str, list[int]] = {}
        for index in np.flatnonzero(np.isin(series.steps, list(series.notes))).tolist():
            notes.setdefault(series.notes[series.steps[index]], []).append(index)
        has_errors = line.role == "value" and np.nanmax(series.errors, initial=0) > 0
        return _stroke(line.look) | {
            "name": line.name,
            "role": line.role,
            "of": line.of,
            "onRight": line.on_right,
            "isHead": bool(line.key and is_head(line.key)),
            "x": self._shared(series.steps / panel.per_unit(line)),
            "y": _rounded(series.values, _digits(series.values)),
            "errors": _rounded(series.errors, _ERROR_DIGITS) if has_errors else None,
            "notes": list(notes.items()),
        }

    def _shared(self, times: np.ndarray) -> int:
        return self.times.setdefault(tuple(times.tolist()), len(self.times))


def _marks(time: Timeline) -> Json:
    return {
        "stages": list(time.reached.items()),
        "gaps": [step / time.steps_per_unit for step in time.gaps],
        "occasions": [[one.step / time.steps_per_unit, one.cause] for one in time.occasions],
    }


def _stroke(look: Look) -> Json:
    if look.shade is not None:
        colour = matplotlib.colors.to_hex(matplotlib.colormaps["viridis"](0.92 * look.shade))
        return {"colour": colour, "dash": "solid"}
    turn, index = divmod(look.colour or 0, len(COLOURS))
    colour = GREY if look.colour is None else COLOURS[index]
    return {"colour": colour, "dash": ("solid", "dot", "dashdot")[turn % 3]}


def _rounded(values: np.ndarray, digits: int) -> list[float | None]:
    return [float(f"{x:.{digits}g}") if math.isfinite(x) else None for x in values.tolist()]


def _digits(values: np.ndarray) -> int:
    """More for a series that moves little beside its size."""
    finite = values[np.isfinite(values)]
    if not finite.size or not (spread := finite.max() / 2 - finite.min() / 2):
        return _DIGITS + 2
    return _DIGITS + max(0, round(math.log10(np.abs(finite).max() / spread / 2)))


def _other(chart: Delays | Grid | Stretches) -> Json:
    """A chart that is not of series."""
    if isinstance(chart, Stretches):
        return _stretches(chart)
    return _grid(chart) if isinstance(chart, Grid) else _delays(chart)


def _stretches(chart: Stretches) -> Json:
    time, stretches = chart.time, []
    for row, timing, is_gain, text in chart.stretches:
        steps = timing.tenth, timing.low, timing.half, timing.high, timing.nine_tenths
        times = [(step or 0) / time.steps_per_unit for step in steps]
        look = _stroke(Look(int(not is_gain)))
        stretches.append({"row": chart.rows.index(row), "times": times, "text": text, **look})
    panel = {"title": "", "lines": [], "shadings": [], "crossing": None, **_marks(time)}
    return {"kind": "stretches", "rows": chart.rows, "stretches": stretches, "panels": [panel]}


def _delays(chart: Delays) -> Json:
    panels = []
    for panel in chart.panels:
        lines = [
            {
                "name": name,
                "role": "value",
                "estimates": [x._asdict() for x in own],
                **_stroke(look),
            }
            for name, look, own in panel.lines
        ]
        panels.append({"title": panel.title, "tolerance": panel.tolerance, "lines": lines})
    labels = {"atLabel": chart.at_label, "valueLabel": chart.value_label}
    return {"kind": "delays", "panels": panels, "rows": list(chart.rows), **labels}


def _grid(chart: Grid) -> Json:
    panels: list[Json] = [panel._asdict() | {"lines": []} for panel in chart.panels]
    return chart._asdict() | {"kind": "cells", "panels": panels, "colours": SIGNED}


def _patterns(patterns: Patterns, time: Timeline) -> Json:
    examples = []
    for title, tokens, shares in patterns.examples:
        rounded = np.nan_to_num(100 * shares.astype(float), posinf=0, neginf=0).round().astype(int)
        percent = np.ma.masked_array(rounded, ~np.isfinite(shares)).tolist()  # None where masked
        examples.append({"title": title, "tokens": tokens, "percent": percent})
    times = [step / time.steps_per_unit for step in patterns.steps]
    return {"times": times, "heads": patterns.heads, "examples": examples}
