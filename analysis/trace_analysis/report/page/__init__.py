"""A document as one HTML page that needs no network.

Users' text reaches it in two ways, and is never read as markup in either. The templates escape all
that they print. The charts' data is compressed JSON, which the scripts put on the page as text.
"""

import base64
import functools
import gzip
import importlib.resources
import json
from typing import Any

import jinja2
import plotly.offline

from trace_analysis.findings.mechanisms.records import Token
from trace_analysis.report.cells import Cell
from trace_analysis.report.document import Document, Passages, Table
from trace_analysis.report.page.links import Targets
from trace_analysis.report.page.payload import payload_of
from trace_analysis.report.words import in_full, number
from trace_analysis.store.outputs import figure_file

_SCRIPTS = ("scales", "views", "lines", "grid", "delays", "attention", "figures", "main")


def _packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


@functools.cache
def _assets() -> dict[str, str]:
    static = importlib.resources.files(__package__) / "static"
    scripts = [(static / f"{name}.js").read_text("utf-8") for name in _SCRIPTS]
    return {
        "css": (static / "page.css").read_text("utf-8"),
        "script": "\n".join(scripts),
        "library": _packed(plotly.offline.get_plotlyjs()),
    }


def _cell_text(cell: Any) -> str:
    return in_full(cell) if isinstance(cell, int | float) else str(cell)


def _notes(table: Table) -> str:
    cells = [cell for row in table.rows for cell in row if isinstance(cell, Cell) and cell.note]
    return "; ".join(sorted({cell.note.removeprefix("undefined: ") for cell in cells}))


def _shade(token: Token, block: Passages) -> float:
    """Its gain, or less its loss, or NaN if either loss is not finite."""
    start, end = token.losses or (0.0, 0.0)
    return start - end if block.shows_gain else -end


def _fullest(block: Passages) -> float:
    """The size of shade that gets the full colour."""
    sizes = (abs(_shade(token, block)) for passage in block.passages for token in passage.tokens)
    return max((size for size in sizes if size > 0), default=1.0)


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
    templates.filters["kind"] = lambda block: type(block).__name__
    return templates


def rendered(document: Document) -> str:
    targets = Targets(document)
    payload, cuts = payload_of(document, targets)
    data = _packed(json.dumps(payload, separators=(",", ":"), allow_nan=False))
    page = _templates().get_template("page.html")
    return page.render(document=document, targets=targets, cuts=cuts, data=data, **_assets())


def for_notebook(document: Document) -> str:
    """The opening and the findings, in plain markup that takes the notebook's own style."""
    return _templates().get_template("notebook.html").render(document=document, targets=None)
