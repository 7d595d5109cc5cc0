"""The HTML page. All text passes through `html.escape` here, and nowhere else builds markup."""

import base64
import html
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from trace_analysis.report.style import number
from trace_analysis.store.export import write_table
from trace_analysis.store.files import atomic_write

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


class Cell(NamedTuple):
    """A measured value in a table."""

    value: float
    error: float = float("nan")
    note: str = ""

    def __str__(self) -> str:
        flagged = " †" if self.note and self.value == self.value else ""
        return number(self.value) + (f" ± {self.error:.2g}" if self.error > 0 else "") + flagged


class Page:
    """Collects a report in order, writing each figure and table beside it as it comes."""

    def __init__(self, folder: Path, title: str, subtitle: str) -> None:
        self._folder, self._title, self._subtitle = folder, title, subtitle
        self._body: list[str] = []
        self._sections: list[str] = []
        self._names: set[str] = set()

    def _file_name(self, title: str) -> str:
        name = stem = (
            re.sub(r"[^a-z0-9]+", "-", title.lower().replace("'", "")).strip("-")[:80] or "figure"
        )
        while name in self._names:
            name = f"{stem}-{len(self._names)}" if name == stem else f"{name}x"
        self._names.add(name)
        return name

    def section(self, title: str) -> None:
        self._body.append(f'<h2 id="s{len(self._sections)}">{html.escape(title)}</h2>')
        self._sections.append(title)

    def paragraph(self, text: str, kind: str = "") -> None:
        self._body.append(f'<p class="{kind}">{html.escape(text)}</p>')

    def bullets(self, items: Iterable[str]) -> None:
        self._body.append(f"<ul>{''.join(f'<li>{html.escape(item)}</li>' for item in items)}</ul>")

    def figure(self, title: str, figure: Figure, caption: str = "", name: str = "") -> None:
        name, png = self._file_name(name or title), io.BytesIO()
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is settled, and working it out again is slow
        with atomic_write(self._folder / "figures" / f"{name}.png", "wb") as file:
            file.write(png.getvalue())
        with atomic_write(self._folder / "figures" / f"{name}.pdf", "wb") as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        self._body.append(
            f"<h3>{html.escape(title)}</h3><figure>"
            f'<img alt="{html.escape(title)}" width="{figure.get_figwidth() * 102:.0f}" '
            f'src="{source}">'
            f"<figcaption>{html.escape(caption)} (figures/{name}.pdf)</figcaption></figure>"
        )

    def table(
        self,
        title: str,
        header: Sequence[str],
        rows: Sequence[Sequence[Any]],
        *,
        folded: bool = False,
        save: bool = True,
    ) -> None:
        def row(tag: str, cells: Sequence[Any]) -> str:
            texts = (number(cell) if isinstance(cell, float) else str(cell) for cell in cells)
            return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

        body = "".join(row("td", cells) for cells in rows)
        table = f'<div class="scroll"><table>{row("th", header)}{body}</table></div>'
        if notes := sorted(
            {
                c.note.removeprefix("undefined: ")
                for r in rows
                for c in r
                if isinstance(c, Cell) and c.note
            }
        ):
            reasons = html.escape("; ".join(notes))
            table += f'<p class="aside">Notes on † and undefined values: {reasons}.</p>'
        if save:
            values = ([cell.value if isinstance(cell, Cell) else cell for cell in r] for r in rows)
            write_table(self._folder / "tables" / f"{self._file_name(title)}.csv", header, values)
        heading = html.escape(title)
        self._body.append(
            f"<details><summary>{heading}</summary>{table}</details>"
            if folded
            else f"<h3>{heading}</h3>{table}"
        )

    def write(self) -> Path:
        links = " ".join(
            f'<a href="#s{i}">{html.escape(s)}</a>' for i, s in enumerate(self._sections)
        )
        title = html.escape(self._title)
        with atomic_write(self._folder / "report.html") as file:
            file.write(
                '<!doctype html><html lang="en"><head><meta charset="utf-8">'
                '<meta name="viewport" content="width=device-width, initial-scale=1">'
                f"<title>{title}</title><style>{_CSS}</style></head><body><h1>{title}</h1>"
                f'<div class="aside">{html.escape(self._subtitle)}</div><nav>{links}</nav>\n'
            )
            file.write("\n".join(self._body) + "</body></html>\n")
        return self._folder / "report.html"
