"""The replay loop: run signals over a trajectory, computing only what is missing."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from trace_analysis.progress import progress_bar
from trace_analysis.replay import identity, lineage
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints
from trace_analysis.replay.fitting import announce, fitting_job
from trace_analysis.replay.job import Job, Place
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import Selection
from trace_analysis.signals.registry import BUILT_IN, is_ours
from trace_analysis.signals.signal import Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Result
from trace_jax import Trajectory, devices, trees
from trace_jax.errors import TraceError, require
from trace_jax.models.model import Variables

_MAX_WORKERS = 4
_COPIES_IN_A_JOB = 64  # of the parameters, in the hungriest signal


def _workers(study: Study) -> int:
    """XLA seldom fills a CPU's cores from one small computation, so several run side by side."""
    if jax.default_backend() != "cpu":
        return 1
    room = 4 * devices.memory_budget() // (_COPIES_IN_A_JOB * 4 * trees.count(study.like))
    return max(1, min(devices.cores(), _MAX_WORKERS, room))


def _full_jobs(
    jobs: list[Job], checkpoints: Checkpoints, bar: Any, queued: Callable[[Job], None]
) -> Iterator[Job]:
    """Load each checkpoint that some signal lacks, once, and yield each job as its chunk fills.

    `queued` hears of every job that takes a checkpoint, before any is yielded for it.
    """
    for step in checkpoints.steps:
        try:
            done = checkpoints.unchanged(step) and not any(job.lacks(step) for job in jobs)
            variables = None if done else checkpoints.load(step)
        except TraceError:  # such as a failed download; what came before it is still measured
            yield from (job for job in jobs if job.waiting)
            raise
        full = []
        for job in list(jobs):
            if variables is None or not job.lacks(step):
                bar.update()
                continue
            try:
                full += [job] * job.enqueue(step, variables)
                queued(job)
            except Unavailable as reason:
                jobs.remove(job)
                checkpoints.journal.note_skip(job.signal.name, str(reason))
                bar.total -= len(checkpoints.steps)
        yield from full
    yield from (job for job in jobs if job.waiting)


def _measure(jobs: list[Job], checkpoints: Checkpoints, study: Study) -> None:
    """Workers measure while this thread loads. Only a few chunks are ever held in memory."""
    running: dict[concurrent.futures.Future[list[Result]], tuple[Job, list[Place]]] = {}

    # The next checkpoint of a large model would take memory that no plan has counted.
    workers, is_large = _workers(study), trees.size_in_bytes(study.like) > devices.HOST_BUDGET_BYTES
    wide = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def in_this_precision(meter: Meter, snapshots: list[Variables]) -> list[Result]:
        with jax.enable_x64(wide):  # a `with jax.enable_x64()` holds only for the caller's thread
            return meter.results(snapshots)

    def collect(leave: int) -> None:
        while len(running) > leave:
            finished, _ = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
            for future in finished:
                job, places = running.pop(future)
                with job.attempt():
                    results = future.result()
                for place, result in zip(places, results, strict=True):
                    job.store(place, result)
                bar.update(len(places))

    pool, compiling = concurrent.futures.ThreadPoolExecutor(workers), set[Job]()

    def compiled(meter: Meter, example: Variables) -> list[Result]:
        with jax.enable_x64(wide):
            meter.program_for(example)
        return []

    def compile_early(job: Job) -> None:
        """Otherwise a worker would wait for another's compilation, while more remain to be done."""
        if job not in compiling and is_ours(job.signal) and job.signal.jit:
            compiling.add(job)
            example = next(iter(job.waiting.values()))
            running[pool.submit(compiled, job.meter, example)] = job, []  # type: ignore[arg-type]

    try:
        with progress_bar("replay", len(jobs) * len(checkpoints.steps), "result") as bar:
            for job in _full_jobs(jobs, checkpoints, bar, compile_early):
                assert job.meter is not None
                if not is_ours(job.signal):
                    # A user's code may not be safe beside itself: batched LAPACK, for one, is not.
                    collect(leave=0)
                chunk, job.waiting = job.waiting, {}
                running[pool.submit(in_this_precision, job.meter, list(chunk.values()))] = (
                    job,
                    list(chunk),
                )
                collect(leave=workers - is_large)
            collect(leave=0)
    except TraceError:
        collect(leave=0)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def begin(
    folder: RunFolder,
    study: Study,
    trajectory: Trajectory,
    warn: lineage.Warn,
    continues: bool | None = None,
) -> Checkpoints:
    """Make sure that the folder is about this trajectory and model. Workers take turns here."""
    with folder.claiming():
        checkpoints = Checkpoints(trajectory, journal := Journal(folder))
        if folder.manifest().trained_here:
            lineage.check_own(checkpoints, study.like)
        else:
            lineage.take_up(checkpoints, continues, warn)
        journal.note_model(identity.identify_model(journal, study, trajectory))
    return checkpoints


def _replay_once(checkpoints: Checkpoints, study: Study, selection: Selection) -> None:
    jobs = []
    for signal in selection.signals:
        try:
            jobs.append(job := fitting_job(signal, selection.settings, study, checkpoints))
        except Unavailable as reason:
            checkpoints.journal.note_skip(signal.name, str(reason))
        else:
            job.begin()
            announce(job, study, checkpoints)
    _measure(jobs, checkpoints, study)
    for job in jobs:
        job.finish()
    if any(step in checkpoints.journal.index.damaged for job in jobs for step in job.anchors):
        raise AnchorLost


def replay(checkpoints: Checkpoints, study: Study, selection: Selection) -> None:
    """Bring the signals' results up to date. Other replays and a trainer may be at work too."""
    journal, signals, skipped = checkpoints.journal, selection.signals, selection.skipped
    for step in journal.index.damaged.keys() - set(checkpoints.steps):
        journal.note_damage(step, "")
    # Your own signals are not remembered by name, so nothing else would ever clear their notes.
    for name in [*(name for name in journal.index.skips if name not in BUILT_IN), *skipped]:
        journal.note_skip(name, skipped.get(name, ""))
    journal.note_signals([signal.name for signal in signals])
    while True:
        with contextlib.suppress(AnchorLost):
            _replay_once(checkpoints, study, selection)
            break
    damaged = journal.index.damaged
    require(
        len(damaged) < len(checkpoints.steps),
        f"No checkpoint can be read. {next(iter(damaged.values()), '')}",
    )
