"""Training an experiment and measuring it: resuming, stopping, on one host or several."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trace_analysis.analysing import skip_messages
from trace_analysis.replay import run as replay
from trace_analysis.replay.meter import Meters
from trace_analysis.replay.run import LiveSignals
from trace_analysis.selection import Selection
from trace_analysis.shards import ALONE, Shard
from trace_analysis.store.journal import Journal
from trace_analysis.store.schemas import Declaration
from trace_analysis.store.stored_run import StoredRun
from trace_analysis.store.weights import has_checkpoints, own_checkpoints, state_steps
from trace_data.progress import progress_bar
from trace_experiments import hosts
from trace_experiments.experiment import Experiment, Host, initial_variables
from trace_experiments.hosts import is_writer
from trace_experiments.manifest import check_training, claim, model_program, remember_checkpoints
from trace_experiments.recording import Job, Recorder, StateStore, optimiser_state_at
from trace_experiments.releases import (
    check_methods,
    check_saved_weights,
    note_methods,
    warn_of_rounding,
)
from trace_jax import Trajectory, devices
from trace_jax.errors import DamagedCheckpoint, Diverged, require
from trace_jax.models.model import is_built_in
from trace_jax.training.loop import Lane, Reached, Trainer


def _advance(
    trainer: Trainer,
    latest: dict[Job, Reached],
    recorders: Mapping[Job, Recorder],
    host: Host,
    label: str,
    width: int,
) -> dict[Job, Diverged]:
    """Train jobs that are at the same step. `latest` has the last good state of each unfinished."""
    jobs, diverged = list(latest), {}
    lanes = [Lane(latest[job].state, job.seed, job.intervention) for job in jobs]
    lanes += lanes[-1:] * (width - len(lanes))
    start, cadence = latest[jobs[0]].step, jobs[0].cadence
    with (
        host.stop_requests() as received,
        progress_bar(label, cadence.last, "step", start) as bar,
    ):
        for results in trainer.train(lanes, cadence.stops(start, trainer.stream.dispatch_steps)):
            leaving = hosts.largest(max(received, default=0))
            for job, reached in zip(jobs, results, strict=False):
                # A lane that has ended runs on unrecorded: dropping it would mean compiling again.
                if job not in latest:
                    continue
                if reached.diverged_at is not None:
                    diverged[job], last_good = Diverged(reached.diverged_at), latest.pop(job)
                    if is_writer():
                        recorders[job].abandon(last_good, diverged=True)
                    continue
                latest[job] = reached
                finished = is_writer() and recorders[job].record(reached, leaving=bool(leaving))
                if hosts.largest(finished):
                    del latest[job]
            bar.update(results[0].step - bar.n)
            if leaving or not latest:
                received[:] = [leaving] if leaving else received
                break
    return diverged


def train_jobs(
    trainer: Trainer,
    jobs: Sequence[Job],
    experiment: Experiment,
    label: str,
    width: int = 0,
) -> dict[Job, Diverged]:
    """Finish `jobs`, which share a cadence, as one program. Returns those that diverged.

    A program rounds differently for each number of lanes. `width` fixes that number, by running
    spare copies of the last job.
    """
    jobs = [job for job in jobs if not hosts.largest(is_writer() and job.finished)]
    states = {
        job: hosts.from_writer(job.states.newest(job.resume_by) if is_writer() else job.states.base)
        for job in jobs
    }
    starts = {job: int(state.step) for job, state in states.items()}
    diverged: dict[Job, Diverged] = {}
    with contextlib.ExitStack() as stack:
        recorders = {}
        for job in jobs if is_writer() else ():
            recorders[job] = Recorder(job, experiment, starts[job])
            stack.callback(recorders[job].close)
        for step in sorted(set(starts.values())):
            level = {job: Reached(step, states.pop(job)) for job in jobs if starts[job] == step}
            try:
                diverged |= _advance(trainer, level, recorders, experiment.host, label, width)
            except KeyboardInterrupt:  # in a library, where no handler puts it off until a save
                for job in level if is_writer() else ():
                    recorders[job].abandon(level[job], diverged=False)
                raise
    return diverged


def can_repeat(experiment: Experiment) -> bool:
    """XLA has no repeatable GPU kernel for the gradient of max pooling."""
    if not devices.current_hardware().repeatable or is_built_in(experiment.study.model):
        return True
    operations = model_program(experiment.study, experiment.shapes).traced.operations
    return "select_and_scatter_add" not in operations


def trainer_for(experiment: Experiment, repeatable: bool) -> Trainer:
    study, schedule = experiment.study, experiment.schedule
    return Trainer(
        study.model,
        study.task.splits["train"],
        experiment.updater,
        schedule.batch_size,
        share_support=schedule.share_support,
        repeatable=repeatable,
        whole=bool(experiment.statistics),
    )


def trajectory_of(experiment: Experiment) -> Trajectory:
    if experiment.checkpoints is not None:
        return experiment.checkpoints
    folder, like = experiment.folder, experiment.study.like
    check_saved_weights(experiment)

    def adam(step: int) -> Any:
        if step not in state_steps(folder):
            return None
        try:
            state = optimiser_state_at(experiment, step)
        except DamagedCheckpoint as error:
            experiment.host.warn(f"{error}. Adam's sharpness is undefined there.")
            return None
        return experiment.adam_in(step, state)

    # A user's variables may be widened or thinned out as they are loaded.
    own = own_checkpoints(folder, like, as_saved=is_built_in(experiment.study.model))
    return dataclasses.replace(own, optimiser_state=adam)


def job_for(experiment: Experiment, live: LiveSignals) -> Job:
    folder, schedule = experiment.folder, experiment.schedule
    start = experiment.updater.initial_state(
        initial_variables(experiment.study.model, schedule.seed)
    )

    def declare(journal: Journal) -> dict[str, Declaration]:
        if has_checkpoints(folder):
            return live.declarations(journal, trajectory_of(experiment))
        return live.declarations(journal, Trajectory([], lambda step: {}))

    return Job(
        folder=folder,
        states=StateStore(folder, start, experiment.host.warn),
        seed=schedule.seed,
        cadence=experiment.cadence,
        stages=experiment.stages,
        stop_early=schedule.stop_early,
        live=live,
        declare=declare,
        resume_by=schedule.steps,
    )


def train(
    experiments: Sequence[Experiment], meters: Meters | None = None, among: int = 0
) -> dict[Experiment, Diverged]:
    """Train runs that differ only in their seed, together. Returns those that diverged.

    Meanwhile, `meters` compiles the signals of the replay that is to follow. Where bits can repeat,
    the program has room for the `among` runs that began together, even if some have finished.
    """
    first, study = experiments[0], experiments[0].study
    for experiment in experiments:
        check_training(experiment)
    if first.checkpoints is not None:
        for experiment in experiments:
            claim(experiment)
        return {}
    for experiment in experiments:
        check_methods(experiment)
    repeatable = first.schedule.repeatable
    require(
        not repeatable or can_repeat(first),
        "A model with max pooling cannot be trained repeatably on a GPU. Leave out `repeatable`.",
    )
    trainer = trainer_for(first, repeatable)
    live = LiveSignals(study, first.selection.for_stages(study.task, first.stages), repeatable)
    with contextlib.ExitStack() as locks:
        for experiment in experiments if is_writer() else ():
            locks.enter_context(experiment.folder.training())
            claim(experiment)
            note_methods(experiment)
        jobs = {job_for(experiment, live): experiment for experiment in experiments}
        for job, experiment in jobs.items():
            if is_writer() and not job.finished:
                warn_of_rounding(experiment)
        if meters and is_writer() and not all(job.finished for job in jobs):
            # Measured during training, these have little left to replay.
            later = [s for s in first.selection.signals if s.name not in live.meters]
            meters.compile_ahead(later, len(first.cadence.checkpoints))
        width = among if repeatable or devices.current_hardware().is_host else 0
        failed = train_jobs(trainer, list(jobs), first, "train", width)
    return {jobs[job]: error for job, error in failed.items()}


def measure(
    experiment: Experiment,
    selection: Selection | None = None,
    *,
    shard: Shard = ALONE,
    meters: Meters | None = None,
    continues: bool | None = None,
    minutes: float | None = None,
    report: Callable[[], object] | None = None,
) -> StoredRun:
    """Replay the experiment's signals, or `selection`. See `replay.measure` for the rest."""
    selection, host = selection or experiment.selection, experiment.host
    if experiment.study.task.skills:  # a replay may have been given others
        experiment.folder.keep_task(experiment.study.task)
    # A folder that `analyse` made has no config to hold the stages.
    unrecorded = experiment.thresholds and not experiment.folder.manifest().config
    run = replay.measure(
        experiment.folder,
        experiment.study,
        trajectory_of(experiment),
        selection,
        host.warn,
        caveats=experiment.caveats,
        stages=[stage.name for stage in experiment.thresholds] if unrecorded else None,
        continues=continues,
        shard=shard,
        meters=meters,
        accepted=lambda: remember_checkpoints(experiment),
        minutes=minutes,
        report=report,
    )
    for message in skip_messages(run):
        host.skipped(message)
    return run


def train_and_measure(experiment: Experiment, **how: Any) -> StoredRun | None:
    """None on a host that does not write the folder. `how` is for `measure`."""
    with Meters(experiment.study) as meters:
        for error in train([experiment], meters).values():
            raise error
        if not is_writer():
            return None
        return measure(experiment, meters=meters, **how)
