"""Training forks. Each frozen fork has an unfrozen twin, which it is compared with.

The two start from one state, take the same batches and run the same compiled program, so they
differ only in what is frozen. The parts that are frozen at one step share their twin.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from trace_analysis.replay.live import LiveSignals
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Measured, collect
from trace_analysis.store.schemas import FORMAT_VERSION, Declaration, Progress
from trace_analysis.store.stored_run import StoredRun
from trace_experiments import driver, pipeline
from trace_experiments.experiment import Experiment
from trace_experiments.fork_plan import NOTHING, Plan
from trace_experiments.methods import STOPPED_STATISTICS
from trace_experiments.recorder import Job
from trace_experiments.states import StateStore
from trace_jax import devices, hardware, trees
from trace_jax.errors import Diverged
from trace_jax.training.loop import Lane
from trace_jax.training.updates import TrainState, are_layers


def _seed_of(seed: int, replicate: int) -> int:
    """Of a replicate's batches and dropout."""
    if not replicate:
        return seed
    return int(np.random.SeedSequence([seed, replicate]).generate_state(1)[0] >> 1)


def _twin_name(base: TrainState, replicate: int, width: int, program: Sequence[str]) -> str:
    """It stands for the state and for all that is known to change a program's rounding."""
    cores = devices.cores() if hardware.current().is_host else None
    machine = jax.__version__, jax.devices()[0].device_kind, jax.device_count(), cores
    facts = trees.digest(base), width, machine, *program
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"{int(base.step)}-r{replicate}-{digest[:12]}"


def start_again(fork: RunFolder) -> None:
    """Its measurements stay in its logs, set aside."""
    stored = StoredRun(fork)
    if stored.progress:
        fork.write_progress(Progress(stored.manifest.fork_step or 0, "training"))
    Journal(fork).set_aside(stored.index.weights)
    if fork.states.exists():
        shutil.rmtree(fork.states)


