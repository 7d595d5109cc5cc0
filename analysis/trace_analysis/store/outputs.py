"""The files that a report makes, in a run's folder or a comparison's."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trace_analysis.store.export import write_table
from trace_analysis.store.files import atomic_write, read_json, write_json


def page_of(folder: Path) -> Path:
    return folder / "report.html"


def figure_file(name: str, suffix: str) -> str:
    return f"figures/{name}.{suffix}"


class Outputs:
    """Remembers what it writes, so that the next report can remove what it no longer has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: list[str] = []

    def findings(self, content: dict[str, Any]) -> None:
        write_json(self._folder / "findings.json", content)

    def figure(self, name: str, suffix: str, content: bytes) -> None:
        self._written.append(figure_file(name, suffix))
        with atomic_write(self._folder / self._written[-1], "wb") as file:
            file.write(content)

    def table(self, name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        self._written.append(f"tables/{name}.csv")
        write_table(self._folder / self._written[-1], header, rows)

    def page(self, text: str) -> Path:
        """Comes last. Only files that an earlier report wrote are removed."""
        with atomic_write(page_of(self._folder)) as file:
            file.write(text)
        listing = self._folder / ".report-files.json"
        outdated = set(read_json(listing).get("files", ())) - set(self._written)
        for path in (*self._folder.glob("figures/*"), *self._folder.glob("tables/*")):
            if path.relative_to(self._folder).as_posix() in outdated:
                path.unlink(missing_ok=True)
        write_json(listing, {"files": self._written})
        return page_of(self._folder)
