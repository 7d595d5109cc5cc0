"""Logs as a signal: what their metrics are, and which of them are drawn and searched."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from trace_analysis.logs.log import SIGNAL
from trace_analysis.logs.meanings import Kind, meaning_of
from trace_analysis.signals.display import Metric, Plot, Role, Watch
from trace_analysis.store.logs import KeptLogs
from trace_analysis.store.schemas import Declaration

# Of each kind's figure, in the order in which a report shows them.
_HEADINGS: dict[Kind, str] = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "reward": "Reward",
    "gradient_norm": "Gradient norm",
    "perplexity": "Perplexity",
    "score": "Score",
    "error": "Error",
    "unknown": "Other metrics",
    "rate": "Learning rate",
    "setting": "Setting",
    "epoch": "Epoch",
    "clock": "Clock or counter",
}
_ROLES: dict[Kind, Role] = {
    "loss": "loss",
    "accuracy": "accuracy",
    "reward": "score",
    "gradient_norm": "internal",
    "perplexity": "error",
    "score": "score",
    "error": "error",
}
_WATCHED: tuple[Kind, ...] = (*_ROLES, "unknown")
_DRAWN: tuple[Kind, ...] = (*_WATCHED, "rate", "setting")
_SPLIT_WORDS = {"train": "training ", "val": "validation ", "test": "test ", "": ""}
MOST_DRAWN = 12  # metrics, unless the user chooses them


def _plain_title(name: str) -> str:
    meaning = meaning_of(name)
    if not meaning.is_plain:
        return name
    if meaning.kind in ("gradient_norm", "rate"):
        return "learning rate" if meaning.kind == "rate" else "gradient norm"
    return _SPLIT_WORDS[meaning.split] + meaning.kind


def _titles(names: Sequence[str]) -> dict[str, str]:
    """In words where those say all that the name does, and fit no other name."""
    titles = {name: _plain_title(name) for name in names}
    uses = collections.Counter(titles.values())
    return {name: title if uses[title] == 1 else name for name, title in titles.items()}


def logged_metrics(kept: KeptLogs, *, beside_checkpoints: bool) -> dict[str, Metric]:
    """By name. They are never matched as patterns, since a logged name may hold a `*`."""
    names = dict.fromkeys(name for log in kept.logs for name in log.series)
    roles = dict(_ROLES)
    if any(meaning_of(name).kind == "reward" for name in names):
        del roles["loss"]  # that of reinforcement learning often rises as the model learns
    return {
        name: Metric(
            name.replace("*", ""),
            role=roles.get(meaning_of(name).kind, ""),
            title=f"logged {title}" if beside_checkpoints else title,
            by="run",
        )
        for name, title in _titles(list(names)).items()
    }


def reported(kept: KeptLogs) -> list[str]:
    """The metrics that are worth a figure, those that say most first."""
    if kept.chosen:
        return kept.chosen
    curves = (name for log in kept.logs for name, x in log.series.items() if len(x.steps) > 1)
    names = [name for name in dict.fromkeys(curves) if meaning_of(name).kind in _DRAWN]
    return sorted(
        names, key=lambda x: (not meaning_of(x).is_plain, _DRAWN.index(meaning_of(x).kind))
    )


def _heading(name: str, title: str) -> str:
    """A name as logged keeps its case, unless it is a plain word such as `reward`."""
    is_in_words = title != name or (meaning_of(name).is_plain and name.isalpha())
    return title[0].upper() + title[1:] if is_in_words else name


def plots_of(kept: KeptLogs, names: Sequence[str]) -> Iterator[Plot]:
    """One for each kind of metric. One run's training and validation values share a panel."""
    for kind in _HEADINGS:
        if own := [name for name in names if meaning_of(name).kind == kind]:
            is_together = len(kept.logs) == 1 and all(meaning_of(x).is_plain for x in own)
            yield Plot(
                _HEADINGS[kind] if own[1:] else _heading(own[0], _plain_title(own[0])),
                own,
                y_label=_HEADINGS[kind] if kind != "unknown" else "Value",
                panels=("metric",) if own[1:] and not is_together else (),
                log_y=meaning_of(own[0]).logarithmic is not False,
            )


def declaration_of(kept: KeptLogs, metrics: dict[str, Metric]) -> Declaration:
    names = reported(kept)
    watches = [
        Watch(_heading(name, metrics[name].title), name, meaning_of(name).split)
        for name in names
        if meaning_of(name).kind in _WATCHED
    ]
    plots = plots_of(kept, kept.chosen or names[:MOST_DRAWN])
    return Declaration(
        SIGNAL,
        key="",
        built_in=False,
        settings={},
        version=None,
        model=None,
        plots=[dataclasses.asdict(plot) for plot in plots],
        watch=[dataclasses.asdict(watch) for watch in watches],
    )
