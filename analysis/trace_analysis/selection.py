"""What to measure and to time: signals and stages, as the user named them, made and checked."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.replay.live import LiveSignals, reads_other_checkpoints
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax.errors import require, unknown


@dataclasses.dataclass(frozen=True)
class Selection:
    signals: Sequence[Signal]
    skipped: Mapping[str, str]  # the signals that the task cannot support, with the reason
    settings: Mapping[str, Any]  # `signal.field` to value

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
        others, skipped = registry.resolve(
            [n for n in names if n not in chosen], task, self.settings
        )
        for name in names:
            require(
                name not in skipped and name not in self.skipped,
                f"A stage needs the signal {name}, but {({**self.skipped, **skipped}).get(name)}. "
                "Choose another stage.",
            )
        chosen |= {signal.name: signal for signal in others}
        return [chosen[name] for name in names]

    def with_stages(self, task: Task, stages: Sequence[Stage]) -> "Selection":
        every = {s.name: s for s in (*self.signals, *self.for_stages(task, stages))}
        return dataclasses.replace(self, signals=list(every.values()))

    def check_stages(self, study: Study, stages: Sequence[Stage]) -> None:
        """A mistyped metric is refused now, before any long work."""
        signals = [s for s in self.for_stages(study.task, stages) if not reads_other_checkpoints(s)]
        known = LiveSignals(study, signals).metric_keys()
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


def select(
    task: Task, specs: Sequence[registry.SignalSpec] | None, settings: Mapping[str, Any] | None
) -> Selection:
    """By default, the signals that suit any task."""
    require(not isinstance(specs, str), f"Give signals as a list, such as [{specs!r}].")
    settings = {
        k: v.item() if isinstance(v, np.generic) else v for k, v in (settings or {}).items()
    }
    default = (*registry.DEFAULT, *["events"] * bool(task.events))
    signals, skipped = registry.resolve(default if specs is None else specs, task, settings)
    registry.check_settings(settings, signals, task)
    return Selection(signals, skipped, settings)


def as_stages(texts: Sequence[str]) -> list[Stage]:
    require(not isinstance(texts, str), f"Give stages as a list, such as [{texts!r}].")
    return [stage for text in texts for stage in parse_stages(text)]
