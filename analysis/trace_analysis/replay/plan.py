"""The plan of a replay: for each signal, settings that fit in memory, and the results it lacks.

A `Ledger` knows a signal's stored results. A `Job` adds the checkpoints that wait to be measured.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from trace_analysis.replay import provenance, rounds
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints, Compared, Past
from trace_analysis.replay.clock import Work
from trace_analysis.replay.compile import DoesNotFit
from trace_analysis.replay.meter import (
    Meter,
    Meters,
    Shared,
    adam_at,
    blank_snapshot,
    is_tiny,
    snapshot_for,
)
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal, cost_of, setting_of, with_settings
from trace_analysis.signals.study import Study, Unavailable
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Record, Result, Row
from trace_analysis.store.schemas import Declaration
from trace_jax import devices, trees
from trace_jax.checkpoints.optimisers import AdamState
from trace_jax.models.model import Variables, is_built_in

_TOKENS_OF_A_READ = 80  # going through the parameters takes as long as the arithmetic of so many


class Place(NamedTuple):
    """What a result is stored under, beside its signal's key."""

    step: int
    weights: str
    adam: str | None
    compared: Compared | None


class Ledger:
    """One signal's results under one key, whether they are replayed or measured live.

    Its settings become the folder's own only with their first result. Settings that cannot be
    measured therefore leave the earlier ones standing. A first look stands until the last result.
    """

    def __init__(
        self, journal: Journal, signal: Signal, declaration: Declaration, past: Past | None
    ) -> None:
        self._journal, self._signal, self._declaration = journal, signal, declaration
        self._results, self.past = journal.results(signal.name), past
        self.is_declared = False
        shown = journal.index.signals.get(signal.name)
        self._waits = bool(shown and rounds.is_look(shown) and not rounds.is_look(declaration))

    def steps(self) -> set[int]:
        return {record.step for record in self._results if record.key == self._declaration.key}

    def record(self, step: int) -> Record | None:
        return self._results.find(self._declaration.key, step, self._journal.index.weights[step])

    def needs_correcting(self, record: Record) -> bool:
        return provenance.needs_correcting(self._journal, record, self._signal, self._declaration)

    def snapshot(
        self, step: int, variables: Variables, adam: AdamState | None
    ) -> tuple[Place, Variables]:
        """What the signal is to measure at a step, and where its result will go."""
        snapshot, compared = snapshot_for(self._signal, variables, step, adam), None
        if self.past:
            earlier, compared = self.past.of(step, variables, self.record)
            snapshot = {**snapshot, "earlier": earlier}
        state = trees.digest(adam) if self._signal.needs_adam else None
        return Place(step, self._journal.index.weights[step], state, compared), snapshot

    def store(self, place: Place, result: Result, *, live: bool = False) -> list[Row]:
        key, (step, weights, adam, compared) = self._declaration.key, place
        if self.past and compared and (old := self._results.find(key, step, weights)):
            result, compared = self.past.completed(result, compared, old)
        self._results.add(
            self._journal.writer,
            key,
            step,
            weights,
            result,
            version=provenance.version_of(self._signal),
            adam=adam,
            compared=":".join(compared) if compared else None,
            live=live,
        )
        self.declare()
        return result.rows

    def declare(self) -> None:
        if not (self.is_declared or self._waits):
            self._journal.declare(self._declaration)
            self.is_declared = True

    @property
    def is_shown(self) -> bool:
        shown = self._journal.index.signals.get(self._signal.name)
        return shown is not None and shown.key == self._declaration.key

    def note_change(self) -> None:
        """Before it stores results that a changed variable may have made another signal's."""
        if not self._declaration.changed_midway:
            self._declaration = dataclasses.replace(self._declaration, changed_midway=True)
            self._journal.declare(self._declaration)

    def close(self) -> None:
        if self._waits and self.steps():
            self._waits = False
            self.declare()
        if self.is_declared:
            provenance.declare_after_use(self._journal, self._signal, self._declaration)


