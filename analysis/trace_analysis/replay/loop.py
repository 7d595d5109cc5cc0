"""The replay loop: run signals over a trajectory, computing only what is missing."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from trace_analysis.progress import progress_bar
from trace_analysis.replay.meter import Meter, signal_key, snapshot_for
from trace_analysis.signals.registry import BUILT_IN
from trace_analysis.signals.signal import Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.export import write_csv
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index, Row, SignalLog
from trace_jax import Trajectory, devices, trees
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.checkpoints.trajectory import adam_in
from trace_jax.errors import require
from trace_jax.models.model import Variables

_MAX_WORKERS = 4
_COPIES_IN_A_JOB = 64  # of the parameters, in the hungriest signal


@dataclasses.dataclass
class _Checkpoints:
    """A trajectory, with what the index already knows of each step."""

    trajectory: Trajectory
    index: Index

    def load(self, step: int) -> Variables | None:
        stamp = self.trajectory.stamp(step) if self.trajectory.stamp else ""
        try:
            variables = jax.device_get(self.trajectory.load(step))
        except DamagedCheckpoint as error:
            self.index.damaged[str(step)] = str(error)
            return None
        self.index.checkpoints[str(step)] = {"stamp": stamp, "weights": trees.digest(variables)}
        return variables

    def unchanged(self, step: int) -> bool:
        known, stamp = self.index.checkpoints.get(str(step)), self.trajectory.stamp
        return known is not None and stamp is not None and known["stamp"] == stamp(step)

    def weights(self, step: int) -> str:
        return self.index.checkpoints[str(step)]["weights"]

    def anchors(self, signal: Signal) -> list[int]:
        """The signal's choice among the steps that can be read."""
        while signal.anchors is not None:
            sound = [step for step in self.trajectory.steps if str(step) not in self.index.damaged]
            chosen = list(signal.anchors(sound, signal.settings)) if sound else []
            if all(self.unchanged(step) or self.load(step) is not None for step in chosen):
                return chosen
        return []


@dataclasses.dataclass
class _Queue:
    """One signal's checkpoints that wait to fill a chunk."""

    signal: Signal
    study: Study
    log: SignalLog
    waiting: list[tuple[int, str, Variables]] = dataclasses.field(default_factory=list)
    meter: Meter | None = None


def _workers(study: Study) -> int:
    """XLA seldom fills a CPU's cores from one small computation, so several run side by side."""
    if jax.default_backend() != "cpu":
        return 1
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    room = 4 * devices.memory_budget() // (_COPIES_IN_A_JOB * 4 * trees.count(study.like))
    return max(1, min(cores, _MAX_WORKERS, room))


def _chunks(
    queues: list[_Queue], checkpoints: _Checkpoints, bar: Any
) -> Iterator[tuple[_Queue, list[tuple[int, str, Variables]]]]:
    """Load each checkpoint that some signal lacks, once, and yield chunks as they fill."""
    trajectory, index = checkpoints.trajectory, checkpoints.index
    for step in trajectory.steps:
        done = checkpoints.unchanged(step) and all(
            q.log.has(step, checkpoints.weights(step)) for q in queues
        )
        variables = None if done else checkpoints.load(step)
        for queue in list(queues):
            if variables is None or queue.log.has(step, weights := checkpoints.weights(step)):
                bar.update()
                continue
            load_adam = trajectory.optimiser_state if queue.signal.needs_adam else None
            adam = adam_in(load_adam(step), variables["params"]) if load_adam else None
            snapshot = snapshot_for(queue.signal, variables, step, adam)
            try:
                queue.meter = queue.meter or Meter(queue.signal, queue.study, snapshot)
            except Unavailable as reason:
                queues.remove(queue)
                del index.signals[queue.signal.name]
                index.skipped[queue.signal.name] = str(reason)
                bar.total -= len(trajectory.steps)
                continue
            queue.waiting.append((step, weights, snapshot))
            if len(queue.waiting) == queue.meter.chunk:
                yield queue, queue.waiting
                queue.waiting = []
    yield from ((queue, queue.waiting) for queue in queues if queue.waiting)


def _measure(queues: list[_Queue], checkpoints: _Checkpoints, workers: int) -> None:
    """Workers measure while this thread loads. Only a few chunks are ever held in memory."""
    running: dict[concurrent.futures.Future[list[list[Row]]], Any] = {}

    def collect(leave: int) -> None:
        while len(running) > leave:
            finished, _ = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
            for future in finished:
                log, names = running.pop(future)
                for (step, weights), rows in zip(names, future.result(), strict=True):
                    log.add(step, weights, rows)
                bar.update(len(names))

    total = len(queues) * len(checkpoints.trajectory.steps)
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        with progress_bar("replay", total, "result") as bar:
            for queue, entries in _chunks(queues, checkpoints, bar):
                assert queue.meter is not None
                if queue.signal.name not in BUILT_IN:
                    # A user's code may not be safe beside itself: batched LAPACK, for one, is not.
                    collect(leave=0)
                future = pool.submit(queue.meter.rows, [entry[2] for entry in entries])
                running[future] = queue.log, [entry[:2] for entry in entries]
                collect(leave=workers)
            collect(leave=0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def replay(
    folder: RunFolder,
    study: Study,
    trajectory: Trajectory,
    signals: Sequence[Signal],
    skipped: Mapping[str, str],
) -> Index:
    """Bring the folder's results up to date. The caller holds its lock."""
    index = Index.read(folder)
    index.damaged = {}
    # Your own signals are not remembered by name, so nothing else would ever clear their notes.
    index.skipped = {name: why for name, why in index.skipped.items() if name in BUILT_IN} | {
        **skipped
    }
    checkpoints, queues = _Checkpoints(trajectory, index), []
    for signal in signals:
        anchors = checkpoints.anchors(signal)
        key = signal_key(signal, study, [f"{step}:{checkpoints.weights(step)}" for step in anchors])
        index.register(signal, key)
        loaders = {step: functools.partial(trajectory.load, step) for step in anchors}
        own_study = dataclasses.replace(study, anchors=loaders)
        queues.append(_Queue(signal, own_study, SignalLog(folder, signal.name, key)))
    try:
        _measure(queues, checkpoints, _workers(study))
    finally:
        index.write(folder)
    require(
        len(index.damaged) < len(trajectory.steps),
        f"No checkpoint can be read. {next(iter(index.damaged.values()), '')}",
    )
    write_csv(folder, index)
    return index
