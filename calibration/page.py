"""Tables, and their places in the page: each follows a line `<!-- table: NAME -->`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Table(NamedTuple):
    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in self.rows]
        lines = [f"| {line} |\n" for line in (" | ".join(self.header), *lines)]
        return "".join([lines[0], "|---" * len(self.header) + "|\n", *lines[1:]])


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share == share else "none"


def write(table: Table, page: Path) -> None:
    marker = f"<!-- table: {table.name} -->\n"
    pattern = re.compile(re.escape(marker) + r"(\|.*\n)*")
    text, count = pattern.subn(lambda _: marker + table.markdown(), page.read_text())
    if count != 1:
        raise ValueError(f"{page} needs the line {marker.strip()} exactly once.")
    page.write_text(text)