class Job:
    """One signal's part of a replay, with the checkpoints that wait to fill its next chunk."""

    def __init__(
        self,
        signal: Signal,
        study: Study,
        checkpoints: Checkpoints,
        meters: Meters,
        is_look: bool = False,
    ) -> None:
        self.signal, self._meters, self._trajectory = signal, meters, checkpoints.trajectory
        self._journal = journal = checkpoints.journal
        self.waiting: dict[Place, tuple[Variables, Shared]] = {}
        self.meter: Meter | None = None
        self.seconds: float | None = None  # for each checkpoint, once one has been timed
        self.is_stopped = False  # for want of time
        self.changes: list[str] = []  # the settings that were changed to fit in memory
        self._share = checkpoints.share
        self.count, self._is_compiling = len(checkpoints.share), False
        self.anchors = checkpoints.anchors(signal)
        loaders = {step: functools.partial(checkpoints.load_anchor, step) for step in self.anchors}
        self._study = dataclasses.replace(study, anchors=loaders)
        digests = {str(step): journal.index.weights[step] for step in self.anchors}
        declaration = provenance.declaration_for(
            journal, signal, self._meter_for, self._trajectory, digests
        )
        steps, past = set(checkpoints.steps), None
        if signal.needs_earlier:
            past = Past(
                journal,
                signal,
                study.like,
                lambda step: step in steps and step not in journal.index.damaged,
                checkpoints.load,
            )
        self.ledger = Ledger(journal, signal, rounds.marked(declaration, is_look), past)
        self.count = len(set(checkpoints.share) - self.ledger.steps()) or self.count

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails with no result, the settings that the run was begun with are dropped."""
        try:
            yield
        except AnchorLost:
            raise
        except Exception:
            if not self.ledger.is_declared:
                requested, prefix = self._journal.index.requested.items(), f"{self.signal.name}."
                self._journal.note_requested(
                    {k: v for k, v in requested if not k.startswith(prefix)}
                )
            raise

    def _meter_for(self, snapshot: Variables) -> Meter:
        self.meter = self.meter or self._meters.of(self.signal, self._study, snapshot, self.count)
        return self.meter

    def missing(self) -> int:
        """How many checkpoints it lacks, as far as is known without loading any."""
        index = self._journal.index
        sound = (step for step in self._share if step not in index.damaged)
        return sum(step not in index.weights or self.lacks(step) for step in sound)

    def work(self) -> Work:
        if not (missing := self.missing()):
            return Work(0, 0)
        with self.attempt():
            meter = self._meter_for(trees.shapes(blank_snapshot(self.signal, self._study)))
        passes = cost_of(self.signal, self._study.model).passes
        return Work(missing, passes * (meter.tokens + _TOKENS_OF_A_READ))

    def results(self, snapshots: Sequence[Variables], shared: Sequence[Shared]) -> list[Result]:
        """Of a chunk. The first is timed, less its compilation. Any thread may call it."""
        assert self.meter is not None
        if self.seconds is not None:
            return self.meter.results(snapshots, shared)
        if self.signal.jit:
            self.meter.compile(snapshots[0])
        start, results = time.perf_counter(), self.meter.results(snapshots, shared)
        self.seconds = (time.perf_counter() - start) / len(snapshots)
        return results

    def check_fits(self) -> None:
        """Raises `DoesNotFit`. A small program is left to be compiled beside the others."""
        # Tracing every signal before any compiles would leave a core idle through a short run.
        is_small = is_ours(self.signal) and is_built_in(self._study.model) and is_tiny(self._study)
        if self.signal.jit and not is_small:
            example = trees.shapes(blank_snapshot(self.signal, self._study))
            meter = self._meter_for(example)
            if 2 * meter.rough_bytes(example) > devices.free_memory():
                meter.compile(example)

    def lacks(self, step: int) -> bool:
        record, past = self.ledger.record(step), self.ledger.past
        if record is None or (past and past.outdates(record)):
            return True
        outdated = self.ledger.needs_correcting(record)
        if not self.signal.needs_adam or (record.adam is None and not outdated):
            return outdated
        # A state that is gone since, as older ones are, leaves the result standing.
        try:
            adam = adam_at(self.signal, self._trajectory, step, self._study.like)
        except Unavailable:
            # `train` probed the optimiser, which a later replay does not have. If the result is
            # outdated, `enqueue` meets this again, and has the signal skipped with the reason.
            return outdated
        return adam is not None and (outdated or trees.digest(adam) != record.adam)

    def wants(self, step: int) -> bool:
        return not self.is_stopped and self.lacks(step)

    def enqueue(self, step: int, variables: Variables, shared: Shared) -> bool:
        """Returns whether the chunk is full."""
        adam = adam_at(self.signal, self._trajectory, step, variables)
        place, snapshot = self.ledger.snapshot(step, variables, adam)
        with self.attempt():
            meter = self._meter_for(snapshot)
        # Otherwise a worker would wait for another's compilation, while more remain to be done.
        if not self._is_compiling:
            self._meters.compile_soon(meter, snapshot)
            self._is_compiling = True
        self.waiting[place] = snapshot, shared
        return len(self.waiting) >= meter.chunk


def _leaner_ways(signal: Signal, study: Study, given: Collection[str]) -> list[Signal]:
    """The signal, and then ways to measure the same thing in less memory and more time."""
    ways = [signal]
    for change in cost_of(signal, study.model).leaner:
        if not any(f"{signal.name}.{name}" in given for name in change):
            ways.append(with_settings(ways[-1], change))
    return ways


def _changes(asked: Signal, chosen: Signal) -> list[str]:
    names = [] if chosen is asked else [f.name for f in dataclasses.fields(asked.settings)]
    changed = [name for name in names if setting_of(chosen, name) != setting_of(asked, name)]
    return [f"{asked.name}.{name}={setting_of(chosen, name)}" for name in changed]


def _first_that_fits(jobs: list[Job], study: Study) -> Job:
    """A job whose copies of the parameters would take half the memory is the last resort."""
    most = devices.free_memory() / 2 / max(1, trees.size_in_bytes(study.like["params"]))
    *others, last = [job for job in jobs if cost_of(job.signal, study.model).copies <= most] or jobs
    for job in others:
        with contextlib.suppress(DoesNotFit):
            job.check_fits()
            return job
    last.check_fits()
    return last


def plan(
    signal: Signal,
    given: Collection[str],
    study: Study,
    checkpoints: Checkpoints,
    meters: Meters,
    admit: Callable[[Job], None],
    is_look: bool = False,
) -> Job:
    """With settings that the folder has results of, or else with the first that fit in memory.

    A setting among `given`, which are written as `signal.field`, is never changed. `admit` can
    refuse the job before anything of it is compiled.
    """
    jobs = []
    for way in _leaner_ways(signal, study, given):
        jobs.append(job := Job(way, study, checkpoints, meters, is_look))
        if job.ledger.steps():
            job.ledger.declare()
            admit(job)
            break
    else:
        admit(jobs[0])
        with job.attempt():
            job = _first_that_fits(jobs, study)
        chosen = " and ".join(_changes(signal, job.signal))
        notes = [f"To fit in memory, {chosen} was chosen."] if chosen else []
        checkpoints.journal.note_caveats(f"memory {signal.name}", notes)
    if signal.needs_earlier:
        checkpoints.look_before_share()
    job.changes = _changes(signal, job.signal)
    return job


def is_up_to_date(
    signal: Signal, given: Collection[str], study: Study, checkpoints: Checkpoints, meters: Meters
) -> bool:
    """Whether a replay would leave its results as they are, at the steps that the folder knows."""
    index = checkpoints.journal.index
    with contextlib.suppress(Unavailable):
        for way in _leaner_ways(signal, study, given):
            if (job := Job(way, study, checkpoints, meters)).ledger.steps():
                known = index.weights.keys() & checkpoints.steps
                return job.ledger.is_shown and not any(map(job.lacks, known))
    return is_ours(signal) and signal.name in index.skips  # a user's may have been mended
