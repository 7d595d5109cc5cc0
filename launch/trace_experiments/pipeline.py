"""The parts of a run, which the library's functions and the commands put together."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from trace_analysis import analysing
from trace_analysis.replay.live import LiveSignals
from trace_analysis.selection import Selection
from trace_analysis.store import saved
from trace_analysis.store.journal import Journal
from trace_analysis.store.schemas import Declaration
from trace_analysis.store.stored_run import StoredRun
from trace_experiments import driver
from trace_experiments.claiming import check_training, claim
from trace_experiments.experiment import Experiment, initial_variables
from trace_experiments.recorder import Job, with_known_constants
from trace_experiments.states import StateStore
from trace_jax import Trajectory
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.errors import require
from trace_jax.training.loop import Diverged, Trainer

_ALL_LANES = 64


def lanes(together: int | None) -> int:
    """How many runs to train side by side. On a CPU that gains nothing."""
    require(together is None or together >= 1, "together must be at least 1.")
    return together or (1 if jax.default_backend() == "cpu" else _ALL_LANES)


def trainer_for(experiment: Experiment, by_entry: bool = False) -> Trainer:
    study, schedule = experiment.study, experiment.schedule
    return Trainer(
        study.model,
        study.task.splits["train"],
        experiment.updater,
        schedule.batch_size,
        share_support=schedule.share_support,
        by_entry=by_entry,
    )


def trajectory_of(experiment: Experiment) -> Trajectory:
    if experiment.checkpoints is not None:
        return experiment.checkpoints
    folder, like = experiment.folder, experiment.study.like

    def adam(step: int) -> Any:
        if step not in saved.state_steps(folder):
            return None
        try:
            state = saved.state_tree(saved.read_state(folder, step))
        except DamagedCheckpoint as error:
            experiment.host.warn(f"{error}. Adam's sharpness is undefined there.")
            return None
        return with_known_constants(experiment.recipe, step, state, like["params"])

    return dataclasses.replace(saved.own_checkpoints(folder, like), optimiser_state=adam)


def job_for(experiment: Experiment, live: LiveSignals) -> Job:
    folder, schedule = experiment.folder, experiment.schedule
    start = experiment.updater.initial_state(
        initial_variables(experiment.study.model, schedule.seed)
    )

    def declare(journal: Journal) -> dict[str, Declaration]:
        if saved.has_checkpoints(folder):
            return live.declarations(journal, trajectory_of(experiment))
        return live.declarations(journal, Trajectory([], lambda step: {}))

    return Job(
        folder=folder,
        states=StateStore(folder, start, experiment.host.warn),
        seed=schedule.seed,
        cadence=experiment.cadence,
        stages=experiment.stages,
        stop_early=schedule.stop_early,
        unit=experiment.unit,
        declare=declare,
        resume_by=schedule.steps,
    )


def train(experiments: Sequence[Experiment]) -> dict[Experiment, Diverged]:
    """Train runs that differ only in their seed, together. Returns those that diverged."""
    first, study = experiments[0], experiments[0].study
    for experiment in experiments:
        check_training(experiment)
    if first.checkpoints is not None:
        for experiment in experiments:
            claim(experiment)
        return {}
    trainer = trainer_for(first)
    live = LiveSignals(study, first.selection.for_stages(study.task, first.stages))
    with contextlib.ExitStack() as locks:
        for experiment in experiments if driver.is_writer() else ():
            locks.enter_context(experiment.folder.training())
            claim(experiment)
        jobs = {job_for(experiment, live): experiment for experiment in experiments}
        failed = driver.train_jobs(trainer, list(jobs), live, first, "train")
    return {jobs[job]: error for job, error in failed.items()}


def measure(experiment: Experiment, selection: Selection | None = None) -> StoredRun:
    """Replay the experiment's signals, or `selection`."""
    selection, host = selection or experiment.selection, experiment.host
    # A folder that `analyse` made has no config to hold the stages.
    unrecorded = experiment.thresholds and not experiment.folder.manifest().config
    run = analysing.measure(
        experiment.folder,
        experiment.study,
        trajectory_of(experiment),
        selection,
        host.warn,
        caveats=experiment.caveats,
        stages=[stage.name for stage in experiment.thresholds] if unrecorded else None,
    )
    for message in analysing.skip_messages(run):
        host.skipped(message)
    return run
