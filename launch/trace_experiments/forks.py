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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from trace_analysis.findings.plasticity import STOPPED_STATISTICS, basis_of
from trace_analysis.findings.stages import Stage
from trace_analysis.replay.run import LiveSignals
from trace_analysis.report import write_report
from trace_analysis.selection import as_stages
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import Changed, RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Measured, collect
from trace_analysis.store.schemas import FORMAT_VERSION, Declaration, Design, Progress
from trace_analysis.store.stored_run import StoredRun
from trace_data.progress import say_beside_progress
from trace_data.training_data import TrainingData
from trace_experiments import hosts, training
from trace_experiments.experiment import Experiment
from trace_experiments.fork_changes import changes_asked, described
from trace_experiments.fork_plans import Plan, plan_forks, signals_named
from trace_experiments.forkable import Forkable
from trace_experiments.recording import Job, StateStore
from trace_experiments.releases import let_statistics_run
from trace_experiments.spec import Freezing
from trace_jax import devices, trees
from trace_jax.computation import library_versions
from trace_jax.errors import require
from trace_jax.host import cores
from trace_jax.models.parts import layer_names
from trace_jax.training.interventions import Intervention
from trace_jax.training.optimiser import TrainState
from trace_jax.training.statistics import beside_params


def _twin_name(base: TrainState, replicate: int, width: int, kind: str, data: str) -> str:
    """It stands for the state and for all that is known to change a program's rounding."""
    threads = cores() if devices.current_hardware().is_host else None
    machine = jax.devices()[0].device_kind, jax.device_count(), threads
    facts = trees.digest(base), width, machine, kind, library_versions(), *filter(None, [data])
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


@contextlib.contextmanager
def _holding(forks: Iterable[RunFolder]) -> Iterator[None]:
    """Their locks, which every worker takes in one order."""
    with contextlib.ExitStack() as held:
        for fork in sorted(forks, key=lambda fork: fork.path) if hosts.is_writer() else ():
            held.enter_context(fork.training(wait=True))
        yield


class Piece(NamedTuple):
    """Forks of one kind of intervention, which share a twin."""

    step: int
    replicate: int
    interventions: Sequence[Intervention]