class Piece(NamedTuple):
    """Forks that train side by side."""

    step: int
    replicate: int
    parts: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Forks:
    """The forks of one study. `leaves` has the parameters of each part that is to be frozen."""

    experiment: Experiment
    run: StoredRun
    plan: Plan
    leaves: Mapping[str, list[str]]
    width: int  # the forks that train side by side

    def _inherited(self, step: int) -> list[Measured]:
        return [measured for measured in self.run.rows(self.plan.keys) if measured.step <= step]

    def _horizon(self, twin: RunFolder, step: int) -> int:
        """The step at which a frozen fork is given up."""
        plan, own = self.plan, StoredRun(twin).rows(self.plan.keys)
        history = [*self._inherited(step), *(measured for measured in own if measured.step > step)]
        metrics = collect(m for m in history if m.step in plan.cadence.measured)
        times = [stage.completion(metrics, self.experiment.unit) for stage in plan.stages]
        if plan.wait is None or None in times:
            return plan.cadence.last
        return min(plan.cadence.last, max(step, *(time or 0 for time in times)) + plan.wait)

    def _first_unmeasured(self, fork: StoredRun, last: int) -> int:
        """How far the fork has all the measurements that the plan asks of it."""
        have = [{r.step for r in fork.records(name, key)} for name, key in self.plan.keys.items()]
        start = fork.manifest.fork_step or 0
        due = sorted(step for step in self.plan.cadence.measured if start < step <= last)
        return next((step for step in due if not all(step in steps for steps in have)), last + 1)

    def _is_measured(self, fork: StoredRun, last: int) -> bool:
        """Whether what it has run so far was measured as the plan asks."""
        reached = min(fork.progress.step, last) if fork.progress else 0
        under_these_keys = fork.keys.items() >= self.plan.keys.items()
        return under_these_keys and self._first_unmeasured(fork, last) > reached

    def _has_ended(self, folder: RunFolder, last: int) -> bool:
        progress = folder.progress()
        ended = progress is not None and progress.reaches(last)
        return ended and self._is_measured(StoredRun(folder), last)

    def _is_done(self, fork: RunFolder, step: int) -> bool:
        if not fork.exists:
            return False
        if not (name := fork.manifest().twin):
            return self._has_ended(fork, self._horizon(self.run.folder, step))
        twin = self.run.folder.twin(name)
        return self._has_ended(twin, self.plan.cadence.last) and self._has_ended(
            fork, self._horizon(twin, step)
        )

    def _folders(self, piece: Piece) -> dict[str, RunFolder]:
        return {x: self.run.folder.fork(x, piece.step, piece.replicate) for x in piece.parts}

    def names(self) -> list[str]:
        return [f.path.name for piece in self.pieces() for f in self._folders(piece).values()]

    def horizons(self) -> dict[str, int]:
        """By the name of each twin that has ended. A longer wait moves them on."""
        return {
            twin.path.name: self._horizon(twin, step)
            for twin in self.run.folder.twins()
            if (step := twin.manifest().fork_step or 0) in self.plan.steps
            and self._has_ended(twin, self.plan.cadence.last)
        }

    def pieces(self) -> list[Piece]:
        """All of the study, in an order that every worker agrees on."""
        parts = list(self.leaves)
        groups = [parts[at : at + self.width] for at in range(0, len(parts), self.width)]
        return [
            *itertools.starmap(
                Piece, itertools.product(self.plan.steps, self.plan.replicates, groups)
            )
        ]

    def missing(self, pieces: Sequence[Piece]) -> dict[tuple[int, int], list[str]]:
        """By step and replicate, the parts among `pieces` whose forks are yet to be finished."""
        missing: dict[tuple[int, int], list[str]] = {}
        for piece in pieces:
            for part, fork in self._folders(piece).items():
                if not self._is_done(fork, piece.step):
                    missing.setdefault((piece.step, piece.replicate), []).append(part)
        return missing

    @functools.cached_property
    def _repeatable(self) -> bool:
        if not (possible := pipeline.can_repeat(self.experiment)):
            self.experiment.host.warn(
                "A model with max pooling cannot be trained repeatably on a GPU, so a fork and its "
                "twin differ by rounding too. The intervals allow for that noise, and freezing "
                "'none' shows it."
            )
        return possible

    def _job(
        self, fork: RunFolder, base: TrainState, layer: str, replicate: int, twin: str, last: int
    ) -> Job:
        """`twin` is empty for a twin itself."""
        run, plan, step = self.run, self.plan, int(base.step)
        stopped = STOPPED_STATISTICS if self.experiment.statistics else {}
        fork.create(
            dataclasses.replace(
                run.manifest,
                format_version=FORMAT_VERSION,
                config=run.manifest.config | {"repeatable": self._repeatable} | stopped,
                versions=run.manifest.versions | {"devices": hardware.described()},
                parent="../.." if twin else "../../..",
                fork_step=step,
                frozen=layer,
                frozen_leaves=self.leaves.get(layer, []),
                stages=[list(stage) for stage in plan.stages],
                replicate=replicate,
                twin=twin,
            )
        )
        stored = StoredRun(fork)
        if stored.manifest.twin != twin:
            start_again(fork)
        elif stored.progress and not self._is_measured(stored, last):
            # Its weights were not kept, so it must run again.
            fork.write_progress(Progress(step, "training"))
        fork.amend(twin=twin, horizon=last, config=stored.manifest.config | stopped)

        def declare(journal: Journal) -> dict[str, Declaration]:
            assert run.index.model is not None
            journal.note_model(run.index.model)
            declarations = {signal: run.index.signals[signal] for signal in plan.keys}
            for declaration in declarations.values():
                journal.declare(declaration)
            return declarations

        return Job(
            folder=fork,
            states=StateStore(fork, base, self.experiment.host.warn, [layer] * (layer != NOTHING)),
            seed=_seed_of(self.experiment.schedule.seed, replicate),
            cadence=plan.cadence._replace(last=last),
            stages=plan.stages,
            stop_early=True,
            unit=self.experiment.unit,
            declare=declare,
            resume_by=min(self._first_unmeasured(stored, last), last),
            inherited=self._inherited(step),
        )

    def train(self, missing: Mapping[tuple[int, int], Sequence[str]]) -> None:
        """Other workers may want the same twin. Whoever comes second waits, and finds it done."""
        experiment, folder, study = self.experiment, self.run.folder, self.experiment.study
        as_run, width = pipeline.trainer_for(experiment, self._repeatable), self.width
        frozen = self.leaves.keys() - {NOTHING}
        has_parts = not are_layers(study.model, experiment.shapes["params"], frozen)
        by_entry = has_parts or bool(experiment.statistics)  # so that the twin has their mask too
        trainer = (
            pipeline.trainer_for(experiment, self._repeatable, by_entry) if by_entry else as_run
        )
        variants = {"by entry": by_entry, "stopped statistics": experiment.statistics}
        program = [name for name, applies in variants.items() if applies]
        timing = experiment.selection.for_stages(study.task, self.plan.stages)
        live = LiveSignals(study, timing, self._repeatable)
        original = pipeline.job_for(experiment, live)

        def finish(jobs: Sequence[Job], label: str) -> None:
            diverged = driver.train_jobs(trainer, jobs, live, experiment, label, width)
            for job, error in diverged.items():
                experiment.host.warn(
                    f"{job.folder.path.name} diverged at step {error.step}, so it is censored."
                )
            for job in jobs:
                refresh_csv(job.folder)

        base = None
        for (step, replicate), layers in missing.items():
            if base is None or base.step != step:
                # From the nearest kept state, trained on as the run was.
                start = Lane(original.states.newest(step), original.seed)
                (reached,) = next(as_run.train([start], [step]))
                if reached.diverged_at is not None:
                    raise Diverged(reached.diverged_at)
                base = reached.state
            name, last = _twin_name(base, replicate, width, program), self.plan.cadence.last
            where = f"at {step // experiment.unit}" + f", replicate {replicate}" * bool(replicate)
            with (twin := folder.twin(name)).training(wait=True):
                finish([self._job(twin, base, NOTHING, replicate, "", last)], f"twin {where}")
                last = self._horizon(twin, step)
            for group in (layers[at : at + width] for at in range(0, len(layers), width)):
                forks = self._folders(Piece(step, replicate, group))
                with contextlib.ExitStack() as held:
                    for layer in sorted(forks):
                        held.enter_context(forks[layer].training(wait=True))
                    jobs = [self._job(f, base, x, replicate, name, last) for x, f in forks.items()]
                    finish(jobs, f"freeze {', '.join(group)} {where}")
