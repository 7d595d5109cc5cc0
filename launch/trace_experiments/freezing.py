"""Forks of a finished run, each with one layer frozen from some time on."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trace_analysis.findings.stages import PATIENCE, Stage, parse_stages
from trace_analysis.replay.live import LiveSignals
from trace_analysis.store.export import write_csv
from trace_analysis.store.files import write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index
from trace_analysis.store.stored_run import Run
from trace_experiments import driver, pipeline
from trace_experiments.cadence import Cadence
from trace_experiments.experiment import Experiment
from trace_experiments.recorder import Job
from trace_experiments.states import StateStore
from trace_jax import TraceError
from trace_jax.errors import require
from trace_jax.settings import Settings, setting
from trace_jax.training.loop import Lane, Trainer, layer_names, trainable_mask
from trace_jax.training.optimiser import TrainState
from trace_launch.config import listed
from trace_launch.console import warn

_DEFAULT_TIMES, _TOLERANCE_EPOCHS = 5, 10


@dataclasses.dataclass(frozen=True)
class FreezeConfig(Settings):
    """Times are in the run's unit: epochs for Alchemy, else steps."""

    at: str = setting(
        "", "Times to freeze at: 5,20,40 or start:stop:stride. Default: 5 across the stages."
    )
    frozen: str = setting(
        "",
        "Layers to freeze, one to a fork; 'none' repeats the control. Default: all but the head.",
    )
    stages: str = setting(
        "", "Thresholds to time in place of the run's own; the first is the anchor."
    )
    tolerance: float = setting(
        0.0, "A delay that does not count. 0 is 10 epochs, or one checkpoint interval.", least=0
    )
    max_delay: int = setting(
        0, "End a fork this long after the control's last stage; 0 is the run's budget.", least=0
    )


def _times(text: str) -> list[int]:
    times: set[int] = set()
    for item in listed(text):
        if (parts := re.fullmatch(r"(\d+)(?::(\d+):([1-9]\d*))?", item)) is None:
            raise TraceError(f"--at holds {item!r}. Give whole numbers, or start:stop:stride.")
        times |= {*range(int(parts[1]), int(parts[2] or parts[1]) + 1, int(parts[3] or 1))}
    return sorted(times)


