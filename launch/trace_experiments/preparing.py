"""From the arguments of the library's functions to an experiment. Nothing is written."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from trace_analysis.analysing import check_types
from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.selection import as_stages
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.signals.sizing import scaled_settings
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.schemas import FROM_PYTHON
from trace_data import Task
from trace_experiments.experiment import (
    Experiment,
    remembered_settings,
    select_for_training,
    study_of,
)
from trace_experiments.schedule import Schedule
from trace_jax import Model
from trace_jax.errors import require, whole
from trace_jax.training.optimiser import named_optimiser
from trace_jax.training.recipe import OptimiserConfig

_DEFAULT_CHECKPOINTS = 20
T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """Those of `train`, which describes them."""

    model: Model
    task: Task
    steps: int
    optimiser: Any = None
    batch_size: int = 128
    checkpoint_every: int | None = None
    seed: int = 0
    signals: Sequence[SignalSpec] | None = None
    stages: Sequence[str] = ()
    settings: Mapping[str, Any] | None = None
    measure_every: int = 0
    early_checkpoints: int = 0
    state_every: int = 10
    stop_early: bool = False
    repeatable: bool = False


def as_list(name: str, values: Any) -> list[Any]:
    require(
        not isinstance(values, str | numbers.Number),
        f"Give {name} as a list, such as [{values!r}].",
    )
    return [] if values is None else list(values)


def _stored(kind: type[T], config: Mapping[str, Any]) -> T:
    return kind(**{f.name: config[f.name] for f in dataclasses.fields(kind) if f.name in config})  # type: ignore[arg-type]


def _trained_config(folder: RunFolder) -> dict[str, Any]:
    return folder.manifest().config if folder.exists and folder.manifest().trained_here else {}


def _recipe(folder: RunFolder, optimiser: Any, label: str) -> OptimiserConfig:
    if optimiser is not None:
        return OptimiserConfig(FROM_PYTHON + label)
    if not (config := _trained_config(folder)):
        return OptimiserConfig(warmup_steps=0)
    recipe = _stored(OptimiserConfig, config)
    require(
        recipe.is_named,
        f"{folder.path} was trained with an optimiser of your own. A folder holds no code, so give "
        "`optimiser` again.",
    )
    return recipe


def _experiment(
    folder: RunFolder,
    given: Arguments,
    schedule: Schedule,
    thresholds: Sequence[Stage],
    labels: Mapping[str, str],
) -> Experiment:
    check_types(given.model, given.task)
    folder.check_free()
    label = {part: labels.get(part, "object") for part in ("model", "task", "optimiser")}
    recipe = _recipe(folder, given.optimiser, label["optimiser"])
    settings = remembered_settings(folder, scaled_settings(given.model, given.task))
    settings |= dict(given.settings or {})
    selection = select_for_training(given.task, given.signals, settings, recipe, thresholds)
    measured = selection.with_stages(given.task, thresholds).signals
    study, caveats = study_of(given.model, given.task, schedule.seed, measured)
    return Experiment(
        folder=folder,
        study=study,
        schedule=schedule,
        selection=selection,
        thresholds=thresholds,
        recipe=recipe,
        optimiser=named_optimiser(recipe) if recipe.is_named else given.optimiser,
        caveats=caveats,
        described={part: FROM_PYTHON + label[part] for part in ("model", "task")},
    )


def for_training(
    folder: RunFolder, given: Arguments, labels: Mapping[str, str] | None = None
) -> Experiment:
    """`labels` name the model, the task or the optimiser among others of a sweep."""
    steps = whole("steps", given.steps)
    require(steps >= 1, f"steps is {steps}; it must be at least 1.")
    every = given.checkpoint_every
    if every is None:
        every = _trained_config(folder).get(
            "checkpoint_every", max(1, steps // _DEFAULT_CHECKPOINTS)
        )
    counts = ("seed", "batch_size", "measure_every", "early_checkpoints", "state_every")
    schedule = Schedule(
        steps=steps,
        checkpoint_every=whole("checkpoint_every", every),
        stop_early=bool(given.stop_early),
        repeatable=bool(given.repeatable),
        **{name: whole(name, getattr(given, name)) for name in counts},  # type: ignore[arg-type]
    )
    experiment = _experiment(folder, given, schedule, as_stages(given.stages), labels or {})
    experiment.selection.check_stages(experiment.study, experiment.thresholds)
    selection = experiment.selection.with_stages(given.task, experiment.stages)
    return dataclasses.replace(experiment, selection=selection)


def for_freezing(folder: RunFolder, given: Arguments) -> Experiment:
    """The schedule and the stages are those that the run was trained with."""
    manifest = folder.manifest()
    require(
        manifest.trained_here, f"Freezing needs a run that trace-jax trained, not {folder.path}."
    )
    schedule, thresholds = (
        _stored(Schedule, manifest.config),
        parse_stages(manifest.config["stages"]),
    )
    return _experiment(folder, given, schedule, thresholds, {})
