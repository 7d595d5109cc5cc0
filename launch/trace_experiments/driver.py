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
from trace_jax.errors import Diverged
from trace_jax.training.loop import Lane, Reached, Trainer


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
    latest: dict[Job, Reached],
    recorders: Mapping[Job, Recorder],
    host: Host,
    label: str,
    width: int,
) -> dict[Job, Diverged]:
    """Train jobs that are at the same step. `latest` has the last good state of each unfinished."""
    jobs, diverged = list(latest), {}
    lanes = [Lane(latest[job].state, job.seed, tuple(job.states.frozen or ())) for job in jobs]
    lanes += lanes[-1:] * (width - len(lanes))
    start, cadence = latest[jobs[0]].step, jobs[0].cadence
    with (
        host.stop_requests() as received,
        progress_bar(label, cadence.last, "step", start) as bar,
    ):
        for results in trainer.train(lanes, cadence.stops(start, trainer.stream.dispatch_steps)):
            leaving = _largest_of_hosts(max(received, default=0))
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
                if _largest_of_hosts(finished):
                    del latest[job]
            bar.update(results[0].step - bar.n)
            if leaving or not latest:
                received[:] = [leaving] if leaving else received
                break
    return diverged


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
    starts = {job: int(state.step) for job, state in states.items()}
    diverged: dict[Job, Diverged] = {}
    with contextlib.ExitStack() as stack:
        recorders = {}
        for job in jobs if is_writer() else ():
            recorders[job] = Recorder(job, live, experiment, starts[job])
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
