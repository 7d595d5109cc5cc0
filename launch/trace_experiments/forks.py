"""Forks: a finished run trained on from an earlier step under an intervention, against a twin.

A fork and its twin start from one state, take the same batches and run the same compiled program,
so they differ only in the intervention. Forks of one kind at one step share their twin.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_analysis.findings.plasticity import STOPPED_STATISTICS, common_steps
from trace_analysis.findings.stages import PATIENCE, Stage
from trace_analysis.replay.run import LiveSignals
from trace_analysis.report import write_report
from trace_analysis.selection import as_stages
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Measured, Metrics, collect
from trace_analysis.store.schemas import FORMAT_VERSION, Declaration, Design, Progress
from trace_analysis.store.stored_run import StoredRun
from trace_data.progress import say_beside_progress
from trace_experiments import training
from trace_experiments.experiment import Cadence, Experiment
from trace_experiments.manifest import check_training
from trace_experiments.recording import Job, StateStore
from trace_experiments.releases import (
    check_methods,
    let_statistics_run,
)
from trace_experiments.spec import Freezing
from trace_jax import devices, trees
from trace_jax.computation import library_versions
from trace_jax.errors import Diverged, require
from trace_jax.models.parts import layer_names
from trace_jax.training.interventions import Intervention
from trace_jax.training.loop import Lane
from trace_jax.training.optimiser import TrainState
from trace_jax.training.statistics import beside_params

_DEFAULT_TIMES, _TOLERANCE_EPOCHS = 5, 10


class Plan(NamedTuple):
    """When to fork, what to time, and where to measure, in steps."""

    completions: dict[Stage, int]  # in the run itself
    steps: list[int]  # at which to fork
    replicates: range
    cadence: Cadence
    wait: int | None  # how long a fork goes on after its twin's last stage
    tolerance: float
    keys: dict[str, str]  # of the stages' signals

    @property
    def stages(self) -> list[Stage]:
        return list(self.completions)


def _fork_steps(times: Sequence[int], completions: Sequence[int], unit: int, end: int) -> list[int]:
    require(
        max(times, default=0) * unit <= end,
        f"The times to fork at (--at) must lie within the control, which ended at {end // unit}.",
    )
    if not times:
        first = min(completions) if min(completions) < max(completions) else 0
        spread = np.linspace(first, max(completions), _DEFAULT_TIMES, endpoint=False)
        times = [int(step // unit) for step in spread]
    return [time * unit for time in sorted(set(times))]


def _completions(
    experiment: Experiment, metrics: Metrics, stages: Sequence[Stage]
) -> dict[Stage, int]:
    """When the control completed each stage that it did."""
    grid = common_steps(metrics, stages)
    metrics = {key: series.where(np.isin(series.steps, grid)) for key, series in metrics.items()}
    times = {stage: stage.completion(metrics, experiment.unit) for stage in stages}
    completions = {stage: step for stage, step in times.items() if step is not None}
    require(
        completions,
        "The control completed no stage, so no delay can be measured. Train it longer, or give "
        "other stages.",
    )
    for stage in times.keys() - completions.keys():
        experiment.host.warn(f"The control never completed {stage.name}, so it is left out.")
    return completions


def _plan(
    experiment: Experiment, spec: Freezing, control: StoredRun, stages: Sequence[Stage]
) -> Plan:
    assert control.progress is not None
    schedule, unit, end = experiment.schedule, experiment.unit, control.progress.step
    completions = _completions(experiment, control.metrics, stages)
    steps = _fork_steps(spec.at, list(completions.values()), unit, end)
    # A fork is measured at exactly the control's steps, or its delays would come from the grids.
    # Past the control's end it keeps that pace: the live one, or that of the checkpoints.
    grid = frozenset(common_steps(control.metrics, list(completions)).tolist())
    pace, interval = experiment.cadence.checkpoints, schedule.checkpoint_every * unit
    if schedule.measure_every and all(s in grid for s in experiment.cadence.measured if s <= end):
        pace, interval = experiment.cadence.measured, schedule.measure_every * unit
    return Plan(
        completions=completions,
        steps=steps,
        replicates=range(1) if spec.replicates == 1 else range(1, spec.replicates + 1),
        cadence=Cadence(schedule.steps, grid.union(step for step in pace if step > end)),
        wait=spec.max_delay * unit + (PATIENCE - 1) * interval if spec.max_delay else None,
        tolerance=spec.tolerance * unit or (_TOLERANCE_EPOCHS * unit if unit > 1 else interval),
        keys={stage.signal: control.keys[stage.signal] for stage in completions},
    )


def _seed_of(seed: int, replicate: int) -> int:
    """Of a replicate's batches and dropout."""
    if not replicate:
        return seed
    return int(np.random.SeedSequence([seed, replicate]).generate_state(1)[0] >> 1)


