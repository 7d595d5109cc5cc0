"""What the user asked for, checked against the run folder and turned into an experiment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from trace_analysis.findings.stages import parse_stages
from trace_analysis.signals import registry
from trace_analysis.signals.study import Study, check_model
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index
from trace_data import Task
from trace_experiments.experiment import Experiment, check_same, initial_variables
from trace_jax import trees
from trace_jax.batches import sampling
from trace_jax.batches.packing import make_layout
from trace_jax.checkpoints.trajectory import last_sound_variables, open_for
from trace_jax.errors import require
from trace_jax.models.model import is_packed
from trace_launch import building
from trace_launch.config import FIELDS, Config, DataConfig, make_config
from trace_launch.presets import preset


class Request(NamedTuple):
    """The command line's part in a run. Only code that is named here is ever imported."""

    preset: str | None = None
    changes: Mapping[str, Any] = {}
    signals: Sequence[str] | None = None
    signal_settings: Mapping[str, str] = {}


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
        variables = initial_variables(model, config.run.seed)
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
        task.splits["train"], packed=is_packed(study.model), share=config.training.share_support
    )
    epoch_steps = sampling.steps_per_epoch(layout, config.training.batch_size)
    config = _with_length(config, epoch_steps)
    remembered = {}
    if folder.exists:
        check_same(folder, config.flat(), task)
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