def _fork_steps(
    settings: FreezeConfig, completions: Sequence[int], unit: int, end: int
) -> list[int]:
    if settings.at:
        times = _times(settings.at)
        require(
            times and times[-1] * unit <= end,
            f"--at must lie within the control, which ended at {end // unit}.",
        )
    else:
        first = min(completions) if min(completions) < max(completions) else 0
        spread = np.linspace(first, max(completions), _DEFAULT_TIMES, endpoint=False)
        times = sorted({int(step // unit) for step in spread})
    return [time * unit for time in times]


def _completions(experiment: Experiment, stages: Sequence[Stage], control: Job) -> dict[Stage, int]:
    """When the control completed each stage that it did."""
    pipeline.measure(experiment, signals=experiment.stage_signals(stages))
    run = Run.read(experiment.folder)
    completions = {}
    for stage in stages:
        if (step := stage.completion(run.metrics, control.stage_unit)) is not None:
            completions[stage] = step
    require(
        completions,
        "The control completed no stage, so no delay can be measured. Train it longer, or "
        "give other --stages.",
    )
    for stage in stages:
        if stage not in completions:
            warn(f"The control never completed {stage.name}, so it is left out.")
    return completions


def _fork_cadence(
    experiment: Experiment, control: Job, stages: Sequence[Stage], last: int
) -> Cadence:
    """A fork is measured on the control's grid, or its delays would come from the grids."""
    measured_live = {stage.signal in {s.signal for s in experiment.stages} for stage in stages}
    require(
        len(measured_live) == 1 or control.cadence.measured == control.cadence.checkpoints,
        "These stages were measured at different cadences in the control. Freeze for one "
        "signal at a time.",
    )
    return Cadence(
        last, control.cadence.measured if all(measured_live) else control.cadence.checkpoints
    )


def _claim_fork(parent: Run, layer: str, step: int, stages: Sequence[Stage]) -> RunFolder:
    folder = RunFolder(parent.folder.path / "forks" / f"{layer.replace('/', '.')}@{step}")
    manifest = parent.manifest | {
        "parent": "../..",
        "fork_step": step,
        "frozen": layer,
        "stages": [list(s) for s in stages],
    }
    if not folder.exists:
        write_json(folder.path / "run.json", manifest)
    return folder


def _check_design(folder: RunFolder, stages: Sequence[Stage]) -> None:
    for fork in folder.path.glob("forks/*/run.json"):
        old = [Stage(*fields) for fields in RunFolder(fork.parent).manifest()["stages"]]
        require(
            old == list(stages),
            f"{folder.path / 'forks'} times the stages {[s.name for s in old]}, not "
            f"{[s.name for s in stages]}. "
            "Nothing was changed. Give the same --stages, or move that folder away.",
        )


def _state_at(trainer: Trainer, control: Job, step: int) -> TrainState:
    """From the nearest kept state, trained on exactly as the control was."""
    return next(trainer.train([Lane(control.states.newest(step), control.seed)], [step]))[0]


class _Design(NamedTuple):
    stages: list[Stage]
    steps: list[int]  # at which to fork
    cadence: Cadence
    tolerance: float  # in steps


def _design(
    experiment: Experiment, settings: FreezeConfig, control: Job, completions: dict[Stage, int]
) -> _Design:
    run, unit, stages = experiment.config.run, control.stage_unit, list(completions)
    end = experiment.folder.progress()["step"]
    steps = _fork_steps(settings, list(completions.values()), unit, end)
    interval, last = unit * (run.measure_every or run.checkpoint_every), control.cadence.last
    if settings.max_delay:
        wait = settings.max_delay * unit + (PATIENCE - 1) * interval
        last = min(last, max(*completions.values(), *steps) + wait)
    tolerance = settings.tolerance * unit or (_TOLERANCE_EPOCHS * unit if unit > 1 else interval)
    return _Design(stages, steps, _fork_cadence(experiment, control, stages, last), tolerance)


def _train_forks(
    experiment: Experiment, control: Job, design: _Design, layers: Sequence[str], together: int
) -> None:
    run, stages, unit = Run.read(experiment.folder), design.stages, control.stage_unit
    trainer = pipeline.trainer_for(experiment)
    live = LiveSignals(experiment.study, experiment.stage_signals(stages))
    history = list(run.index.rows(run.folder))
    for step in design.steps:
        base, jobs = _state_at(trainer, control, step), []
        inherited = [entry for entry in history if entry[0] <= step]
        for layer in layers:
            fork = _claim_fork(run, layer, step, stages)
            states = StateStore(fork, base, () if layer == "none" else (layer,))
            jobs.append(
                Job(fork, states, control.seed, design.cadence, stages, True, unit, inherited)
            )
        for start in range(0, len(jobs), together):
            group = jobs[start : start + together]
            label = f"freeze {', '.join(layers[start : start + together])} at {step // unit}"
            for job, error in driver.train_jobs(trainer, group, live, label).items():
                warn(f"{job.folder.path.name} diverged at step {error.step}, so it is censored.")
            for job in group:
                write_csv(job.folder, Index.read(job.folder))


def freeze(experiment: Experiment, settings: FreezeConfig, together: int) -> None:
    require(not experiment.config.run.checkpoints, "Freezing needs a run that trace-jax trained.")
    folder, control = experiment.folder, pipeline.job_for(experiment)
    require(control.finished, f"{folder.path} has not finished training. Finish it first.")
    stages = parse_stages(settings.stages)
    experiment.check_stages(stages)
    stages = stages or experiment.stages
    require(
        stages,
        "This run has no stages. Give some, as in --stages='performance/token_accuracy>=0.9'.",
    )
    params = control.states.base.variables["params"]
    layers = listed(settings.frozen) or [name for name in layer_names(params) if name != "head"]
    trainable_mask(params, [layer for layer in layers if layer != "none"])
    with folder.writing("training"):
        design = _design(experiment, settings, control, _completions(experiment, stages, control))
        _check_design(folder, design.stages)
        stored = {"stages": design.stages, "tolerance": design.tolerance}
        write_json(folder.path / "forks" / "design.json", stored)
        _train_forks(experiment, control, design, layers, together)
