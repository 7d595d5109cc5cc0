"""Forks of a finished run, each with one layer frozen from some time on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.plasticity import common_steps
from trace_analysis.findings.stages import PATIENCE, Stage
from trace_analysis.replay.live import LiveSignals
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Metrics
from trace_analysis.store.schemas import FORMAT_VERSION, Declaration, Design, Progress
from trace_analysis.store.stored_run import StoredRun
from trace_experiments import driver, pipeline
from trace_experiments.claiming import check_training
from trace_experiments.experiment import Experiment
from trace_experiments.recorder import Job
from trace_experiments.schedule import Cadence
from trace_experiments.states import StateStore
from trace_jax.errors import require
from trace_jax.models.groups import layer_names, leaves_of_layer
from trace_jax.training.loop import Lane
from trace_jax.training.updates import TrainState

_DEFAULT_TIMES, _TOLERANCE_EPOCHS = 5, 10
NOTHING = "none"  # in place of a layer: a fork that repeats the control


@dataclasses.dataclass(frozen=True)
class Freezes:
    """Times are in the run's unit. What is left empty or 0 is chosen from the control."""

    at: Sequence[int] = ()
    frozen: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    tolerance: float = 0.0
    max_delay: int = 0

    def __post_init__(self) -> None:
        require(
            min(*self.at, self.tolerance, self.max_delay) >= 0,
            "The times to freeze at, the tolerance and max_delay cannot be negative.",
        )


class _Plan(NamedTuple):
    stages: list[Stage]
    steps: list[int]  # at which to fork
    cadence: Cadence
    tolerance: float  # in steps
    keys: dict[str, str]  # of the stages' signals


