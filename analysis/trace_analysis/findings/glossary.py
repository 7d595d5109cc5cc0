"""What a run's series are, by their signals' declarations: roles, titles, figures and baselines.

Findings and reports ask here, and so know no signal or metric by its name.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from trace_analysis.findings.description import Wording, wording_of
from trace_analysis.findings.records import Baseline, Subject, point_at
from trace_analysis.logs import declaration
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.logs.meanings import Direction, meaning_of
from trace_analysis.signals import catalogue
from trace_analysis.signals.display import (
    CONSTANT_ANSWER,
    Metric,
    Plot,
    Role,
    Watch,
    is_gain,
    is_performance,
    named,
)
from trace_analysis.store.results import Array, Key, Metrics
from trace_analysis.store.schemas import Declaration
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require

PLACE = ("split", "layer", "label")
_MAX_DEFAULT_METRICS = 12
_SPLIT_WORDS = {"val": "validation", "train": "training"}
_DIMS = {
    "token_losses": ("example", "column"),
    "pattern": ("head", "query", "key"),
    "reliance": ("ablated", "head"),
}


class Glossary:
    """Of one run. Make it once and pass it on, since it keeps what it has worked out."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.wording = run, wording_of(run)
        # Built-in ones come first, so that a user's cannot take their titles or their files' names.
        self._signals = sorted(run.index.signals.values(), key=lambda signal: not signal.built_in)
        logged = declaration.logged_metrics(run.kept_logs, beside_checkpoints=bool(self._signals))
        if run.logs:
            self._signals.append(declaration.declaration_of(run.kept_logs, logged))
        self._declared = {signal.name: _metrics_of(signal) for signal in self._signals}
        self._series: dict[str, dict[str, list[Key]]] = {name: {} for name in self._declared}
        for key in run.metrics:
            self._series[key.signal].setdefault(key.metric, []).append(key)
        self._described = {(LOG, name): metric for name, metric in logged.items()}

    def metric(self, key: Key) -> Metric:
        """As its signal declares it, with a title. It has no role if it is not declared."""
        if key[:2] not in self._described:
            declared = [*self._declared.get(key.signal, ()), Metric("*")]
            self._described[key[:2]] = next(filter(None, (named(x, key.metric) for x in declared)))
        return self._described[key[:2]]

    def better(self, key: Key) -> Direction | None:
        metric = self.metric(key)
        if is_gain(metric, -1):
            return "lower"
        return "higher" if is_gain(metric, 1) else None

    def is_logarithmic(self, key: Key) -> bool | None:
        """Whether it moves by ratios, as a perplexity does. None leaves it to the values."""
        if self.metric(key).role in ("accuracy", "score", "event", "attention"):
            return False
        is_known = meaning_of(key.metric).logarithmic or key in self.run.logged
        return meaning_of(key.metric).logarithmic if is_known else None

    def subject(self, key: Key) -> Subject:
        metric = self.metric(key)
        if not metric.role:
            return "own"
        if metric.role == "ablation":
            return "needs"
        return "outputs" if is_performance(metric) else "inside"

    def definition(self, key: Key, events: dict[str, str]) -> str:
        """Ends "This measure is"; empty where its title says enough. `events` are the task's."""
        metric = self.metric(key)
        if not metric.meaning and metric.role == "event" and key.metric in events:
            return f"how often {events[key.metric]}"
        if metric.meaning and (metric.by, key.label) == ("layer", "head"):
            return f"{metric.meaning}; “head” is the output layer"
        return metric.meaning

    def gain_in_words(self, key: Key) -> str:
        """What has happened when a series without a label gains; empty if its title says it."""
        split = _SPLIT_WORDS.get(key.split, key.split)
        return self.wording.of(" ".join(self.metric(key).gain.replace("{split}", split).split()))

    def with_role(self, *roles: Role) -> list[Key]:
        return [key for key in self.run.metrics if self.metric(key).role in roles]

    def main(self, role: Role) -> Key | None:
        """The first watched series with the role and no label; on validation data if one is.

        A log's series never heads a report of checkpoints.
        """
        among = self.run.measured or self.run.logged
        keys = [key for key in self.watched if self.metric(key).role == role and not key.label]
        keys = [key for key in keys if key in among]
        return min(keys, key=_by_split, default=None)

    @functools.cached_property
    def loss(self) -> Key | None:
        return self.main("loss")

    @property
    def floor(self) -> Key | None:
        """The loss of a perfect model, if that is known."""
        return next(self.companions(self.loss, "floor"), None) if self.loss else None

    @functools.cached_property
    def scores(self) -> dict[Key, str]:
        """The loss and the accuracy that head a report, with their titles; those that there are."""
        return {key: self.watched[key] for key in (self.loss, self.main("accuracy")) if key}

    @functools.cached_property
    def compared(self) -> dict[str, Key | None]:
        """By name, the series whose last values a comparison tabulates; None if not measured."""
        found: dict[str, Key | None] = {self.loss.metric: self.loss} if self.loss else {}
        for signal, metrics in self._declared.items():
            series = self._series[signal]
            names = dict.fromkeys([*(x.name for x in metrics if "*" not in x.name), *series])
            for name in (name for name in names if self.metric(Key(signal, name)).compare):
                last_first = [key for key in reversed(series.get(name, [])) if not key.label]
                if (key := min(last_first, key=_by_split, default=None)) != self.loss or not key:
                    found[f"{signal}: {name}" if name in found else name] = key
        return found

    def companions(self, key: Key, role: Role) -> Iterator[Key]:
        """The series with that role that are declared to be `of` this one's metric."""
        for name in self._series[key.signal]:
            metric = self.metric(Key(key.signal, name))
            if (metric.role, metric.of) == (role, key.metric):
                places = itertools.product(*((getattr(key, column), "") for column in PLACE))
                keys = dict.fromkeys(Key(key.signal, name, *place) for place in places)
                yield from (other for other in keys if other in self.run.metrics)

    def baselines(self, key: Key, step: int) -> Iterator[Baseline]:
        """At one step: the dashed lines of its figures, and those that are declared."""
        metrics = self.run.metrics
        drawn = [
            reference
            for signal, plot in self.plots
            if signal == key.signal and key.metric in plot.metrics
            for reference in references_of(metrics, signal, plot, [key])[key]
        ]
        declared = [*self.companions(key, "floor"), *self.companions(key, "baseline")]
        for other in dict.fromkeys([*drawn, *declared]):
            if point := point_at(metrics[other], step):
                metric = self.metric(other)
                name = metric.meaning if metric.of else ""
                yield Baseline(name or metric.title, point.value)

    @functools.cached_property
    def _skills_read(self) -> dict[str, str]:
        signals = set(filter(_reads_a_skill, self._series))
        return {x.signal: x.split for x in self.run.metrics if x.split and x.signal in signals}

    def skill_of(self, key: Key) -> str:
        """The skill or folder that a series is measured on; empty for the task's own splits."""
        is_by_skill = self.metric(key).by == "skill"
        return key.label if is_by_skill else self._skills_read.get(key.signal, "")

    def is_loss_of_options(self, key: Key) -> bool:
        """Such a loss also falls where the wrong options' falls as much, and so shows no skill."""
        metric = self.metric(key)
        if (metric.by, metric.role) != ("skill", "error"):
            return False
        return any(x.signal == key.signal and x.label == key.label for x in self.with_role("score"))

    def constant_steps(self, key: Key) -> list[int]:
        """Those at which the model gives only one answer on the skill that this series is of."""
        kin = (key._replace(metric=name) for name in self._series[key.signal])
        notes = (self.run.metrics[other].notes for other in kin if other in self.run.metrics)
        return sorted({step for own in notes for step in own if CONSTANT_ANSWER in own[step]})

    def _array_names(self, signal: str) -> list[str]:
        last = self.run.records(signal)[-1:]
        return [labels["metric"] for record in last for labels in record.array_labels()]

    def arrays(self, role: Role) -> list[Key]:
        """Those with the role, in the order of their declaration."""
        found = []
        for signal, metrics in self._declared.items():
            wanted = [metric for metric in metrics if metric.role == role]
            names = self._array_names(signal) if wanted else []
            found += [Key(signal, name) for x in wanted for name in names if named(x, name)]
        return [key for key in dict.fromkeys(found) if self.metric(key).role == role]

    def array(self, key: Key, step: int) -> Array | None:
        """One of `arrays`, checked for the dimensions of its role."""
        found, role = self.run.array(key.signal, key.metric, step), self.metric(key).role
        require(
            found is None or tuple(found.dims) == _DIMS[role] == tuple(found.coords),
            f"{key.path} has the role {role!r}, so it needs dims={_DIMS[role]}, with coords for "
            "each. Mend the Reading or the Metric, and replay.",
        )
        return found

    def unmatched(self) -> Iterator[str]:
        """A caution for each name that a user declared and no reading bears.

        A built-in signal also declares the metrics that only other tasks give.
        """
        for signal in (x.name for x in self._signals if x.metrics and is_users(x)):
            names = dict.fromkeys([*self._series[signal], *self._array_names(signal)])
            if not names:  # nothing is measured yet
                continue
            faults = [
                f"the Metric {declared.name!r}"
                for declared in self._declared[signal]
                if not any(named(declared, name) for name in names)
            ]
            metrics = (self.metric(Key(signal, name)) for name in names)
            faults += [
                f"that {x.name!r} is of {x.of!r}" for x in metrics if x.of not in ("", *names)
            ]
            given = ", ".join(list(names)[:_MAX_DEFAULT_METRICS])
            if len(names) > _MAX_DEFAULT_METRICS:
                given += " and more"
            for fault in faults:
                yield (
                    f"The signal {signal} declares {fault}, but gives no such reading, so that has "
                    f"no effect. It gives: {given}. Mend the name and replay."
                )

    def _wording_for(self, signal: Declaration) -> Wording:
        """A user's own text is left as it is."""
        return self.wording if signal.built_in else Wording()

    def _default_titles(self, signal: str) -> dict[str, str]:
        """By metric, for a signal that does not say what to draw or watch. Baselines have none."""
        titles: dict[str, str] = {}
        if signal == LOG and self.run.logs:  # it says what to draw and watch, even if nothing
            return titles
        for name in self._series[signal]:
            metric = self.metric(Key(signal, name))
            if not metric.role:
                titles[name] = f"{signal}: {name}"
            elif not metric.of:
                titles[name] = metric.title[:1].upper() + metric.title[1:]
        return titles

    def _default_plots(self, signal: str) -> Iterator[Plot]:
        metrics = [self.metric(Key(signal, name)) for name in self._series[signal]]
        for name, title in list(self._default_titles(signal).items())[:_MAX_DEFAULT_METRICS]:
            references = {other.name: name for other in metrics if other.of == name}
            yield Plot(title, [name], y_label=name, references=references)

    @functools.cached_property
    def plots(self) -> list[tuple[str, Plot]]:
        """Of the signals that have results, each with the signal's name."""
        found = []
        for signal in (signal for signal in self._signals if self._series[signal.name]):
            plots, worded = [Plot(**plot) for plot in signal.plots], self._wording_for(signal).of
            for plot in plots or self._default_plots(signal.name):
                title, y_label, caption = map(worded, (plot.title, plot.y_label, plot.caption))
                shown = dataclasses.replace(plot, title=title, y_label=y_label, caption=caption)
                found.append((signal.name, shown))
        return found

    def undrawn(self, signal: str) -> list[str]:
        """Of a signal with no plots of its own and too many metrics for a figure each."""
        if signal == LOG and self.run.logs:
            drawn = {name for own, plot in self.plots if own == LOG for name in plot.metrics}
            return [x for x in declaration.reported(self.run.kept_logs) if x not in drawn]
        if self.run.index.signals[signal].plots:
            return []
        return list(self._default_titles(signal))[_MAX_DEFAULT_METRICS:]

    def _default_watches(self, signal: str) -> Iterator[Watch]:
        """Every metric on every split.

        A title names any split but the metric's last. With a role it may head the report, so it
        also names the layer that is watched.
        """
        titles = self._default_titles(signal)
        keys = (key for key in self.run.metrics if key.signal == signal and key.metric in titles)
        layers = {(key.metric, key.split): key.layer for key in keys}
        last = dict(layers.keys())
        for (name, split), layer in layers.items():
            where = [] if split == last[name] else [self.wording.split(split)]
            if layer and self.metric(Key(signal, name)).role:
                where.append(layer if "layer" in layer else f"layer {layer}")
            which = f" ({', '.join(where)})" if where else ""
            yield Watch(titles[name] + which, name, split)

    @functools.cached_property
    def watched(self) -> dict[Key, str]:
        """The series to search, with their titles. Of several layers, the last one's."""
        found: dict[Key, str] = {}
        for signal in self._signals:
            watches = [Watch(**watch) for watch in signal.watch]
            for watch in watches or self._default_watches(signal.name):
                keys = self._series[signal.name].get(watch.metric, [])
                keys = [key for key in keys if key.split == watch.split]
                for key in (key for key in keys if key.layer == keys[-1].layer):
                    title = self._wording_for(signal).of(watch.title)
                    if key.label:
                        title += f": {key.label}"
                    found[key] = f"{title} ({key.path})" if title in found.values() else title
        return found


def _reads_a_skill(signal: str) -> bool:
    """Whether it is a built-in one that was given a skill, as `heads_on_habit` is."""
    inner, on, _ = signal.partition("_on_")
    return bool(on) and inner in catalogue.stored()["summaries"]


def is_users(signal: Declaration) -> bool:
    return not (signal.built_in or _reads_a_skill(signal.name))


def _metrics_of(signal: Declaration) -> list[Metric]:
    """Older folders stored none. For a built-in signal, those of this release stand in."""
    stored = signal.metrics
    if signal.built_in and not stored:
        stored = catalogue.stored()["metrics"].get(signal.name, [])
    return [Metric(**fields) for fields in stored]


def _by_split(key: Key) -> tuple[bool, bool]:
    """Validation data first, and training data last."""
    return key.split != "val", key.split == "train"


def is_head(key: Key) -> bool:
    """Whether its label is a head's name, such as L1H2."""
    return bool(re.fullmatch(r"L\d+H\d+", key.label))


def head_with(score: Metric) -> str:
    """As "an induction head", for a metric whose role is `attention`."""
    kind = score.head_kind or f"head with {score.title}"
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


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
