"""What a run writes as it trains: stage measurements, checkpoints, states and its progress."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from trace_analysis.findings.stages import Stage
from trace_analysis.replay.live import LiveLog, LiveSignals
from trace_analysis.store.files import write_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index, Row
from trace_analysis.store.metrics import collect
from trace_experiments.cadence import Cadence
from trace_experiments.states import StateStore
from trace_jax.checkpoints.trajectory import AdamState
from trace_jax.checkpoints.writing import StepWriter
from trace_jax.training.optimiser import TrainConfig, TrainState, learning_rate

# At most this much training is lost to a kill.
STATE_SECONDS = 30


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A run or a fork to train. With `stop_early`, it ends when all of `stages` are complete."""

    folder: RunFolder
    states: StateStore
    seed: int
    cadence: Cadence
    stages: Sequence[Stage]
    stop_early: bool
    stage_unit: int
    inherited: Sequence[tuple[int, str, Row]] = ()  # the parent's measurements up to the fork

    @property
    def finished(self) -> bool:
        progress = self.folder.progress()
        long_enough = progress.get("stopped_early") or progress.get("step", -1) >= self.cadence.last
        return progress.get("status") == "finished" and bool(long_enough)


def adam_of(config: TrainConfig, step: int, second_moment: object) -> AdamState:
    return AdamState(second_moment, float(learning_rate(config, max(0, step - 1))))


class Recorder:
    """Saves happen in order on one background thread, at most one step behind training."""

    def __init__(self, job: Job, live: LiveSignals, config: TrainConfig, start: int) -> None:
        self._job, self._config = job, config
        self._live = LiveLog(job.folder, live)
        self._needs_adam = any(meter.signal.needs_adam for meter in live.meters.values())
        self._watched = {(stage.signal, stage.metric) for stage in job.stages}
        self._history = self._measured_before(start)
        self._saved = set(job.folder.progress().get("checkpoints", ()))
        self._checkpoints = (
            StepWriter(job.folder.path / "checkpoints") if job.cadence.checkpoints else None
        )
        self._states, self._state_time = StepWriter(job.states.path), time.monotonic()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def _measured_before(self, start: int) -> list[tuple[int, str, Row]]:
        """The stages' measurements that a resumed run or a fork begins with."""
        job = self._job
        forked = max((step for step, _, _ in job.inherited), default=-1)
        stored = Index.read(job.folder).rows(job.folder)
        own = [entry for entry in stored if entry[0] > forked and entry[0] in job.cadence.measured]
        return [
            (step, signal, row)
            for step, signal, row in (*job.inherited, *own)
            if step < start and (signal, row.metric) in self._watched
        ]

    def _stages_complete(self, state: TrainState) -> bool:
        job, step = self._job, int(state.step)
        if not job.stages or step not in job.cadence.measured:
            return False
        adam = adam_of(self._config, step, state.second_moment) if self._needs_adam else None
        rows = self._live.measure(step, state.variables, adam)
        self._history += [
            (step, name, row) for name, row in rows if (name, row.metric) in self._watched
        ]
        metrics = collect(self._history)
        return all(stage.completion(metrics, job.stage_unit) is not None for stage in job.stages)

    def record(self, state: TrainState, *, leaving: bool = False) -> bool:
        """Do what is due at this state, and return whether the job is finished."""
        step, cadence = int(state.step), self._job.cadence
        early = self._stages_complete(state) and self._job.stop_early
        finished = early or step >= cadence.last
        overdue = time.monotonic() - self._state_time > STATE_SECONDS
        resumable = finished or leaving or overdue or step in cadence.kept_states
        checkpoint = finished or step in cadence.checkpoints
        if resumable or checkpoint:
            self.save(state, checkpoint, resumable, "finished" if finished else "training", early)
        return finished

    def save(
        self, state: TrainState, checkpoint: bool, resumable: bool, status: str, early: bool = False
    ) -> None:
        self.wait()
        self._state_time = time.monotonic() if resumable else self._state_time
        progress = {"step": int(state.step), "status": status, "stopped_early": early}
        self._pending = self._thread.submit(self._write, state, checkpoint, resumable, progress)

    def _write(
        self, state: TrainState, checkpoint: bool, resumable: bool, progress: dict[str, Any]
    ) -> None:
        job, step = self._job, int(state.step)
        if checkpoint and self._checkpoints:
            self._checkpoints.save(step, state.variables)
            self._saved.add(step)
        if resumable:
            self._states.save(step, job.states.to_tree(state))
        saved = {"checkpoints": sorted(self._saved)}
        write_json(job.folder.path / "progress.json", progress | saved)
        if resumable:
            passing = sorted(
                {s for s in self._states.steps() if s < step} - job.cadence.kept_states
            )
            # One spare is kept while training, in case the newest is damaged.
            for old in passing if progress["status"] == "finished" else passing[:-1]:
                self._states.remove(old)

    def wait(self) -> None:
        """Raises here if the last save failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
