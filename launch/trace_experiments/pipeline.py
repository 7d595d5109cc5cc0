"""The stages of a run: train, replay, report."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from trace_analysis.replay.live import LiveSignals
from trace_analysis.replay.loop import replay
from trace_analysis.report import write_report
from trace_analysis.signals.signal import Signal
from trace_analysis.store.index import Index
from trace_experiments import driver
from trace_experiments.cadence import cadence_of
from trace_experiments.experiment import Experiment
from trace_experiments.recorder import Job, adam_of
from trace_experiments.states import StateStore
from trace_jax import Trajectory
from trace_jax.checkpoints import files
from trace_jax.checkpoints.matching import find_second_moment
from trace_jax.checkpoints.trajectory import AdamState, open_expecting, open_for
from trace_jax.training.loop import Diverged, Trainer
from trace_jax.training.optimiser import initial_state
from trace_launch.console import say, warn


def trainer_for(experiment: Experiment) -> Trainer:
    study = experiment.study
    return Trainer(study.model, study.task.splits["train"], experiment.config.training)


def job_for(experiment: Experiment) -> Job:
    run = experiment.config.run
    return Job(
        experiment.folder,
        StateStore(experiment.folder, initial_state(experiment.initial_variables())),
        run.seed,
        cadence_of(run, experiment.epoch_steps),
        experiment.stages,
        run.stop_early,
        experiment.epoch_steps if run.time_unit == "epoch" else 1,
    )


def train(experiments: Sequence[Experiment]) -> dict[Experiment, Diverged]:
    """Train runs that differ only in their seed, together. Returns those that diverged."""
    first = experiments[0]
    with contextlib.ExitStack() as locks:
        for experiment in experiments if driver.is_writer() else ():
            locks.enter_context(experiment.folder.writing("training"))
            experiment.claim_folder()
        if first.config.run.checkpoints:
            return {}
        jobs = {job_for(experiment): experiment for experiment in experiments}
        live = LiveSignals(first.study, first.stage_signals(first.stages))
        failed = driver.train_jobs(trainer_for(first), list(jobs), live, "train")
    return {jobs[job]: error for job, error in failed.items()}


def trajectory_of(experiment: Experiment) -> Trajectory:
    run, folder = experiment.config.run, experiment.folder
    if run.checkpoints:
        return open_for(experiment.study.model, run.checkpoints, run.subtree)
    expected, like = folder.progress().get("checkpoints", ()), experiment.study.like
    saved = open_expecting(folder.path / "checkpoints", expected, like)

    def adam(step: int) -> AdamState | None:
        if not (path := folder.path / "states" / str(step)).exists():
            return None
        try:
            moment = find_second_moment(files.read_tree(path), like["params"])
        except files.DamagedCheckpoint as error:
            warn(f"{error}. Adam's sharpness is undefined there.")
            return None
        return adam_of(experiment.config.training, step, moment)

    return dataclasses.replace(saved, optimiser_state=adam)


def measure(
    experiment: Experiment, *, wait: bool = False, signals: Sequence[Signal] | None = None
) -> Index:
    """Replay the experiment's signals, or `signals`, and say what was damaged or skipped."""
    signals, skipped = (
        experiment.signals(experiment.signal_names) if signals is None else (signals, {})
    )
    folder = experiment.folder
    with folder.writing("replay", wait=wait):
        if experiment.caveats:
            dataclasses.replace(Index.read(folder), caveats=list(experiment.caveats)).write(folder)
        index = replay(folder, experiment.study, trajectory_of(experiment), signals, skipped)
    for name, reason in index.skipped.items():
        if name in skipped or name in {signal.name for signal in signals}:
            say(f"Skipped {name}: {reason}.")
    for message in (*index.damaged.values(), *index.warnings()):
        warn(message)
    return index


def replay_and_report(experiment: Experiment) -> tuple[Path, bool]:
    """Returns the report, and whether every checkpoint was sound."""
    index = measure(experiment, wait=True)
    return write_report(experiment.folder), not index.damaged