def _twin_name(base: TrainState, replicate: int, width: int, kind: str) -> str:
    """It stands for the state and for all that is known to change a program's rounding."""
    cores = devices.cores() if devices.current_hardware().is_host else None
    machine = jax.devices()[0].device_kind, jax.device_count(), cores
    facts = trees.digest(base), width, machine, kind, library_versions()
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"{int(base.step)}-r{replicate}-{digest[:12]}"


def _start_again(fork: RunFolder) -> None:
    """Its measurements stay in its logs, set aside."""
    stored = StoredRun(fork)
    if stored.progress:
        fork.write_progress(Progress(stored.manifest.fork_step or 0, "training"))
    Journal(fork).set_aside(stored.index.weights)
    if fork.states.exists():
        shutil.rmtree(fork.states)


class Piece(NamedTuple):
    """Forks of one kind of intervention, which share a twin."""

    step: int
    replicate: int
    interventions: Sequence[Intervention]


@dataclasses.dataclass(frozen=True)
class Forks:
    """The forks of one study. `descriptions` has that of each intervention that is asked for."""

    experiment: Experiment
    run: StoredRun
    plan: Plan
    descriptions: Mapping[Intervention, dict[str, Any]]
    together: int  # the most that train side by side

    def _inherited(self, step: int) -> list[Measured]:
        return [measured for measured in self.run.rows(self.plan.keys) if measured.step <= step]

    def _horizon(self, twin: RunFolder, step: int) -> int:
        """The step at which a fork is given up."""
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
        ended = progress is not None and (progress.status == "diverged" or progress.reaches(last))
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

    def _folders(self, piece: Piece) -> dict[Intervention, RunFolder]:
        fork = self.run.folder.fork
        return {x: fork(x.name, piece.step, piece.replicate) for x in piece.interventions}

    def _in_groups(self, alike: Sequence[Intervention]) -> list[Sequence[Intervention]]:
        return [alike[at : at + self.together] for at in range(0, len(alike), self.together)]

    @functools.cached_property
    def _by_kind(self) -> dict[str, list[Intervention]]:
        kinds = dict.fromkeys(one.kind for one in self.descriptions)
        return {kind: [one for one in self.descriptions if one.kind == kind] for kind in kinds}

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
        """All of the study, in an order that every worker agrees on. Each trains side by side."""
        groups = [group for alike in self._by_kind.values() for group in self._in_groups(alike)]
        every = itertools.product(self.plan.steps, self.plan.replicates, groups)
        return list(itertools.starmap(Piece, every))

    def missing(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The forks among `pieces` that are yet to be finished, with one piece for each twin."""
        by_twin: dict[tuple[int, int, str], list[Intervention]] = {}
        for piece in pieces:
            for one, fork in self._folders(piece).items():
                if not self._is_done(fork, piece.step):
                    by_twin.setdefault((piece.step, piece.replicate, one.kind), []).append(one)
        return [Piece(step, replicate, left) for (step, replicate, _), left in by_twin.items()]

    @functools.cached_property
    def _repeatable(self) -> bool:
        if not (possible := training.can_repeat(self.experiment)):
            self.experiment.host.warn(
                "A model with max pooling cannot be trained repeatably on a GPU, so a fork and its "
                "twin differ by rounding too. The intervals allow for that noise, and freezing "
                "'none' shows it."
            )
        return possible

    def _job(
        self,
        fork: RunFolder,
        base: TrainState,
        change: Intervention,
        replicate: int,
        twin: str,
        last: int,
    ) -> Job:
        """`twin` is empty for a twin itself."""
        run, plan, step = self.run, self.plan, int(base.step)
        # Also for constants, which a report cannot tell from running statistics.
        stopped = STOPPED_STATISTICS if beside_params(self.experiment.shapes) else {}
        fork.create(
            dataclasses.replace(
                run.manifest,
                format_version=FORMAT_VERSION,
                config=run.manifest.config | {"repeatable": self._repeatable} | stopped,
                versions=run.manifest.versions | {"devices": devices.described()},
                parent="../.." if twin else "../../..",
                fork_step=step,
                intervention=_described(self.experiment, change),
                stages=[list(stage) for stage in plan.stages],
                replicate=replicate,
                twin=twin,
            )
        )
        stored = StoredRun(fork)
        if stored.manifest.twin != twin:
            _start_again(fork)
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
            states=StateStore(fork, base, self.experiment.host.warn, is_fork=True),
            seed=_seed_of(self.experiment.schedule.seed, replicate),
            cadence=plan.cadence._replace(last=last),
            stages=plan.stages,
            stop_early=True,
            declare=declare,
            resume_by=min(self._first_unmeasured(stored, last), last),
            inherited=self._inherited(step),
            intervention=change,
        )

    def train(self, missing: Sequence[Piece]) -> None:
        """Other workers may want the same twin. Whoever comes second waits, and finds it done."""
        experiment, study = self.experiment, self.experiment.study
        trainer = training.trainer_for(experiment, self._repeatable)
        timing = experiment.selection.for_stages(study.task, self.plan.stages)
        live = LiveSignals(study, timing, self._repeatable)
        original = training.job_for(experiment, live)

        def finish(jobs: Sequence[Job], label: str, width: int) -> None:
            diverged = training.train_jobs(trainer, jobs, live, experiment, label, width)
            for job, error in diverged.items():
                experiment.host.warn(
                    f"{job.folder.path.name} diverged at step {error.step}, so it is censored."
                )
            for job in jobs:
                refresh_csv(job.folder)

        base = None
        for step, replicate, left in missing:
            if base is None or base.step != step:
                # From the nearest kept state, trained on as the run was.
                start = Lane(original.states.newest(step), original.seed)
                (reached,) = next(trainer.train([start], [step]))
                if reached.diverged_at is not None:
                    raise Diverged(reached.diverged_at)
                base = reached.state
            unchanged, last = left[0].twin(), self.plan.cadence.last
            width = min(self.together, len(self._by_kind[unchanged.kind]))
            name = _twin_name(base, replicate, width, unchanged.kind)
            where = f"at {step // experiment.unit}"
            if replicate:
                where += f", replicate {replicate}"
            with (twin := self.run.folder.twin(name)).training(wait=True):
                job = self._job(twin, base, unchanged, replicate, "", last)
                finish([job], f"twin {where}", width)
                last = self._horizon(twin, step)
            for group in self._in_groups(left):
                forks = self._folders(Piece(step, replicate, group))
                with contextlib.ExitStack() as held:
                    for fork in sorted(forks.values(), key=lambda fork: fork.path):
                        held.enter_context(fork.training(wait=True))
                    jobs = [self._job(f, base, x, replicate, name, last) for x, f in forks.items()]
                    finish(jobs, f"fork {', '.join(x.name for x in group)} {where}", width)


def _described(experiment: Experiment, change: Intervention) -> dict[str, Any]:
    model, params = experiment.study.model, experiment.shapes["params"]
    return change.description(model, params, experiment.updater)


def _check_earlier_forks(
    folder: RunFolder, stages: Sequence[Stage], descriptions: Iterable[Mapping[str, Any]]
) -> None:
    covers = {description["name"]: description["covers"] for description in descriptions}
    for manifest in (fork.manifest() for fork in folder.forks()):
        old, name = [Stage(*fields) for fields in manifest.stages], manifest.intervention["name"]
        if old != list(stages):
            raise Changed(
                f"{folder.forks_path} times the stages {[s.name for s in old]}, not "
                f"{[s.name for s in stages]}. Nothing was changed. Give the same stages, or move "
                "that folder away."
            )
        if name in covers and manifest.intervention["covers"] not in (None, covers[name]):
            raise Changed(
                f"In {folder.forks_path}, {name!r} stands for other parameters than it does in "
                "this model. Nothing was changed. Give this group another name."
            )


def _set_aside_unstopped_forks(experiment: Experiment) -> None:
    forks = [fork for fork in experiment.folder.forks() if let_statistics_run(experiment, fork)]
    for fork in forks:
        _start_again(fork)
        refresh_csv(fork)
    for fork in experiment.folder.forks() if beside_params(experiment.shapes) else ():
        fork.amend(config=fork.manifest().config | STOPPED_STATISTICS)
    if forks:
        experiment.host.warn(
            f"In the forks {', '.join(fork.path.name for fork in forks)}, an earlier release let "
            "the frozen part's running statistics move. They are set aside, and those that are "
            "asked for are trained again."
        )


def _stages_to_time(experiment: Experiment, asked: Sequence[Stage]) -> Sequence[Stage]:
    """A run that was extended may have completed more stages than its earlier forks timed."""
    design, stages = experiment.folder.design(), asked or experiment.stages
    earlier = [Stage(*fields) for fields in design.stages] if design else []
    if experiment.folder.forks() and earlier and set(earlier) < set(stages) and not asked:
        experiment.host.warn(
            f"Only {', '.join(stage.name for stage in earlier)} will be timed, as in the earlier "
            f"forks. To time the other stages too, move {experiment.folder.forks_path} away."
        )
        return earlier
    return stages


def _cost(plan: Plan, missing: Sequence[Piece], trained: int) -> str:
    """Were each twin to complete its stages when the run did."""
    end, likely, most = max(plan.completions.values()), 0, 0
    for step, _, forks in missing:
        on_time, last = max(0, end - step), plan.cadence.last - step
        likely += (len(forks) + 1) * on_time
        longest = last if plan.wait is None else min(last, on_time + plan.wait)
        most += on_time + len(forks) * longest
    return (
        f"Forks to train: {sum(len(piece.interventions) for piece in missing):,}, and twins: "
        f"{len(missing):,}. That is about {likely:,} steps if no stage is delayed, and {most:,} if "
        f"every fork is given up: {likely / trained:.1f} to {most / trained:.1f} times the run's "
        "own."
    )


def _interventions(spec: Freezing) -> list[Intervention]:
    kinds: list[Any] = Intervention.__subclasses__()
    asked = [kind(value) for kind in kinds for value in getattr(spec, kind.flag, ())]
    flags = " or ".join(f"--{kind.flag}" for kind in kinds)
    require(asked, f"Say what the forks are to change, with {flags}.")
    return asked


def with_every_layer(experiment: Experiment, spec: Freezing) -> Freezing:
    """The paper's study: where no part is named, each layer but the head is frozen in turn."""
    layers = layer_names(experiment.study.model.groups, experiment.shapes["params"])
    return dataclasses.replace(spec, frozen=spec.frozen or [x for x in layers if x != "head"])


def check_finished(experiment: Experiment) -> None:
    require(experiment.checkpoints is None, "A fork needs a run that trace-jax trained.")
    check_training(experiment)
    check_methods(experiment)
    progress = experiment.folder.progress()
    require(
        progress and progress.reaches(experiment.schedule.steps),
        f"{experiment.folder.path} has not finished training. Finish it first.",
    )


def run_forks(
    experiment: Experiment,
    spec: Freezing,
    stages: Sequence[Stage] = (),
    roles: Mapping[str, Any] | None = None,
) -> Path | None:
    """Returns the report, once no worker has a fork left.

    `explain` gives `stages` in place of the spec's, and `roles`, more fields of the `Design`.
    """
    folder, study, selection = experiment.folder, experiment.study, experiment.selection
    check_finished(experiment)
    descriptions = {one: _described(experiment, one) for one in _interventions(spec)}
    stages = stages or as_stages(spec.stages)
    selection.check_stages(study, stages)
    stages = _stages_to_time(experiment, stages)
    require(stages, "This run has no stages. Give some, such as 'performance/token_accuracy>=0.9'.")
    timing = dataclasses.replace(
        selection, signals=selection.for_stages(study.task, stages), skipped={}
    )
    with contextlib.ExitStack() as held:
        with folder.designing():
            held.enter_context(folder.forking(*spec.shard))
            control = training.measure(experiment, timing)
            plan = _plan(experiment, spec, control, stages)
            _check_earlier_forks(folder, plan.stages, descriptions.values())
            _set_aside_unstopped_forks(experiment)
            together = spec.together or devices.current_hardware().lanes
            forks = Forks(experiment, control, plan, descriptions, together)
            timed = [list(stage) for stage in plan.stages]
            asked = forks.names(), forks.horizons()
            folder.write_design(Design(timed, plan.tolerance, plan.keys, *asked, **roles or {}))
        if missing := forks.missing(spec.shard.stretch(forks.pieces())):
            assert control.progress is not None
            say_beside_progress(_cost(plan, missing, max(1, control.progress.step)))
            forks.train(missing)
    if unfinished := folder.unfinished_forks():
        experiment.host.say(
            f"{len(unfinished):,} forks are left to the other shards. The last writes the report."
        )
    return None if unfinished else write_report(RunFolder(folder.path))
