"""The threads of a replay: some read checkpoints, some measure, and the caller's stores."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trace_analysis.progress import progress_bar
from trace_analysis.replay.checkpoints import Checkpoints, Read
from trace_analysis.replay.forward import Shared
from trace_analysis.replay.job import Job, Place
from trace_analysis.replay.meters import Meters, in_this_precision
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.metrics import Result
from trace_jax import devices, hardware, trees
from trace_jax.errors import TraceError
from trace_jax.models.model import Variables

_MOST_THREADS = 4
_COPIES_IN_A_JOB = 64  # of the parameters, in the hungriest signal


def _threads(study: Study) -> int:
    """As many as the cores and the memory allow. XLA seldom fills a CPU from one small program."""
    room = 4 * devices.memory_budget() // (_COPIES_IN_A_JOB * 4 * trees.count(study.like))
    return max(1, min(devices.cores(), _MOST_THREADS, room))


@contextlib.contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _loaded(
    jobs: list[Job], checkpoints: Checkpoints, ahead: int
) -> Generator[tuple[int, Variables | None], None, None]:
    """Each step, with its variables if some signal lacks it. New ones are read `ahead` of time."""
    steps, begun = checkpoints.share, dict[int, Future[Read] | None]()
    with _pool(max(1, ahead)) as readers:
        for place, step in enumerate(steps):
            for coming in (s for s in steps[place + 1 : place + 1 + ahead] if s not in begun):
                is_new = not checkpoints.unchanged(coming)
                begun[coming] = readers.submit(checkpoints.read, coming) if is_new else None
            done = checkpoints.unchanged(step) and not any(job.lacks(step) for job in jobs)
            reading = begun.pop(step, None)
            yield step, None if done else checkpoints.load(step, reading)


def _full_jobs(
    jobs: list[Job], checkpoints: Checkpoints, ahead: int, bar: Any, queued: Callable[[Job], None]
) -> Iterator[Job]:
    """Load each checkpoint that some signal lacks, once, and yield each job as its chunk fills.

    `queued` hears of every job that takes a checkpoint, before any is yielded for it.
    """
    loaded = _loaded(jobs, checkpoints, ahead)
    for _ in checkpoints.share:
        try:
            step, variables = next(loaded)
        except TraceError:  # such as a failed download; what came before it is still measured
            yield from (job for job in jobs if job.waiting)
            raise
        full, shared = [], Shared()
        for job in list(jobs):
            if variables is None or not job.lacks(step):
                bar.update()
                continue
            try:
                full += [job] * job.enqueue(step, variables, shared)
                queued(job)
            except Unavailable as reason:
                jobs.remove(job)
                checkpoints.journal.note_skip(job.signal.name, str(reason))
                bar.total -= len(checkpoints.share)
        yield from full
    loaded.close()
    yield from (job for job in jobs if job.waiting)


def run_jobs(jobs: list[Job], checkpoints: Checkpoints, study: Study, meters: Meters) -> None:
    """Only a few chunks are ever held in memory."""
    running: dict[Future[list[Result]], tuple[Job, list[Place]]] = {}
    compiling, threads, is_host = set[Job](), _threads(study), hardware.current().is_host
    # An accelerator takes one chunk at a time, and must find the next one loaded.
    queue = threads if is_host else max(1, 2 * len(jobs))
    # A user's loader may not be safe beside itself.
    ahead = threads * checkpoints.journal.folder.manifest().trained_here
    # The next checkpoint of a large model would take memory that no plan has counted.
    if trees.size_in_bytes(study.like) > devices.HOST_BUDGET_BYTES:
        queue = ahead = 0

    def collect(leave: int) -> None:
        """Store what is finished, and wait until no more than `leave` chunks are not."""
        while (finished := [f for f in running if f.done()]) or len(running) > leave:
            for future in finished:
                job, places = running.pop(future)
                with job.attempt():
                    results = future.result()
                for place, result in zip(places, results, strict=True):
                    job.store(place, result)
                bar.update(len(places))
            if len(running) > leave:
                concurrent.futures.wait(running, return_when="FIRST_COMPLETED")

    def compile_early(job: Job) -> None:
        """Otherwise a worker would wait for another's compilation, while more remain to be done."""
        if job not in compiling and job.meter:
            compiling.add(job)
            meters.compile_soon(job.meter, next(iter(job.waiting.values()))[0])

    with (
        _pool(threads) as on_host,
        _pool(1) as on_accelerator,
        progress_bar("replay", len(jobs) * len(checkpoints.share), "result") as bar,
    ):
        try:
            for job in _full_jobs(jobs, checkpoints, ahead, bar, compile_early):
                assert job.meter is not None
                if not is_ours(job.signal):
                    # A user's code may not be safe beside itself: batched LAPACK, for one, is not.
                    collect(leave=0)
                chunk, job.waiting = job.waiting, {}
                pool = on_accelerator if job.signal.jit and not is_host else on_host
                snapshots, shared = zip(*chunk.values(), strict=True)
                future = pool.submit(in_this_precision(job.meter.results), snapshots, shared)
                running[future] = job, list(chunk)
                collect(leave=queue)
        except TraceError:
            collect(leave=0)
            raise
        collect(leave=0)
