"""A run that is ready to go: its folder, model, task, optimiser, schedule and signals."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_analysis.analysing import check_types, warn_in_python
from trace_analysis.findings.stages import Stage, parse_stages
from trace_analysis.replay.rounds import is_look
from trace_analysis.selection import Selection, as_stages, scaled_settings, select
from trace_analysis.signals.checking import checked_on_checkpoints, checked_study
from trace_analysis.signals.registry import SignalSpec, is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import read_index
from trace_analysis.store.schemas import FROM_PYTHON, OF_CHECKPOINTS
from trace_data import Task
from trace_experiments.manifest import model_program, optimiser_program, statistics_of
from trace_experiments.spec import Schedule, listed, picked
from trace_jax import Model, Trajectory, trees
from trace_jax.batches import sampling
from trace_jax.batches.layout import make_layout
from trace_jax.buckets import readable_path
from trace_jax.checkpoints.huggingface import is_hub
from trace_jax.checkpoints.matching import widened
from trace_jax.checkpoints.optimisers import AdamState, adam_in
from trace_jax.checkpoints.trainer import with_base
from trace_jax.checkpoints.trajectory import last_sound, open_for, shapes_of
from trace_jax.computation import Program
from trace_jax.errors import require, whole
from trace_jax.models.model import Variables, is_built_in, is_packed, starts_saved
from trace_jax.training.adam_probe import AdamProbe
from trace_jax.training.optimiser import Updater, learning_rate, named_optimiser
from trace_jax.training.recipe import OptimiserConfig

_DEFAULT_CHECKPOINTS = 20
_LAYOUT = ("subtree", "step_pattern", "revisions")
# How `train` in Python differs from the commands' `Schedule`.
NOT_IN_PYTHON = ("steps", "share_support", "time_unit")
PYTHON_DEFAULTS: Mapping[str, Any] = {"checkpoint_every": None, "early_checkpoints": 0}


@dataclasses.dataclass(frozen=True)
class Host:
    """What an experiment needs of the program around it. The defaults suit a library."""

    say: Callable[[str], None] = lambda text: None  # what only a command would print
    warn: Callable[[str], None] = warn_in_python
    skipped: Callable[[str], None] = warn_in_python  # that a signal was
    # Entered around training. Once the list that it yields holds the number of a signal, training
    # saves and returns. A command fills it from its signal handlers.
    stop_requests: Callable[[], contextlib.AbstractContextManager[list[int]]] = lambda: (
        contextlib.nullcontext([])
    )


class Cadence(NamedTuple):
    """The steps at which a run measures and saves."""

    last: int
    measured: frozenset[int]
    checkpoints: frozenset[int] = frozenset()
    kept_states: frozenset[int] = frozenset()

    def stops(self, start: int, longest: int) -> Iterator[int]:
        """Every step with something to do from `start` on, never more than `longest` apart."""
        yield start
        for stop in sorted(self.measured | self.checkpoints | {self.last}):
            if start < stop <= self.last:
                yield from range(start + longest, stop, longest)
                yield (start := stop)


def cadence_of(schedule: Schedule, unit: int) -> Cadence:
    """No step but the last depends on the run's length, so extending a run moves none.

    `unit` is the number of steps in the schedule's unit of time.
    """
    every = schedule.checkpoint_every * unit
    last, count = schedule.steps, schedule.early_checkpoints
    # Halving from the first regular checkpoint, or faster where that would leave the start unseen.
    ratio = max(2, 32 ** (1 / max(1, count)))
    early = np.round(every / ratio ** np.arange(1, count + 1)).astype(int).tolist()
    regular = sorted({*range(0, last + 1, every), *(step for step in early if step <= last)})
    checkpoints = frozenset([*regular, last])
    measured = range(0, last + 1, schedule.measure_every * unit) if schedule.measure_every else ()
    kept = regular[:: schedule.state_every] if schedule.state_every else ()
    return Cadence(last, checkpoints.union(measured), checkpoints, frozenset(kept))


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    folder: RunFolder
    study: Study
    schedule: Schedule
    selection: Selection
    thresholds: Sequence[Stage]  # the stages that the user wrote
    recipe: OptimiserConfig  # describes the optimiser wholly if that is a named one
    optimiser: Any = None  # an optax transformation; not needed only to measure
    checkpoints: Trajectory | None = None  # a user's own, so that nothing is trained
    caveats: Sequence[str] | None = None  # from the model's preflight
    # Further settings for the run's record, such as how its data was made, with their defaults.
    described: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The part of the signals' settings that a new run falls back on if the rest cannot be measured.
    safe_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    host: Host = dataclasses.field(default_factory=Host)

    def __post_init__(self) -> None:
        require(
            self.stages or not self.schedule.stop_early,
            "stop_early needs stages. Give some (--stages), or turn it off (--nostop_early).",
        )

    @functools.cached_property
    def stages(self) -> list[Stage]:
        events = [Stage(e.name, "events", e.name) for e in self.study.task.events if e.stage]
        return [*events, *self.thresholds]

    @functools.cached_property
    def unit(self) -> int:
        """The steps in the run's unit of time."""
        in_epochs = self.schedule.time_unit == "epoch"
        return epoch_steps(self.study, self.schedule) if in_epochs else 1

    @functools.cached_property
    def cadence(self) -> Cadence:
        return cadence_of(self.schedule, self.unit)

    @functools.cached_property
    def shapes(self) -> Variables:
        """Of the variables as they are trained. Measurement widens half precision."""
        shapes = shapes_of(self.study.model)
        assert shapes is not None
        return shapes

    @functools.cached_property
    def start_digest(self) -> str:
        return trees.digest(initial_variables(self.study.model, self.schedule.seed))

    @functools.cached_property
    def updater(self) -> Updater:
        return Updater(self.optimiser, self.shapes["params"])

    @functools.cached_property
    def statistics(self) -> list[str]:
        """The names of the model's running statistics."""
        return statistics_of(self.study, self.shapes)

    @functools.cached_property
    def _probe(self) -> AdamProbe:
        return AdamProbe(self.updater)

    def adam_in(self, step: int, optimiser_state: Any) -> AdamState | None:
        """With its constants, from the recipe or else measured. Raises `NotAdam`."""
        if not self.recipe.is_named and self.optimiser is not None:
            return self._probe(optimiser_state)
        if self.recipe.is_named and not self.recipe.is_adam:
            return None
        adam = adam_in(optimiser_state, self.study.like["params"])
        if adam is None or not self.recipe.is_named:
            return adam
        rate = float(learning_rate(self.recipe, max(0, step - 1)))
        return adam._replace(learning_rate=rate, certain=True)

    @functools.cached_property
    def programs(self) -> dict[str, Program]:
        """Of the model and the optimiser, for each that has no name to be known by."""
        programs = {}
        if not self.study.model.identity:
            programs["model"] = model_program(self.study, self.shapes)
        if not self.recipe.is_named:
            programs["optimiser"] = optimiser_program(self.updater, self.shapes["params"])
        return programs


