"""Which of a run's series are drawn, and which are searched for landmarks."""

import dataclasses
from collections.abc import Iterator, Sequence

from trace_analysis.findings import roles
from trace_analysis.findings.wording import Wording, wording_of
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.store.metrics import Key, Metrics
from trace_analysis.store.schemas import Declaration
from trace_analysis.store.stored_run import StoredRun

_MAX_DEFAULT_METRICS = 12
PLACE = ("split", "layer", "label")


def keys_named(metrics: Metrics, signal: str, name: str) -> list[Key]:
    """The series that a `Plot` of the signal means by one of its metrics."""
    name = name.removesuffix("@first")
    own = [key for key in metrics if key.metric == name and key.signal == signal]
    return own or [key for key in metrics if f"{key.signal}:{key.metric}" == name]


def belongs(reference: Key, key: Key) -> bool:
    """Whether the reference is for this series' split, layer and label, or for any."""
    return all(getattr(reference, c) in ("", getattr(key, c)) for c in PLACE)


def references_of(
    metrics: Metrics, signal: str, plot: Plot, keys: Sequence[Key]
) -> dict[Key, dict[Key, bool]]:
    """For each series its dashed lines, and whether each is its metric's own."""
    by_label: dict[str, dict[Key, str]] = {}
    for name, own in plot.references.items():
        for reference in keys_named(metrics, signal, name):
            by_label.setdefault(reference.label, {})[reference] = own
    return {
        key: {
            reference: bool(own)
            for reference, own in (by_label.get("", {}) | by_label.get(key.label, {})).items()
            if own in ("", key.metric) and belongs(reference, key)
        }
        for key in keys
    }


def _default_metrics(run: StoredRun, signal: str) -> list[Key]:
    """For a signal that does not say: one series of each of its metrics."""
    return list({key.metric: key for key in run.metrics if key.signal == signal}.values())


def scores_of(run: StoredRun) -> dict[Key, str]:
    """The loss and the accuracy that head a report, with their titles."""
    wording = wording_of(run)
    return {key: wording.of(title) for key, title in roles.SCORES.items()}


def _signals(run: StoredRun) -> list[tuple[Declaration, Wording]]:
    """With the wording for each one's own text.

    The built-in ones come first, so that a user's cannot take their titles or their files' names.
    """
    ours, signals = wording_of(run), run.index.signals.values()
    in_order = sorted(signals, key=lambda declared: not declared.built_in)
    return [(declared, ours if declared.built_in else Wording()) for declared in in_order]


def plots_of(run: StoredRun) -> Iterator[tuple[str, Plot]]:
    """Of the signals that have results, each with the signal's name."""
    measured = {key.signal for key in run.metrics}
    for declared, wording in _signals(run):
        signal = declared.name
        plots = [Plot(**plot) for plot in declared.plots] or [
            Plot(f"{signal}: {key.metric}", [key.metric], y_label=key.metric)
            for key in _default_metrics(run, signal)[:_MAX_DEFAULT_METRICS]
        ]
        for plot in plots if signal in measured else ():
            title, y_label, caption = map(wording.of, (plot.title, plot.y_label, plot.caption))
            yield signal, dataclasses.replace(plot, title=title, y_label=y_label, caption=caption)


def undrawn_metrics(run: StoredRun, signal: str) -> list[str]:
    """Of a signal with no plots of its own and too many metrics for a figure each."""
    unplanned = [] if run.index.signals[signal].plots else _default_metrics(run, signal)
    return [key.metric for key in unplanned[_MAX_DEFAULT_METRICS:]]


def _default_watches(run: StoredRun, signal: str) -> list[Watch]:
    """Every metric on every split. The title names the split, unless it is the metric's last."""
    pairs = dict.fromkeys((key.metric, key.split) for key in run.metrics if key.signal == signal)
    last, named = dict(pairs.keys()), wording_of(run).split
    return [
        Watch(f"{signal}: {metric}" + f" ({named(split)})" * (split != last[metric]), metric, split)
        for metric, split in pairs
    ]


def watched_in(run: StoredRun) -> dict[Key, str]:
    """With their titles. Of a metric that several layers have, each label of the last layer."""
    found: dict[Key, str] = {}
    for declared, wording in _signals(run):
        signal = declared.name
        for watch in [Watch(**watch) for watch in declared.watch] or _default_watches(run, signal):
            keys = [key for key in run.metrics if key[:3] == (signal, watch.metric, watch.split)]
            for key in keys:
                if key.layer == keys[-1].layer:
                    title = wording.of(watch.title) + f": {key.label}" * bool(key.label)
                    found[key] = title + f" ({key.path})" * (title in found.values())
    return found
