"""What a run writes as it trains: stage measurements, checkpoints, states and its progress."""

import concurrent.futures
import dataclasses
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.findings.stages import Stage
from trace_analysis.replay.lineage import Follower
from trace_analysis.replay.run import LiveLog, LiveSignals
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Measured, collect
from trace_analysis.store.schemas import Declaration, Progress
from trace_analysis.store.stored_run import StoredRun
from trace_analysis.store.weights import read_state, state_steps, state_tree
from trace_experiments.experiment import Cadence, Experiment
from trace_experiments.releases import in_optax_names
from trace_jax import trees
from trace_jax.checkpoints.matching import widened
from trace_jax.checkpoints.optimisers import AdamState
from trace_jax.checkpoints.write import StepWriter
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.model import Variables
from trace_jax.training.interventions import Intervention
from trace_jax.training.loop import Reached
from trace_jax.training.optimiser import TrainState

# At most this much training is lost to a kill.
STATE_SECONDS = 30
# A fork that has ended keeps a state of up to this size, from which a longer wait goes on.
KEPT_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class StateStore:
    """Resumable states on disk. A fork stores only the leaves that have moved since `base`."""

    folder: RunFolder
    base: TrainState  # that training began from
    warn: Callable[[str], None]
    is_fork: bool = False

    @property
    def keeps_the_last(self) -> bool:
        return not self.is_fork or trees.size_in_bytes(self.base) <= KEPT_BYTES

    def to_tree(self, state: TrainState) -> Any:
        base = trees.named_leaves(self.base)

        def is_needed(name: str, leaf: np.ndarray) -> bool:
            unmoved = self.is_fork and leaf.tobytes() == base[name].tobytes()
            return name == "step" or bool(leaf.size and not unmoved)  # orbax refuses empty arrays

        leaves = {name: np.asarray(leaf) for name, leaf in trees.named_leaves(state).items()}
        return state_tree({name: x for name, x in leaves.items() if is_needed(name, x)})

    def filled(self, step: int, found: dict[str, Any]) -> TrainState:
        base = trees.named_leaves(self.base)
        found = in_optax_names(found, base)
        unfit = [name for name, x in found.items() if np.shape(x) != np.shape(base.get(name, [0]))]
        if not self.is_fork:
            unfit += [name for name, leaf in base.items() if leaf.size and name not in found]
        if unfit := list(dict.fromkeys([*unfit, *(found.keys() - base.keys())])):
            raise Changed(
                f"The state at step {step:,} of {self.folder.path} does not fit this model and "
                f"optimiser, in {', '.join(unfit[:4])}. Nothing was changed. Use the code and the "
                "version of optax that trained it (see run.json), or a new folder."
            )
        return trees.with_leaves(self.base, base | found)

    def newest(self, at_most: int) -> TrainState:
        """The latest sound state up to a step. Any earlier one leads to the same run."""
        for step in reversed(state_steps(self.folder)):
            if step <= at_most:
                try:
                    return self.filled(step, read_state(self.folder, step))
                except DamagedCheckpoint as error:
                    self.warn(f"{error}. Going on from an earlier state.")
        return self.base


def optimiser_state_at(experiment: Experiment, step: int) -> Any:
    """In the optimiser's own types if that is a user's and at hand, and else as nested dicts."""
    leaves = read_state(experiment.folder, step)
    if experiment.optimiser is None or experiment.recipe.is_named:
        return state_tree(leaves).get("optimiser_state")
    like = jax.eval_shape(experiment.updater.init, experiment.shapes["params"])
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
    own = {name: x for name, x in leaves.items() if name.startswith("optimiser_state")}
    store = StateStore(experiment.folder, TrainState(None, {}, zeros), experiment.host.warn)
    return store.filled(step, own).optimiser_state


