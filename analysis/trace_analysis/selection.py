"""What to measure and to time: the signals and stages that a user named, made and checked."""

import dataclasses
import math
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.replay.meter import Meter, blank_snapshot
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal, cost_of, reads_other_checkpoints, setting_of
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import read_index
from trace_analysis.store.results import Key
from trace_data import Task
from trace_data.split import real_positions
from trace_jax import Model, devices, trees
from trace_jax.errors import require, unknown
from trace_jax.models.model import PyTorchModel, profile_of

# The defaults for the saved checkpoints of a PyTorch model, and the time that they may take.
FOR_PRETRAINED = ("performance", "tokens", "heads", "weights", "dimension", "probes", "curvature")
MINUTES = 10
_FEWEST_EXAMPLES = 4  # an error needs several


@dataclasses.dataclass(frozen=True)
class Selection:
    signals: Sequence[Signal]
    skipped: Mapping[str, str]  # the signals that the task cannot support, with the reason
    settings: Mapping[str, Any]  # `signal.field` to value
    users: Collection[str] = ()  # the names under which the run folder shows a user's signals
    optional: Collection[str] = ()  # those that nobody named, which a time limit may leave out

    def unnamed(self) -> "Selection":
        """As defaults, or as what a folder remembers."""
        return dataclasses.replace(self, optional={signal.name for signal in self.signals})

    def into(self, folder: RunFolder) -> "Selection":
        """For measuring into a folder, which may have signals already."""
        latest = read_index(folder).latest.values()
        return dataclasses.replace(self, users=[d.name for d in latest if not d.built_in])

    def for_stages(self, task: Task, stages: Sequence[Stage]) -> list[Signal]:
        """The signals that time `stages`. A built-in one need not have been chosen."""
        chosen = {signal.name: signal for signal in self.signals}
        names = list(dict.fromkeys(stage.signal for stage in stages))
        for name in names:
            require(
                name in chosen or name in registry.BUILT_IN,
                f"A stage needs the signal {name!r}, which is not one of "
                f"{', '.join(dict.fromkeys([*chosen, *registry.BUILT_IN]))}. If it is yours, give "
                "it among the signals.",
            )
            require(
                name in chosen or name not in self.users,
                f"A stage needs {name}, and this folder was measured with your own signal "
                f"{name!r}. A folder holds no code, so give it among the signals again, or give "
                f"the name {name!r} there to have the built-in one take its place.",
            )
        others, skipped = registry.resolve(
            [n for n in names if n not in chosen], task, self.settings
        )
        skipped = {**self.skipped, **skipped}
        for name in names:
            require(
                name not in skipped,
                f"A stage needs the signal {name}, but {skipped.get(name)}. Choose another stage.",
            )
        chosen |= {signal.name: signal for signal in others}
        return [chosen[name] for name in names]

    def with_stages(self, task: Task, stages: Sequence[Stage]) -> "Selection":
        every = {s.name: s for s in (*self.signals, *self.for_stages(task, stages))}
        optional = set(self.optional).difference(stage.signal for stage in stages)
        return dataclasses.replace(self, signals=list(every.values()), optional=optional)

    def check_stages(self, study: Study, stages: Sequence[Stage]) -> None:
        """A mistyped metric is refused now, before any long work."""
        signals = [s for s in self.for_stages(study.task, stages) if not reads_other_checkpoints(s)]
        known = [key for signal in signals for key in _unlabelled_series(signal, study)]
        for stage in stages:
            if stage.signal in {signal.name for signal in signals} and stage.key(known) is None:
                names = [
                    f"{key._replace(split=split, layer='').path}@{key.layer}".rstrip("@")
                    for key in known
                    for split in ("", key.split)
                ]
                raise unknown(
                    "stage metric", re.split("[<>]=", stage.name)[0], dict.fromkeys(names)
                )


def _unlabelled_series(signal: Signal, study: Study) -> list[Key]:
    blank = blank_snapshot(signal, study)
    return [
        Key(signal.name, reading.metric, reading.split, reading.layer)
        for reading in Meter(signal, study, blank, chunk=1).outline(blank)
        if not reading.labels and not reading.dims
    ]


