"""Where on the page each of a document's links leads."""

from typing import NamedTuple

from trace_analysis.report.charts import Chart
from trace_analysis.report.document import Document, Link, Passages, Picture
from trace_analysis.store.metrics import Key


class Target(NamedTuple):
    anchor: str
    panel: int | None = None
    line: str = ""


class Targets:
    def __init__(self, document: Document) -> None:
        blocks = [block for block in document.walk() if isinstance(block, Picture | Passages)]
        self._anchors = {
            id(block): f"figure-{block.name}" if isinstance(block, Picture) else f"tokens-{index}"
            for index, block in enumerate(blocks)
        }
        self._by_title = {block.title: self.anchor(block) for block in reversed(blocks)}
        self._by_key: dict[Key | None, list[tuple[str, Target]]] = {}
        charts = [
            (b, b.chart) for b in blocks if isinstance(b, Picture) and isinstance(b.chart, Chart)
        ]
        # A signal's own figure has the baselines, so it is preferred to a strip.
        for picture, chart in sorted(charts, key=lambda pair: pair[1].kind == "strips"):
            for index, panel in enumerate(chart.panels):
                for line in panel.values:
                    target = Target(self.anchor(picture), index, line.name)
                    self._by_key.setdefault(line.key, []).append((picture.title, target))

    def anchor(self, block: Picture | Passages) -> str:
        return self._anchors[id(block)]

    def of(self, link: Link) -> Target | None:
        """None if nothing on the page shows it."""
        if link.key is None:
            return Target(self._by_title[link.to]) if link.to in self._by_title else None
        fitting = (
            target
            for title, target in self._by_key.get(link.key, ())
            if link.to in ("", title) and link.line in ("", target.line)
        )
        return next(fitting, None)
