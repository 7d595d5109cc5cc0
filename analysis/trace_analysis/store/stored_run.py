"""A run as findings and reports read it. Nothing here is unpickled, and no named code imported."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from trace_analysis.signals.signal import Plot, Watch
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index
from trace_analysis.store.metrics import Key, Metrics, collect

_MAX_DEFAULT_METRICS = 12


@dataclasses.dataclass(frozen=True)
class Run:
    folder: RunFolder
    manifest: dict[str, Any]
    index: Index
    metrics: Metrics

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        manifest, index = folder.manifest(), Index.read(folder)
        return cls(folder, manifest, index, collect(index.rows(folder)))

    @property
    def unit(self) -> tuple[str, int]:
        """What time is counted in, and how many steps that is."""
        steps = self.manifest["epoch_steps"]
        return ("epoch", steps) if steps else ("step", 1)

    def _own_metrics(self, signal: str) -> list[Key]:
        return list({key.metric: key for key in self.metrics if key.signal == signal}.values())[
            :_MAX_DEFAULT_METRICS
        ]

    def plots(self) -> Iterator[tuple[str, Plot]]:
        """Of the signals that have results."""
        measured = {key.signal for key in self.metrics}
        for signal, entry in self.index.signals.items():
            plots = [Plot(**plot) for plot in entry["plots"]]
            plots = plots or [
                Plot(f"{signal}: {k.metric}", [k.metric], y_label=k.metric)
                for k in self._own_metrics(signal)
            ]
            yield from ((signal, plot) for plot in plots if signal in measured)

    def watched(self) -> dict[str, Key]:
        """By title, the series that are searched for change points."""
        found: dict[str, Key] = {}
        for signal, entry in self.index.signals.items():
            watch = [Watch(**item) for item in entry["watch"]]
            watch = watch or [
                Watch(f"{signal}: {k.metric}", k.metric, k.split) for k in self._own_metrics(signal)
            ]
            for item in watch:
                keys = [
                    k
                    for k in self.metrics
                    if k[:3] == (signal, item.metric, item.split) and not k.label
                ]
                found |= {item.title: keys[-1]} if keys else {}
        return found