def in_float32(variables: Variables) -> Variables:
    return jax.tree.map(widened, variables)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A run or a fork to train. With `stop_early`, it ends when all of `stages` are complete."""

    folder: RunFolder
    states: StateStore
    seed: int
    cadence: Cadence
    stages: Sequence[Stage]
    stop_early: bool
    live: LiveSignals
    # Notes the model in the job's journal, and says under which keys the stages are measured.
    declare: Callable[[Journal], Mapping[str, Declaration]]
    resume_by: int  # it may go on from a saved state up to this step
    inherited: Sequence[Measured] = ()  # the parent's measurements up to the fork
    intervention: Intervention = dataclasses.field(default_factory=Intervention)
    not_before: int = 0  # the first step at which it may stop early
    # From a state's variables to those that are measured.
    measured: Callable[[Variables], Variables] = in_float32

    @property
    def finished(self) -> bool:
        progress = self.folder.progress()
        return progress is not None and progress.reaches(self.cadence.last, self.not_before)


class Recorder:
    """Saves happen in order on one background thread, at most one step behind training."""

    def __init__(self, job: Job, experiment: Experiment, start: int) -> None:
        self._job, self._experiment = job, experiment
        job.folder.amend()
        self._journal = Journal(job.folder)
        declarations = job.declare(self._journal)
        self._follower = Follower(self._journal, job.states.warn, checked=True)
        self._live = LiveLog(self._journal, self._follower, job.live, declarations)
        self._history = self._measured_before(start, declarations)
        progress = job.folder.progress()
        self._saved = (
            {step for step in progress.checkpoints if step <= start} if progress else set()
        )
        self._checkpoints = StepWriter(job.folder.checkpoints) if job.cadence.checkpoints else None
        self._states, self._state_time = StepWriter(job.folder.states), time.monotonic()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def _of_stages(self, measured: Iterable[Measured]) -> list[Measured]:
        stages = self._job.stages
        return [m for m in measured if any(stage.reads(m.row.key(m.signal)) for stage in stages)]

    def _measured_before(
        self, start: int, declarations: Mapping[str, Declaration]
    ) -> list[Measured]:
        """The stages' measurements that a resumed run or a fork begins with."""
        job, keys = self._job, {name: declared.key for name, declared in declarations.items()}
        forked = max((m.step for m in job.inherited), default=-1)
        own = [m for m in StoredRun(job.folder).rows(keys) if m.step > forked]
        every = (*job.inherited, *own)
        return self._of_stages(
            m for m in every if m.step < start and m.step in job.cadence.measured
        )

    def _stages_complete(self, reached: Reached) -> bool:
        job, step = self._job, reached.step
        is_known = step in self._journal.index.weights  # an earlier attempt got this far
        if step not in job.cadence.measured or not (job.live.meters or is_known):
            return False
        variables = job.measured(reached.variables)
        if not job.live.meters:
            self._follower.arrive(step, trees.digest(variables))
            return False

        def adam() -> AdamState | None:
            found = self._experiment.adam_in(step, reached.state.optimiser_state)
            has_acted = step > job.states.base.step
            return job.intervention.adam(found) if found and has_acted else found

        self._history += self._of_stages(self._live.measure(step, variables, adam, reuse=True))
        metrics, unit = collect(self._history), self._experiment.unit
        times = [stage.completion(metrics, unit) for stage in job.stages]
        return bool(times) and None not in times

    def record(self, reached: Reached, *, leaving: bool = False) -> bool:
        """Do what is due at this state, and return whether the job is finished."""
        step, cadence = reached.step, self._job.cadence
        may_stop = self._job.stop_early and step >= self._job.not_before
        early = self._stages_complete(reached) and may_stop
        finished = early or step >= cadence.last
        overdue = time.monotonic() - self._state_time > STATE_SECONDS
        resumable = finished or leaving or overdue or step in cadence.kept_states
        checkpoint = finished or step in cadence.checkpoints
        if resumable or checkpoint:
            progress = Progress(step, "finished" if finished else "training", early)
            self._save(reached, progress, checkpoint, resumable)
        return finished

    def abandon(self, reached: Reached, *, diverged: bool) -> None:
        """Keep the last good state of a job that cannot go on now."""
        progress = Progress(reached.step, "diverged" if diverged else "training")
        self._save(reached, progress, checkpoint=False, resumable=True)

    def _save(
        self, reached: Reached, progress: Progress, checkpoint: bool, resumable: bool
    ) -> None:
        self.wait()
        self._state_time = time.monotonic() if resumable else self._state_time
        self._pending = self._thread.submit(self._write, reached, progress, checkpoint, resumable)

    def _write(
        self, reached: Reached, progress: Progress, checkpoint: bool, resumable: bool
    ) -> None:
        job, step = self._job, progress.step
        if checkpoint and self._checkpoints:
            self._checkpoints.save(step, reached.variables)
            self._saved.add(step)
        is_dropped = progress.status != "training" and not job.states.keeps_the_last
        if resumable and not is_dropped:
            self._states.save(step, job.states.to_tree(reached.state))
        job.folder.write_progress(dataclasses.replace(progress, checkpoints=sorted(self._saved)))
        if is_dropped:
            shutil.rmtree(job.folder.states)
        elif resumable:
            passing = sorted(
                {s for s in self._states.steps() if s < step} - job.cadence.kept_states
            )
            # One spare is kept while training, in case the newest is damaged.
            for old in passing if progress.status == "finished" else passing[:-1]:
                self._states.remove(old)

    def wait(self) -> None:
        """Raises here if the last save failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
        self._live.close()