def epoch_steps(study: Study, schedule: Schedule) -> int:
    examples, packed = study.task.splits["train"], is_packed(study.model)
    layout = make_layout(examples, packed=packed, share=schedule.share_support)
    return sampling.steps_per_epoch(layout, schedule.batch_size)


def initial_variables(model: Model, seed: int) -> Variables:
    require(model.init, "Training needs a model with `init`. Give one, or your own checkpoints.")
    init: Any = model.init if starts_saved(model) else jax.jit(model.init)  # type: ignore[arg-type]
    return jax.device_get(init(jax.random.key(seed)))


def study_of(
    model: Model,
    task: Task,
    seed: int,
    signals: Sequence[Signal],
    checkpoints: Trajectory | None = None,
) -> tuple[Study, list[str]]:
    """With the caveats of the model's preflight, which our own transformer does not need."""
    if is_built_in(model):
        like = shapes_of(model) if checkpoints is None else trees.shapes(last_sound(checkpoints))
        return Study(model, task, like or {}), []
    if checkpoints is not None:
        return checked_on_checkpoints(model, task, checkpoints, signals)
    variables = jax.tree.map(widened, initial_variables(model, seed))
    return checked_study(model, task, variables, signals)


def remembered_settings(folder: RunFolder, start: Mapping[str, Any]) -> dict[str, Any]:
    """Of each built-in signal: those it was last measured with, else those its run began with."""
    if not folder.exists:
        return dict(start)
    index = read_index(folder)
    measured = {
        name: declared
        for name, declared in index.latest.items()
        if declared.built_in and not is_look(declared)
    }
    begun = {**start, **folder.manifest().signal_settings, **index.requested}
    return {name: x for name, x in begun.items() if name.partition(".")[0] not in measured} | {
        f"{name}.{setting}": value
        for name, declared in measured.items()
        for setting, value in declared.settings.items()
    }


def select_for_training(
    model: Model,
    task: Task,
    specs: Sequence[SignalSpec] | None,
    settings: Mapping[str, Any] | None,
    inherited: Mapping[str, Any],
    recipe: OptimiserConfig,
    stages: Sequence[Stage],
) -> Selection:
    """`sharpness` is defined by Adam's constants, so it is given the run's, or skipped."""
    if recipe.is_adam:
        betas = {f"sharpness.{name}": getattr(recipe, name) for name in ("beta_1", "beta_2")}
        return select(task, specs, settings, model, {**betas, **inherited})
    selection = select(task, specs, settings, model, inherited)
    others = [s for s in selection.signals if s.name != "sharpness" or not is_ours(s)]
    timed = {stage.signal for stage in stages} - {signal.name for signal in others}
    wanted = "sharpness" in timed or len(others) < len(selection.signals)
    # A user's optimiser is probed at each state.
    if not wanted or not recipe.is_named:
        return selection
    reason = f"it is defined for Adam, and this run's optimiser is {recipe.optimiser}"
    return dataclasses.replace(
        selection, signals=others, skipped={**selection.skipped, "sharpness": reason}
    )


def _trained_config(folder: RunFolder) -> dict[str, Any]:
    return folder.manifest().config if folder.exists and folder.manifest().trained_here else {}