def _fork_steps(times: Sequence[int], completions: Sequence[int], unit: int, end: int) -> list[int]:
    require(
        max(times, default=0) * unit <= end,
        f"The times to freeze at (--at) must lie within the control, which ended at {end // unit}.",
    )
    if not times:
        first = min(completions) if min(completions) < max(completions) else 0
        spread = np.linspace(first, max(completions), _DEFAULT_TIMES, endpoint=False)
        times = [int(step // unit) for step in spread]
    return [time * unit for time in sorted(set(times))]


def _completions(
    experiment: Experiment, metrics: Metrics, stages: Sequence[Stage]
) -> dict[Stage, int]:
    """When the control completed each stage that it did."""
    grid = common_steps(metrics, stages)
    metrics = {key: series.where(np.isin(series.steps, grid)) for key, series in metrics.items()}
    times = {stage: stage.completion(metrics, experiment.unit) for stage in stages}
    completions = {stage: step for stage, step in times.items() if step is not None}
    require(
        completions,
        "The control completed no stage, so no delay can be measured. Train it longer, or give "
        "other stages.",
    )
    for stage in times.keys() - completions.keys():
        experiment.host.warn(f"The control never completed {stage.name}, so it is left out.")
    return completions


def _plan(
    experiment: Experiment, freezes: Freezes, control: StoredRun, stages: Sequence[Stage]
) -> _Plan:
    assert control.progress is not None
    schedule, unit, end = experiment.schedule, experiment.unit, control.progress.step
    completions = _completions(experiment, control.metrics, stages)
    steps = _fork_steps(freezes.at, list(completions.values()), unit, end)
    # A fork is measured at exactly the control's steps, or its delays would come from the grids.
    # Past the control's end it keeps that pace: the live one, or that of the checkpoints.
    grid = frozenset(common_steps(control.metrics, list(completions)).tolist())
    pace, interval = experiment.cadence.checkpoints, schedule.checkpoint_every * unit
    if schedule.measure_every and all(s in grid for s in experiment.cadence.measured if s <= end):
        pace, interval = experiment.cadence.measured, schedule.measure_every * unit
    last = schedule.steps
    if freezes.max_delay:
        wait = freezes.max_delay * unit + (PATIENCE - 1) * interval
        last = min(last, max(*completions.values(), *steps) + wait)
    return _Plan(
        list(completions),
        steps,
        Cadence(last, grid.union(step for step in pace if step > end)),
        freezes.tolerance * unit or (_TOLERANCE_EPOCHS * unit if unit > 1 else interval),
        {stage.signal: control.keys[stage.signal] for stage in completions},
    )


def _check_earlier_forks(
    folder: RunFolder, stages: Sequence[Stage], leaves: Mapping[str, list[str]]
) -> None:
    for manifest in (fork.manifest() for fork in folder.forks()):
        old, layer = [Stage(*fields) for fields in manifest.stages], manifest.frozen
        if old != list(stages):
            raise Changed(
                f"{folder.forks_path} times the stages {[s.name for s in old]}, not "
                f"{[s.name for s in stages]}. Nothing was changed. Give the same stages, or move "
                "that folder away."
            )
        if layer in leaves and manifest.frozen_leaves not in (None, leaves[layer]):
            raise Changed(
                f"In {folder.forks_path}, the layer {layer!r} stands for other parameters than it "
                "does in this model. Nothing was changed. Give this group another name."
            )


def _first_unmeasured(fork: RunFolder, plan: _Plan, start: int) -> int:
    """How far the fork has all the measurements that this plan asks of it."""
    stored = StoredRun(fork)
    have = [{r.step for r in stored.records(signal, key)} for signal, key in plan.keys.items()]
    due = sorted(step for step in plan.cadence.measured if step > start)
    return next((s for s in due if not all(s in steps for steps in have)), plan.cadence.last + 1)


def _fork_job(
    experiment: Experiment,
    control: StoredRun,
    plan: _Plan,
    base: TrainState,
    layer: str,
    leaves: list[str],
) -> Job:
    step = int(base.step)
    fork = control.folder.fork(layer, step)
    fork.create(
        dataclasses.replace(
            control.manifest,
            format_version=FORMAT_VERSION,
            parent="../..",
            fork_step=step,
            frozen=layer,
            frozen_leaves=leaves,
            stages=[list(stage) for stage in plan.stages],
        )
    )
    gap, stored = _first_unmeasured(fork, plan, step), StoredRun(fork)
    if (progress := stored.progress) and (
        gap <= min(progress.step, plan.cadence.last) or not stored.keys.items() >= plan.keys.items()
    ):
        # It ran under other settings. Its weights were not kept, so it must run again.
        fork.write_progress(Progress(step, "training"))

    def declare(journal: Journal) -> dict[str, Declaration]:
        assert control.index.model is not None
        journal.note_model(control.index.model)
        declarations = {signal: control.index.signals[signal] for signal in plan.keys}
        for declaration in declarations.values():
            journal.declare(declaration)
        return declarations

    return Job(
        folder=fork,
        states=StateStore(fork, base, experiment.host.warn, [layer] * (layer != NOTHING)),
        seed=experiment.schedule.seed,
        cadence=plan.cadence,
        stages=plan.stages,
        stop_early=True,
        unit=experiment.unit,
        declare=declare,
        resume_by=min(gap, plan.cadence.last),
        inherited=[measured for measured in control.rows(plan.keys) if measured.step <= step],
    )


def _train_forks(
    experiment: Experiment,
    control: StoredRun,
    plan: _Plan,
    leaves: Mapping[str, list[str]],
    together: int,
) -> None:
    study, trainer, layers = experiment.study, pipeline.trainer_for(experiment), list(leaves)
    live = LiveSignals(study, experiment.selection.for_stages(study.task, plan.stages))
    original = pipeline.job_for(experiment, live)
    for step in plan.steps:
        # From the nearest kept state, trained on exactly as the control was.
        (base,) = next(trainer.train([Lane(original.states.newest(step), original.seed)], [step]))
        for group in (
            layers[start : start + together] for start in range(0, len(layers), together)
        ):
            jobs = [
                _fork_job(experiment, control, plan, base, name, leaves[name]) for name in group
            ]
            label = f"freeze {', '.join(group)} at {step // experiment.unit}"
            for job, error in driver.train_jobs(trainer, jobs, live, experiment, label).items():
                experiment.host.warn(
                    f"{job.folder.path.name} diverged at step {error.step}, so it is censored."
                )
            for job in jobs:
                refresh_csv(job.folder)


def _leaves_to_freeze(experiment: Experiment, layers: Sequence[str]) -> dict[str, list[str]]:
    groups, params = experiment.study.model.groups, experiment.shapes["params"]
    layers = layers or [name for name in layer_names(groups, params) if name != "head"]
    return {
        layer: [] if layer == NOTHING else sorted(leaves_of_layer(groups, params, layer))
        for layer in layers
    }


def run_forks(experiment: Experiment, freezes: Freezes, together: int) -> None:
    folder, study, selection = experiment.folder, experiment.study, experiment.selection
    require(experiment.checkpoints is None, "Freezing needs a run that trace-jax trained.")
    check_training(experiment)
    progress = folder.progress()
    require(
        progress
        and progress.status == "finished"
        and (progress.stopped_early or progress.step >= experiment.schedule.steps),
        f"{folder.path} has not finished training. Finish it first.",
    )
    selection.check_stages(study, freezes.stages)
    stages = freezes.stages or experiment.stages
    require(stages, "This run has no stages. Give some, such as 'performance/token_accuracy>=0.9'.")
    leaves = _leaves_to_freeze(experiment, freezes.frozen)
    timing = dataclasses.replace(
        selection, signals=selection.for_stages(study.task, stages), skipped={}
    )
    with folder.training():
        control = pipeline.measure(experiment, timing)
        plan = _plan(experiment, freezes, control, stages)
        _check_earlier_forks(folder, plan.stages, leaves)
        folder.write_design(
            Design([list(stage) for stage in plan.stages], plan.tolerance, plan.keys)
        )
        _train_forks(experiment, control, plan, leaves, together)
