"""A document as an HTML page. All text is escaped here, and nowhere else builds markup."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trace_analysis.report import style
from trace_analysis.report.document import (
    Block,
    Bullets,
    Cell,
    Document,
    Heading,
    Paragraph,
    Picture,
    Table,
)
from trace_analysis.store.outputs import Outputs, figure_file

_DPI = 170
_CSS = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1.25rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; margin-bottom: 0; }
h2 { font-size: 1.3rem; margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
h3 { font-size: 1rem; margin: 1.8rem 0 .3rem; }
nav { margin: .4rem 0; font-size: .9rem; } nav a { margin-right: .9rem; white-space: nowrap; }
a { color: #0072b2; } li { margin: .2rem 0; }
figure { margin: 0; } img { max-width: 100%; height: auto; }
figcaption, .aside { color: #555; font-size: .88rem; }
.warning { background: #fff4e5; border-left: 4px solid #d55e00; padding: .5rem .9rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .88rem;
        font-variant-numeric: tabular-nums; margin: .4rem 0; }
th, td { text-align: left; padding: .2rem 1.1rem .2rem 0; border-bottom: 1px solid #e6e6e6;
         overflow-wrap: normal; }
summary { cursor: pointer; font-weight: 600; margin-top: .7rem; }
"""


def _picture(picture: Picture, outputs: Outputs) -> str:
    png, pdf = io.BytesIO(), io.BytesIO()
    with style.styled():
        figure = picture.draw()
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is settled, and working it out again is slow
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    outputs.figure(picture.name, "png", png.getvalue())
    outputs.figure(picture.name, "pdf", pdf.getvalue())
    title, source = html.escape(picture.title), base64.b64encode(png.getvalue()).decode()
    caption = html.escape(f"{picture.caption} ({figure_file(picture.name, 'pdf')})")
    return (
        f'<h3>{title}</h3><figure><img alt="{title}" width="{figure.get_figwidth() * 102:.0f}" '
        f'src="data:image/png;base64,{source}"><figcaption>{caption}</figcaption></figure>'
    )


def _row(tag: str, cells: Sequence[Any]) -> str:
    texts = (style.number(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"


def _table(table: Table, outputs: Outputs) -> str:
    if table.name:
        values = ([c.value if isinstance(c, Cell) else c for c in row] for row in table.rows)
        outputs.table(table.name, table.header, values)
    rows = _row("th", table.header) + "".join(_row("td", cells) for cells in table.rows)
    body = f'<div class="scroll"><table>{rows}</table></div>'
    cells = [cell for row in table.rows for cell in row if isinstance(cell, Cell)]
    if notes := sorted({cell.note.removeprefix("undefined: ") for cell in cells if cell.note}):
        reasons = html.escape("; ".join(notes))
        body += f'<p class="aside">Notes on † and undefined values: {reasons}.</p>'
    title = html.escape(table.title)
    if table.folded:
        return f"<details><summary>{title}</summary>{body}</details>"
    return f"<h3>{title}</h3>{body}"


def _markup(block: Block, index: int, outputs: Outputs) -> str:
    match block:
        case Heading(text):
            return f'<h2 id="s{index}">{html.escape(text)}</h2>'
        case Paragraph(text, kind):
            return f'<p class="{kind}">{html.escape(text)}</p>'
        case Bullets(items):
            return f"<ul>{''.join(f'<li>{html.escape(item)}</li>' for item in items)}</ul>"
        case Picture():
            return _picture(block, outputs)
        case Table():
            return _table(block, outputs)


def write(document: Document, outputs: Outputs) -> Path:
    """The page, with each figure and table also in a file beside it."""
    blocks, title = list(enumerate(document.blocks)), html.escape(document.title)
    links = " ".join(
        f'<a href="#s{index}">{html.escape(block.text)}</a>'
        for index, block in blocks
        if isinstance(block, Heading)
    )
    body = "\n".join(_markup(block, index, outputs) for index, block in blocks)
    return outputs.page(
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_CSS}</style></head><body><h1>{title}</h1>"
        f'<div class="aside">{html.escape(document.subtitle)}</div><nav>{links}</nav>\n'
        f"{body}</body></html>\n"
    )
