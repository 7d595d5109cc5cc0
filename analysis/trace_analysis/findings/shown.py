"""Which of a run's series are drawn, and which are searched for landmarks."""

from collections.abc import Iterator

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.store.metrics import Key
from trace_analysis.store.stored_run import StoredRun

_MAX_DEFAULT_METRICS = 12


def _default_metrics(run: StoredRun, signal: str) -> list[Key]:
    """For a signal that does not say: one series of each of its metrics."""
    by_metric = {key.metric: key for key in run.metrics if key.signal == signal}
    return list(by_metric.values())[:_MAX_DEFAULT_METRICS]


def plots_of(run: StoredRun) -> Iterator[tuple[str, Plot]]:
    """Of the signals that have results, each with the signal's name."""
    measured = {key.signal for key in run.metrics}
    for signal, declared in run.index.signals.items():
        plots = [Plot(**plot) for plot in declared.plots] or [
            Plot(f"{signal}: {key.metric}", [key.metric], y_label=key.metric)
            for key in _default_metrics(run, signal)
        ]
        yield from ((signal, plot) for plot in plots if signal in measured)


def _default_watches(run: StoredRun, signal: str) -> list[Watch]:
    """Every metric on every split. The title names the split, unless it is the metric's last."""
    pairs = dict.fromkeys((key.metric, key.split) for key in run.metrics if key.signal == signal)
    last = dict(pairs.keys())
    return [
        Watch(f"{signal}: {metric}" + f" ({split})" * (split != last[metric]), metric, split)
        for metric, split in pairs
    ]


def watched_in(run: StoredRun) -> dict[Key, str]:
    """With their titles. Of a metric that several layers have, each label of the last layer."""
    found: dict[Key, str] = {}
    for signal, declared in run.index.signals.items():
        for watch in [Watch(**watch) for watch in declared.watch] or _default_watches(run, signal):
            keys = [key for key in run.metrics if key[:3] == (signal, watch.metric, watch.split)]
            for key in keys:
                if key.layer == keys[-1].layer:
                    title = watch.title + f": {key.label}" * bool(key.label)
                    found[key] = title + f" ({key.path})" * (title in found.values())
    return found