def _recipe(folder: RunFolder, optimiser: Any, label: str) -> OptimiserConfig:
    if optimiser is not None:
        return OptimiserConfig(FROM_PYTHON + label)
    if not (config := _trained_config(folder)):
        return OptimiserConfig(warmup_steps=0)
    recipe = picked(OptimiserConfig, config)
    require(
        recipe.is_named,
        f"{folder.path} was trained with an optimiser of your own. A folder holds no code, so give "
        "`optimiser` again.",
    )
    return recipe


def _from_python(
    folder: RunFolder,
    model: Model,
    task: Task,
    schedule: Schedule,
    thresholds: Sequence[Stage],
    optimiser: Any,
    signals: Sequence[SignalSpec] | None,
    settings: Mapping[str, Any] | None,
    labels: Mapping[str, str],
) -> Experiment:
    """Nothing is written."""
    check_types(model, task)
    folder.check_free()
    label = {part: labels.get(part, "object") for part in ("model", "task", "optimiser")}
    recipe = _recipe(folder, optimiser, label["optimiser"])
    inherited = remembered_settings(folder, scaled_settings(model, task))
    selection = select_for_training(model, task, signals, settings, inherited, recipe, thresholds)
    selection = selection.into(folder)
    measured = selection.with_stages(task, thresholds).signals
    study, caveats = study_of(model, task, schedule.seed, measured)
    return Experiment(
        folder=folder,
        study=study,
        schedule=schedule,
        selection=selection,
        thresholds=thresholds,
        recipe=recipe,
        optimiser=named_optimiser(recipe) if recipe.is_named else optimiser,
        caveats=caveats,
        described={part: FROM_PYTHON + label[part] for part in ("model", "task")},
    )


def for_training(
    folder: RunFolder,
    labels: Mapping[str, str],
    /,
    model: Model,
    task: Task,
    steps: int,
    optimiser: Any = None,
    signals: Sequence[SignalSpec] | None = None,
    stages: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Experiment:
    """From the arguments of `train`. `labels` name the model, task or optimiser in a sweep."""
    steps, options = whole("steps", steps), {**PYTHON_DEFAULTS, **options}
    require(steps >= 1, f"steps is {steps}; it must be at least 1.")
    if options["checkpoint_every"] is None:
        usual = max(1, steps // _DEFAULT_CHECKPOINTS)
        options["checkpoint_every"] = _trained_config(folder).get("checkpoint_every", usual)
    schedule = dataclasses.replace(Schedule.of_keywords(options, NOT_IN_PYTHON), steps=steps)
    experiment = _from_python(
        folder, model, task, schedule, as_stages(stages), optimiser, signals, settings, labels
    )
    experiment.selection.check_stages(experiment.study, experiment.thresholds)
    selection = experiment.selection.with_stages(task, experiment.stages)
    return dataclasses.replace(experiment, selection=selection)


def for_forking(
    folder: RunFolder,
    model: Model,
    task: Task,
    optimiser: Any,
    signals: Sequence[SignalSpec],
    settings: Mapping[str, Any] | None,
) -> Experiment:
    """The schedule and the stages are those that the run was trained with."""
    manifest = folder.manifest()
    require(manifest.trained_here, f"A fork needs a run that trace-jax trained, not {folder.path}.")
    schedule, stages = picked(Schedule, manifest.config), parse_stages(manifest.config["stages"])
    return _from_python(folder, model, task, schedule, stages, optimiser, signals, settings, {})


def for_saved(
    folder: RunFolder,
    model: Model,
    task: Task,
    signals: Sequence[SignalSpec],
    settings: Mapping[str, Any] | None,
    checkpoints: Trajectory | str | Path | None,
    base: str | Path,
) -> Experiment:
    """Of a folder that holds measurements of a user's checkpoints."""
    check_types(model, task)
    folder.check_free()
    folder.check_task(task)
    task = dataclasses.replace(task, skills=task.skills or folder.skills())
    config, index = folder.manifest().config, read_index(folder)
    source, layout = checkpoints, ("", "", list[str]())
    if source is None:
        source = config.get("checkpoints", "")
        require(
            is_hub(source) or (source and readable_path(source).exists()),
            f"Say where the checkpoints of {folder.path} are, with `checkpoints`.",
        )
        subtree, pattern, revisions = (config.get(name, "") for name in _LAYOUT)
        base, layout = base or config.get("base", ""), (subtree, pattern, listed(revisions))
    saved = open_for(model, source, warn_in_python, *layout)
    trajectory = with_base(saved, model, base, warn_in_python, index.stamps)
    inherited = remembered_settings(folder, scaled_settings(model, task))
    selection = select(task, signals, settings, model, inherited).into(folder)
    study, caveats = study_of(model, task, 0, selection.signals, trajectory)
    return Experiment(
        folder=folder,
        study=study,
        schedule=Schedule(),
        selection=selection,
        thresholds=parse_stages(config.get("stages", "")),
        recipe=OptimiserConfig(),
        checkpoints=trajectory,
        caveats=caveats,
        described={name: config[name] for name in OF_CHECKPOINTS if name in config},
    )
