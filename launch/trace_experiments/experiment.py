"""A run that is ready to go: its folder, settings, model, task and signals."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.replay.live import LiveSignals
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_analysis.store.files import write_json
from trace_analysis.store.folder import RunFolder
from trace_data import Task
from trace_jax import Model, TraceError, trees
from trace_jax.errors import unknown
from trace_jax.models.model import Variables
from trace_launch.config import FIELDS, Config

# Files may move: the data's hash and the checkpoints' digests say whether they are the same.
_NOT_COMPARED = {"corpus", "episodes", "frames", "checkpoints", "epochs"}


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    folder: RunFolder
    config: Config
    study: Study
    epoch_steps: int
    signal_names: Sequence[str]
    signal_settings: Mapping[str, Any]
    caveats: Sequence[str] = ()

    def signals(self, specs: Sequence[str]) -> tuple[list[Signal], dict[str, str]]:
        return registry.resolve(specs, self.study.task, self.signal_settings)

    def stage_signals(self, stages: Sequence[Stage]) -> list[Signal]:
        own, _ = self.signals([name for name in self.signal_names if ":" in name])
        names = list(dict.fromkeys(stage.signal for stage in stages))
        signals, skipped = self.signals(
            [n for n in names if n not in {signal.name for signal in own}]
        )
        for name, reason in skipped.items():
            raise TraceError(
                f"A stage needs the signal {name}, but {reason}. Choose another stage."
            )
        return signals + [signal for signal in own if signal.name in names]

    def check_stages(self, stages: Sequence[Stage]) -> None:
        """A mistyped metric is refused now, before it is stored as a setting of the run."""
        known = LiveSignals(self.study, self.stage_signals(stages)).metric_keys()
        for stage in stages:
            if stage.key(known) is None:
                names = {f"{k.signal}/{k.metric}@{k.layer}".rstrip("@"): None for k in known}
                raise unknown("stage metric", re.split("[<>]=", stage.name)[0], names)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        events = [Stage(e.name, "events", e.name) for e in self.study.task.events if e.stage]
        return events + parse_stages(self.config.run.stages)

    def initial_variables(self) -> Variables:
        return initial_variables(self.study.model, self.config.run.seed)

    def claim_folder(self) -> None:
        """Create the run, or take up the one that is there. The caller holds the lock."""
        config = self.config.flat()
        if self.folder.exists:
            check_same(self.folder, config, self.study.task)
            if (manifest := self.folder.manifest())["config"] not in ({}, config):
                write_json(self.folder.path / "run.json", manifest | {"config": config})
        else:
            self.folder.create(
                self.study.task,
                config,
                parameters=trees.count(self.study.like["params"]),
                epoch_steps=self.epoch_steps if self.config.run.time_unit == "epoch" else None,
                signals=[name for name in self.signal_names if name in registry.BUILT_IN],
                signal_settings={
                    k: v
                    for k, v in self.signal_settings.items()
                    if k.partition(".")[0] in registry.BUILT_IN
                },
            )
        self.folder.keep_task(self.study.task)


def initial_variables(model: Model, seed: int) -> Variables:
    assert model.init is not None
    return jax.device_get(jax.jit(model.init)(jax.random.key(seed)))


def check_same(folder: RunFolder, new: Mapping[str, Any], task: Task | None = None) -> None:
    if old := folder.manifest()["config"]:
        old = {name: old.get(name, field.default) for name, field in FIELDS.items()}
    changed = [name for name in old if name not in _NOT_COMPARED and old[name] != new[name]]
    extended = "steps" in changed and new["steps"] > old["steps"]
    if differences := [
        f"{n} is {old[n]!r} there and {new[n]!r} here"
        for n in changed
        if n != "steps" or not extended
    ]:
        remedy = "Repeat its settings, or give a new --out folder."
        if extended and "decay_steps" in changed:
            remedy = (
                "More steps would stretch its schedule; add "
                f"--decay_steps={old['decay_steps']} to keep it."
            )
        raise TraceError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            f"Nothing was changed. {remedy}"
        )
    if task is not None:
        folder.check_task(task)
