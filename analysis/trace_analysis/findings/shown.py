"""Which of a run's series are drawn, and which are searched for transitions."""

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


def watched_in(run: StoredRun) -> dict[str, Key]:
    """By title."""
    found: dict[str, Key] = {}
    for signal, declared in run.index.signals.items():
        watches = [Watch(**watch) for watch in declared.watch] or [
            Watch(f"{signal}: {key.metric}", key.metric, key.split)
            for key in _default_metrics(run, signal)
        ]
        for watch in watches:
            wanted = Key(signal, watch.metric, watch.split)
            if layers := [key for key in run.metrics if key._replace(layer="") == wanted]:
                found[watch.title] = layers[-1]
    return found
