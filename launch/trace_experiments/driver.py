"""Taking jobs through the training loop: resuming, recording, stopping, on one host or several."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from trace_analysis.progress import progress_bar
from trace_analysis.replay.live import LiveSignals
from trace_experiments.experiment import Experiment
from trace_experiments.host import Host
from trace_experiments.recorder import Job, Recorder
from trace_jax.training.loop import Diverged, Lane, Trainer
from trace_jax.training.updates import TrainState


def is_writer() -> bool:
    """Every host trains, and the first alone reads and writes the run folder."""
    return jax.process_index() == 0


def _from_writer(value: Any) -> Any:
    if jax.process_count() == 1:
        return value
    return jax.device_get(multihost_utils.broadcast_one_to_all(value))


def _largest_of_hosts(number: int) -> int:
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def _advance(
    trainer: Trainer,
    states: dict[Job, TrainState],
    recorders: Mapping[Job, Recorder],
    host: Host,
    label: str,
    width: int,
) -> None:
    """Train jobs that are at the same step. `states` keeps the latest of each unfinished one."""
    jobs = list(states)
    lanes = [Lane(states[job], job.seed, tuple(job.states.frozen or ())) for job in jobs]
    lanes += lanes[-1:] * (width - len(lanes))
    start, cadence = int(lanes[0].state.step), jobs[0].cadence
    with (
        host.stop_requests() as received,
        progress_bar(label, cadence.last, "step", start) as bar,
    ):
        for results in trainer.train(lanes, cadence.stops(start, trainer.dispatch_steps)):
            leaving = _largest_of_hosts(max(received, default=0))
            for job, state in zip(jobs, results, strict=False):
                # A finished lane runs on unrecorded: dropping it would mean compiling again.
                if job in states:
                    states[job] = state
                    finished = is_writer() and recorders[job].record(state, leaving=bool(leaving))
                    if _largest_of_hosts(finished):
                        del states[job]
            bar.update(int(results[0].step) - bar.n)
            if leaving or not states:
                received[:] = [leaving] if leaving else received
                return


def train_jobs(
    trainer: Trainer,
    jobs: Sequence[Job],
    live: LiveSignals,
    experiment: Experiment,
    label: str,
    width: int = 0,
) -> dict[Job, Diverged]:
    """Finish `jobs`, which share a cadence, as one program. Returns those that diverged.

    A program rounds differently for each number of lanes. `width` fixes that number, by running
    spare copies of the last job.
    """
    jobs = [job for job in jobs if not _largest_of_hosts(is_writer() and job.finished)]
    states = {
        job: _from_writer(job.states.newest(job.resume_by) if is_writer() else job.states.base)
        for job in jobs
    }
    diverged: dict[Job, Diverged] = {}
    with contextlib.ExitStack() as stack:
        recorders = {}
        for job in jobs if is_writer() else ():
            recorders[job] = Recorder(job, live, experiment.recipe, int(states[job].step))
            stack.callback(recorders[job].close)
        while states:
            step = min(int(state.step) for state in states.values())
            level = {job: states.pop(job) for job in list(states) if int(states[job].step) == step}
            order = list(level)
            try:
                _advance(trainer, level, recorders, experiment.host, label, width)
            except KeyboardInterrupt:  # in a library, where no handler puts it off until a save
                for job in level if is_writer() else ():
                    recorders[job].abandon(level[job], diverged=False)
                raise
            except Diverged as error:
                job = order[error.lane]
                if job in level:
                    diverged[job], last_good = error, level.pop(job)
                    if is_writer():
                        recorders[job].abandon(last_good, diverged=True)
                states |= level
    return diverged