@dataclasses.dataclass(frozen=True)
class Forks:
    """The forks of one study. `descriptions` has that of each intervention that is asked for."""

    source: Forkable
    run: StoredRun
    plan: Plan
    descriptions: Mapping[Intervention, dict[str, Any]]
    together: int  # the most that train side by side
    _live: dict[Intervention | None, LiveSignals] = dataclasses.field(default_factory=dict)

    @property
    def experiment(self) -> Experiment:
        return self.source.experiment

    def _basis(self, step: int) -> dict[str, str]:
        return basis_of(self.run, self.source.digest, step)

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
        return min(
            plan.cadence.last, max(plan.until, max([step, *filter(None, times)]) + plan.wait)
        )

    def _first_unmeasured(self, fork: StoredRun, last: int) -> int:
        """How far the fork has all the measurements that the plan asks of it."""
        have = [
            {record.step for record in fork.records(name, key) if record.only is None}
            for name, key in self.plan.keys.items()
        ]
        start = fork.manifest.fork_step or 0
        due = sorted(step for step in self.plan.cadence.measured if start < step <= last)
        return next((step for step in due if not all(step in steps for steps in have)), last + 1)

    def _is_measured(self, fork: StoredRun, last: int) -> bool:
        """Whether what it has run so far was measured as the plan asks."""
        reached = min(fork.progress.step, last) if fork.progress else 0
        under_these_keys = fork.keys.items() >= self.plan.keys.items()
        return under_these_keys and self._first_unmeasured(fork, last) > reached

    def _has_ended(self, folder: RunFolder, last: int) -> bool:
        at, until = folder.progress(), self.plan.until
        ended = at is not None and (at.status == "diverged" or at.reaches(last, until))
        return ended and self._is_measured(StoredRun(folder), last)

    def _is_done(self, fork: RunFolder, step: int) -> bool:
        if not (fork.exists and self._basis(step).items() <= fork.manifest().config.items()):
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

    def _signals(self, change: Intervention) -> LiveSignals:
        """A fork is measured under its clamp. All other forks share one program."""
        study, signals = self.experiment.study, signals_named(self.experiment, [*self.plan.keys])
        model = change.measuring(study.model)
        if (which := None if model is study.model else change) not in self._live:
            study = dataclasses.replace(study, model=model)
            self._live[which] = LiveSignals(study, signals, self.source.repeatable)
        return self._live[which]

    def _prepare(
        self,
        fork: RunFolder,
        base: TrainState,
        change: Intervention,
        replicate: int,
        twin: str,
        last: int,
    ) -> int:
        """Make the folder ready to train in. Gives the last step from which it may resume."""
        source, run, plan, step = self.source, self.run, self.plan, int(base.step)
        # Also for constants, which a report cannot tell from running statistics.
        noted = (STOPPED_STATISTICS if beside_params(base.variables) else {}) | self._basis(step)
        fork.create(
            dataclasses.replace(
                run.manifest,
                format_version=FORMAT_VERSION,
                config=run.manifest.config | {"repeatable": source.repeatable} | noted,
                versions=run.manifest.versions | {"devices": devices.described()},
                parent="../.." if twin else "../../..",
                fork_step=step,
                intervention=self.descriptions[change] if twin else described(source, change),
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
        fork.amend(twin=twin, horizon=last, config=stored.manifest.config | noted)
        return min(self._first_unmeasured(stored, last), last)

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
        source, run, plan, step = self.source, self.run, self.plan, int(base.step)
        resume_by = last
        if hosts.is_writer():
            resume_by = self._prepare(fork, base, change, replicate, twin, last)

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
            seed=source.seed_of(replicate),
            cadence=plan.cadence._replace(last=last),
            stages=plan.stages,
            stop_early=True,
            live=self._signals(change),
            declare=declare,
            resume_by=resume_by,
            inherited=self._inherited(step),
            intervention=change,
            not_before=plan.until,
            measured=source.origin.measured,
        )

    def train(self, missing: Sequence[Piece]) -> None:
        """Other workers may want the same twin. Whoever comes second waits, and finds it done."""
        source, experiment = self.source, self.experiment

        def finish(jobs: Sequence[Job], label: str, width: int) -> None:
            diverged = training.train_jobs(source.trainer, jobs, experiment, label, width)
            for job, error in diverged.items():
                experiment.host.warn(
                    f"{job.folder.path.name} diverged at step {error.step}, so it is censored."
                )
            for job in jobs if hosts.is_writer() else ():
                refresh_csv(job.folder)

        saved = None
        for step, replicate, left in missing:
            if saved is None or saved.step != step:
                saved = source.origin.state_at(step)
            base = source.origin.redrawn(saved, source.seed_of(replicate))
            unchanged, last = left[0].twin(), self.plan.cadence.last
            width = min(self.together, len(self._by_kind[unchanged.kind]))
            name = _twin_name(base, replicate, width, unchanged.kind, source.digest)
            where = f"at {step // experiment.unit}"
            if replicate:
                where += f", replicate {replicate}"
            with _holding([twin := self.run.folder.twin(name)]):
                job = self._job(twin, base, unchanged, replicate, "", last)
                finish([job], f"twin {where}", width)
                last = hosts.largest(self._horizon(twin, step) if hosts.is_writer() else 0)
            for group in self._in_groups(left):
                forks = self._folders(Piece(step, replicate, group))
                with _holding(forks.values()):
                    jobs = [self._job(f, base, x, replicate, name, last) for x, f in forks.items()]
                    finish(jobs, f"fork {', '.join(x.name for x in group)} {where}", width)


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


def _cost(plan: Plan, missing: Sequence[Piece], trained: int) -> str:
    """Were each twin to complete its stages when the run did."""
    end, likely, most = max([plan.until, *plan.completions.values()]), 0, 0
    for step, _, forks in missing:
        last = plan.cadence.last - step
        on_time = min(last, max(0, end - step))
        likely += (len(forks) + 1) * on_time
        longest = last if plan.wait is None else min(last, on_time + plan.wait)
        most += on_time + len(forks) * longest
    count = sum(len(piece.interventions) for piece in missing)
    text = f"Forks to train: {count:,}, and twins: {len(missing):,}. That is "
    if likely == most:
        return f"{text}{most:,} steps, {most / trained:.1f} times the run's own."
    return (
        f"{text}about {likely:,} steps if no stage is delayed, and {most:,} if every fork is given "
        f"up: {likely / trained:.1f} to {most / trained:.1f} times the run's own."
    )


def _design(forks: Forks, earlier: Design | None, roles: Mapping[str, Any]) -> Design:
    """Forks that are only timed leave the final scores of earlier ones on show."""
    plan, source = forks.plan, forks.source
    scores, until = plan.scored, plan.until
    if earlier and not until:
        scores, until = earlier.scores, earlier.until
    return Design(
        stages=[list(stage) for stage in plan.stages],
        tolerance=plan.tolerance,
        keys=plan.timed,
        forks=forks.names(),
        horizons=forks.horizons(),
        scores=scores,
        until=until,
        not_before=plan.until,
        data=source.digest,
        assumed=list(source.origin.assumed),
        **roles,
    )


def _side_by_side(source: Forkable, asked: int) -> int:
    if hosts.is_alone():
        return asked or (devices.lanes_for(source.origin.updater.params) if source.is_ours else 1)
    require(
        asked <= 1,
        "Several hosts share one fork at a time. Leave out --together, or deal the forks out with "
        "--shard.",
    )
    return 1


def _check_same_work(forks: Forks, missing: Sequence[Piece]) -> None:
    """Hosts that took different steps would wait for each other forever, or mix two forks."""
    pieces = [(step, replicate, [x.name for x in left]) for step, replicate, left in missing]
    work = pieces, forks.plan.cadence.last, forks.source.digest
    require(
        hosts.agree_on(hashlib.sha256(repr(work).encode()).digest()),
        "The hosts find different forks to train. Give each the same command but for "
        "--host_index, and the run folder on a file system that they share.",
    )


def with_every_layer(experiment: Experiment, spec: Freezing) -> Freezing:
    """The paper's study: where no part is named, each layer but the head is frozen in turn."""
    require(
        experiment.checkpoints is None,
        "`freeze` needs a run that trace-jax trained. For a Trainer's, use `fork` with --frozen "
        "and --data.",
    )
    layers = layer_names(experiment.study.model.groups, experiment.shapes["params"])
    return dataclasses.replace(spec, frozen=spec.frozen or [x for x in layers if x != "head"])


def run_forks(
    experiment: Experiment,
    spec: Freezing,
    data: TrainingData | None = None,
    *,
    stages: Sequence[Stage] = (),
    roles: Mapping[str, Any] | None = None,
) -> Path | None:
    """Returns the report, once no worker has a fork left.

    `explain` gives `stages` in place of the spec's, and `roles`, more fields of the `Design`.
    """
    folder, source = experiment.folder, Forkable(experiment, data)
    origin, descriptions = source.origin, changes_asked(source, spec)
    stages = stages or as_stages(spec.stages)
    experiment.selection.check_stages(experiment.study, stages)
    with contextlib.ExitStack() as held:
        with folder.designing():
            if hosts.is_writer():
                held.enter_context(folder.forking(*spec.shard))
            control, plan = plan_forks(source, spec, stages)
            _check_earlier_forks(folder, plan.stages, descriptions.values())
            if source.is_ours:
                _set_aside_unstopped_forks(experiment)
            forks = Forks(source, control, plan, descriptions, _side_by_side(source, spec.together))
            if hosts.is_writer():
                folder.write_design(_design(forks, folder.design(), roles or {}))
        missing = forks.missing(spec.shard.stretch(forks.pieces()))
        _check_same_work(forks, missing)
        if missing:
            for sentence in (*origin.assumed, _cost(plan, missing, max(1, origin.last))):
                say_beside_progress(sentence)
            forks.train(missing)
    if not hosts.is_writer():
        return None
    if unfinished := folder.unfinished_forks():
        experiment.host.say(
            f"{len(unfinished):,} forks are left to the other shards. The last writes the report."
        )
    return None if unfinished else write_report(RunFolder(folder.path))