def scaled_settings(model: Model, task: Task, signals: Sequence[Signal] = ()) -> dict[str, Any]:
    """What keeps `signals` and the built-in ones within their budgets, as `signal.field` to value.

    A signal's own settings suit a small model and short sentences, so this is empty for anything
    but a PyTorch language model, or a pretrained classifier.
    """
    train = task.splits["train"]
    if not isinstance(model, PyTorchModel) or not (train.weights.ndim == 2 or profile_of(model)):
        return {}
    share = devices.current_hardware().speed / trees.count(model.state_dict.like["params"])
    length = np.count_nonzero(real_positions(train)) / len(train)
    every = {name: registry.default_signal(name) for name in registry.BUILT_IN}
    settings: dict[str, Any] = {}
    for signal in (every | {signal.name: signal for signal in signals}).values():
        cost = cost_of(signal, model)
        changes = dict(cost.on_text)
        if cost.budget is not None:
            tokens = np.clip(cost.budget * share, *cost.tokens)
            examples = max(_FEWEST_EXAMPLES, math.ceil(tokens / length))
            changes |= {name: min(examples, setting_of(signal, name)) for name in cost.counts}
        settings |= {f"{signal.name}.{name}": value for name, value in changes.items()}
    return settings


def _check_settings(settings: Mapping[str, Any], signals: Sequence[Signal], task: Task) -> None:
    """Also those of built-in signals that are not measured now, since a run remembers them."""
    chosen = [signal.name for signal in signals]
    for key in settings:
        require("." in key, f"The setting {key!r} must read signal.field, as in curvature.k.")
        if (name := key.partition(".")[0]) not in (*registry.BUILT_IN, *chosen):
            raise unknown("signal", name, [*registry.BUILT_IN, *chosen])
    others = {key.partition(".")[0] for key in settings}.difference(chosen)
    registry.resolve(sorted(others), task, settings)


def with_those_of(task: Task, names: Sequence[str]) -> list[str]:
    """With the signals for the task's skills and events, if it has any."""
    skills, events = (["skills"] if task.skills else []), (["events"] if task.events else [])
    return list(dict.fromkeys([*skills, *names, *events]))


def time_limit(minutes: Any, model: Model, selection: Selection) -> float | None:
    """Unless `minutes` are given, only the defaults of a PyTorch model have one."""
    require(
        minutes is None or (isinstance(minutes, numbers.Real) and float(minutes) >= 0),
        f"minutes is {minutes!r}; give a number that is at least 0.",
    )
    if not selection.optional:
        return None
    if minutes is not None:
        return float(minutes)
    asked = {*(signal.name for signal in selection.signals), *selection.skipped}
    return MINUTES if isinstance(model, PyTorchModel) and asked >= set(FOR_PRETRAINED) else None


def select(
    task: Task,
    specs: Sequence[registry.SignalSpec] | None,
    settings: Mapping[str, Any] | None,
    model: Model | None = None,
    inherited: Mapping[str, Any] | None = None,
) -> Selection:
    """By default, the signals that suit any task. With a `model`, they are scaled to its size.

    `inherited` has the built-in signals' settings from a preset or an earlier call, which stand in
    for that scaling. They do not reach a user's signal that bears a built-in one's name.
    """
    require(not isinstance(specs, str), f"Give signals as a list, such as [{specs!r}].")
    if specs is None:
        specs = with_those_of(task, registry.DEFAULT)
    signals, skipped = registry.resolve(specs, task, {})
    chosen = scaled_settings(model, task, signals) if model else {}
    if inherited is not None:
        users = tuple(f"{signal.name}." for signal in signals if not registry.is_ours(signal))
        chosen = {name: x for name, x in chosen.items() if name.startswith(users)}
        chosen |= {name: x for name, x in inherited.items() if not name.startswith(users)}
    for name, value in (settings or {}).items():
        chosen[name] = value.item() if isinstance(value, np.generic) else value
    _check_settings(chosen, signals, task)
    return Selection([registry.configured(signal, chosen) for signal in signals], skipped, chosen)


def as_stages(texts: Sequence[str]) -> list[Stage]:
    require(not isinstance(texts, str), f"Give stages as a list, such as [{texts!r}].")
    return [stage for text in texts for stage in parse_stages(text)]
