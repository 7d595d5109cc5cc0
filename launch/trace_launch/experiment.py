"""What the user asked for, checked against the run folder and turned into things that run."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from trace_analysis import signals as registry
from trace_analysis.api import check_model, last_sound_variables, open_for
from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.folder import RunFolder, write_json
from trace_analysis.live import LiveSignals
from trace_analysis.results import Index
from trace_analysis.signal import Signal
from trace_analysis.study import Study
from trace_data import Task
from trace_jax import Model, TraceError, sampling, trees
from trace_jax.batching import make_layout
from trace_jax.errors import require
from trace_jax.model import Variables
from trace_jax.settings import unknown
from trace_launch import building
from trace_launch.config import FIELDS, Config, DataConfig, make_config
from trace_launch.presets import preset

# Files may move: the data's hash and the checkpoints' digests say whether they are the same.
_NOT_COMPARED = {"corpus", "episodes", "frames", "checkpoints", "epochs"}


class Request(NamedTuple):
    """The command line's part in a run. Only code that is named here is ever imported."""

    preset: str | None = None
    changes: Mapping[str, Any] = {}
    signals: Sequence[str] | None = None
    signal_settings: Mapping[str, str] = {}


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
        return _initial_variables(self.study.model, self.config.run.seed)

    def claim_folder(self) -> None:
        """Create the run, or take up the one that is there. The caller holds the lock."""
        config = self.config.flat()
        if self.folder.exists:
            _check_same(self.folder, config, self.study.task)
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


def _initial_variables(model: Model, seed: int) -> Variables:
    assert model.init is not None
    return jax.device_get(jax.jit(model.init)(jax.random.key(seed)))


def _check_same(folder: RunFolder, new: Mapping[str, Any], task: Task | None = None) -> None:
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


def _with_length(config: Config, epoch_steps: int) -> Config:
    """With the number of steps and the schedule's length written out, as they are stored."""
    steps, training = config.run.steps or config.run.epochs * epoch_steps, config.training
    if training.schedule != "constant" and not training.decay_steps:
        cycles = 4 if training.schedule == "cosine_restarts" else 1
        training = dataclasses.replace(
            training, decay_steps=max(1, (steps - training.warmup_steps) // cycles)
        )
    return dataclasses.replace(
        config, run=dataclasses.replace(config.run, steps=steps, epochs=0), training=training
    )


def _stored_start(
    folder: RunFolder, request: Request
) -> tuple[Mapping[str, Any], Sequence[str], Mapping[str, Any]]:
    """The config, signals and signal settings of an existing run, less any code that it names."""
    manifest = folder.manifest()
    require(not manifest["parent"], f"{folder.path} is a fork. Give the run that it came from.")
    require(
        manifest["config"] or {"model", "checkpoints"} <= request.changes.keys(),
        f"{folder.path} was made from Python. Call analyse again, or give --model and "
        "--checkpoints.",
    )
    config = manifest["config"] or {"steps": 1}
    require(
        not config.get("model") or "model" in request.changes,
        f"{folder.path} was made with --model={config.get('model')}. A folder is never trusted to "
        "name code, so give that flag again.",
    )
    names = dict.fromkeys([*manifest.get("signals", ()), *Index.read(folder).signals])
    return (
        config,
        [name for name in names if name in registry.BUILT_IN],
        manifest.get("signal_settings", {}),
    )


def _task(folder: RunFolder, config: Config, request: Request) -> Task:
    about_data = {field.name for field in dataclasses.fields(DataConfig)} & request.changes.keys()
    if folder.exists and not request.preset and not about_data:
        if (folder.path / "data.npz").exists():
            return folder.task()
        require(":" not in config.data.task, f"{folder.path} lacks its data. Give --task again.")
    require(
        ":" not in config.data.task or "task" in request.changes,
        f"Give --task={config.data.task} again: a folder is never trusted to name code.",
    )
    return building.build_task(config)


def _study(config: Config, task: Task) -> tuple[Study, list[str]]:
    model = building.build_model(config, task)
    if config.run.checkpoints:
        variables = last_sound_variables(
            open_for(model, config.run.checkpoints, config.run.subtree)
        )
    elif config.run.model:
        variables = _initial_variables(model, config.run.seed)
    else:
        return Study(model, task, jax.eval_shape(model.init, jax.random.key(0))), []  # type: ignore[arg-type]
    study = Study(model, task, trees.shapes(variables))
    return study, check_model(study, variables) if config.run.model else []


def plan(folder: RunFolder, request: Request) -> Experiment:
    """Everything is checked here, before anything is written."""
    folder.check_free()
    if folder.exists and not request.preset:
        base, names, settings = _stored_start(folder, request)
    else:
        _, base, names, settings = preset(request.preset or "quick")
    config = make_config({k: v for k, v in base.items() if k in FIELDS}, request.changes)
    for name in request.signals or ():
        registry.find(name)
    task = _task(folder, config, request)
    study, caveats = _study(config, task)
    layout = make_layout(
        task.splits["train"], packed=study.model.packed, share=config.training.share_support
    )
    epoch_steps = sampling.steps_per_epoch(layout, config.training.batch_size)
    config = _with_length(config, epoch_steps)
    remembered = {}
    if folder.exists:
        _check_same(folder, config.flat(), task)
        entries = {n: e for n, e in Index.read(folder).signals.items() if n in registry.BUILT_IN}
        remembered = {
            f"{n}.{k}": v for n, entry in entries.items() for k, v in entry["settings"].items()
        }
    names = request.signals or list(dict.fromkeys([*["events"] * bool(task.events), *names]))
    settings = {**settings, **remembered, **request.signal_settings}
    experiment = Experiment(folder, config, study, epoch_steps, names, settings, caveats)
    mentioned = [
        name
        for key in request.signal_settings
        if (name := key.partition(".")[0]) in registry.BUILT_IN
    ]
    registry.check_setting_names(
        request.signal_settings, experiment.signals([*names, *mentioned])[0]
    )
    experiment.check_stages([] if folder.exists else parse_stages(config.run.stages))
    require(
        experiment.stages or not config.run.stop_early,
        "--stop_early needs stages. Give --stages, or --nostop_early.",
    )
    return experiment
