"""The replay loop: run signals over a trajectory, computing only what is missing."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from trace_analysis.progress import progress_bar
from trace_analysis.replay import identity, lineage
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints
from trace_analysis.replay.meter import Meter, adam_at, adam_digest, snapshot_for
from trace_analysis.signals.registry import BUILT_IN
from trace_analysis.signals.signal import Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store import format_1
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Result
from trace_jax import Trajectory, devices, trees
from trace_jax.errors import require
from trace_jax.models.model import Variables

_MAX_WORKERS = 4
_COPIES_IN_A_JOB = 64  # of the parameters, in the hungriest signal


class _Place(NamedTuple):
    """What a result is stored under, beside its signal's key."""

    step: int
    weights: str
    adam: str | None


class _Job:
    """One signal's part of a replay, with the checkpoints that wait to fill its next chunk.

    Its settings become the folder's own only with their first result. Settings that cannot be
    measured therefore leave the earlier ones standing.
    """

    def __init__(self, signal: Signal, study: Study, checkpoints: Checkpoints) -> None:
        self.signal, self._journal = signal, checkpoints.journal
        self._trajectory, self._results = checkpoints.trajectory, self._journal.results(signal.name)
        self.waiting: dict[_Place, Variables] = {}
        self.meter: Meter | None = None
        self._declared = False
        self.anchors = anchors = checkpoints.anchors(signal)
        loaders = {step: functools.partial(checkpoints.load_anchor, step) for step in anchors}
        self._study = dataclasses.replace(study, anchors=loaders)
        digests = {str(step): self._journal.index.weights[step] for step in anchors}
        self._declaration = identity.declaration_for(
            self._journal, signal, self._meter_for, self._trajectory, digests
        )
        if any(record.key == self._declaration.key for record in self._results):
            self._declare()

    def _declare(self) -> None:
        if not self._declared:
            self._journal.declare(self._declaration)
            self._declared = True

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails with no result, the settings that the run was begun with are dropped."""
        try:
            yield
        except AnchorLost:
            raise
        except Exception:
            if not self._declared:
                requested, prefix = self._journal.index.requested.items(), f"{self.signal.name}."
                self._journal.note_requested(
                    {k: v for k, v in requested if not k.startswith(prefix)}
                )
            raise

    def _meter_for(self, snapshot: Variables) -> Meter:
        with self.attempt():
            self.meter = self.meter or Meter(self.signal, self._study, snapshot)
        return self.meter

    def lacks(self, step: int) -> bool:
        record = self._results.find(self._declaration.key, step, self._journal.index.weights[step])
        if record is None:
            return True
        outdated = format_1.has_faulty_errors(self.signal.name, record)
        if not self.signal.needs_adam or (record.adam is None and not outdated):
            return outdated
        # A state that is gone since, as older ones are, leaves the result standing.
        try:
            adam = adam_at(self.signal, self._trajectory, step, self._study.like)
        except Unavailable:
            return True  # `enqueue` will meet it again, and have the signal skipped
        return adam is not None and (outdated or adam_digest(self.signal, adam) != record.adam)

    def enqueue(self, step: int, variables: Variables) -> bool:
        """Returns whether the chunk is full."""
        adam = adam_at(self.signal, self._trajectory, step, variables)
        snapshot = snapshot_for(self.signal, variables, step, adam)
        chunk, weights = self._meter_for(snapshot).chunk, self._journal.index.weights[step]
        self.waiting[_Place(step, weights, adam_digest(self.signal, adam))] = snapshot
        return len(self.waiting) == chunk

    def store(self, place: _Place, result: Result) -> None:
        writer, key = self._journal.writer, self._declaration.key
        self._results.add(writer, key, place.step, place.weights, result, adam=place.adam)
        self._declare()

    def finish(self) -> None:
        if self._declared:
            identity.declare_after_use(self._journal, self.signal, self._declaration)


def _workers(study: Study) -> int:
    """XLA seldom fills a CPU's cores from one small computation, so several run side by side."""
    if jax.default_backend() != "cpu":
        return 1
    room = 4 * devices.memory_budget() // (_COPIES_IN_A_JOB * 4 * trees.count(study.like))
    return max(1, min(devices.cores(), _MAX_WORKERS, room))


def _full_jobs(
    jobs: list[_Job], checkpoints: Checkpoints, bar: Any, queued: Callable[[_Job], None]
) -> Iterator[_Job]:
    """Load each checkpoint that some signal lacks, once, and yield each job as its chunk fills.

    `queued` hears of every job that takes a checkpoint, before any is yielded for it.
    """
    for step in checkpoints.steps:
        done = checkpoints.unchanged(step) and not any(job.lacks(step) for job in jobs)
        variables = None if done else checkpoints.load(step)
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


def _measure(jobs: list[_Job], checkpoints: Checkpoints, workers: int) -> None:
    """Workers measure while this thread loads. Only a few chunks are ever held in memory."""
    running: dict[concurrent.futures.Future[list[Result]], tuple[_Job, list[_Place]]] = {}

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

    pool, compiling = concurrent.futures.ThreadPoolExecutor(workers), set[_Job]()

    def compiled(meter: Meter, example: Variables) -> list[Result]:
        with jax.enable_x64(wide):
            meter.program_for(example)
        return []

    def compile_early(job: _Job) -> None:
        """Otherwise a worker would wait for another's compilation, while more remain to be done."""
        if job not in compiling and job.signal.name in BUILT_IN:
            compiling.add(job)
            example = next(iter(job.waiting.values()))
            running[pool.submit(compiled, job.meter, example)] = job, []  # type: ignore[arg-type]

    try:
        with progress_bar("replay", len(jobs) * len(checkpoints.steps), "result") as bar:
            for job in _full_jobs(jobs, checkpoints, bar, compile_early):
                assert job.meter is not None
                if job.signal.name not in BUILT_IN:
                    # A user's code may not be safe beside itself: batched LAPACK, for one, is not.
                    collect(leave=0)
                chunk, job.waiting = job.waiting, {}
                running[pool.submit(in_this_precision, job.meter, list(chunk.values()))] = (
                    job,
                    list(chunk),
                )
                collect(leave=workers)
            collect(leave=0)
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


def _replay_once(checkpoints: Checkpoints, study: Study, signals: Sequence[Signal]) -> None:
    jobs = []
    for signal in signals:
        try:
            jobs.append(_Job(signal, study, checkpoints))
        except Unavailable as reason:
            checkpoints.journal.note_skip(signal.name, str(reason))
    _measure(jobs, checkpoints, _workers(study))
    for job in jobs:
        job.finish()
    if any(step in checkpoints.journal.index.damaged for job in jobs for step in job.anchors):
        raise AnchorLost


def replay(
    checkpoints: Checkpoints, study: Study, signals: Sequence[Signal], skipped: Mapping[str, str]
) -> None:
    """Bring the signals' results up to date. Other replays and a trainer may be at work too."""
    journal = checkpoints.journal
    for step in journal.index.damaged.keys() - set(checkpoints.steps):
        journal.note_damage(step, "")
    # Your own signals are not remembered by name, so nothing else would ever clear their notes.
    for name in [*(name for name in journal.index.skips if name not in BUILT_IN), *skipped]:
        journal.note_skip(name, skipped.get(name, ""))
    journal.note_signals([signal.name for signal in signals])
    while True:
        with contextlib.suppress(AnchorLost):
            _replay_once(checkpoints, study, signals)
            break
    damaged = journal.index.damaged
    require(
        len(damaged) < len(checkpoints.steps),
        f"No checkpoint can be read. {next(iter(damaged.values()), '')}",
    )
