"""Measuring what a folder lacks: on saved checkpoints, or live while a model trains.

In a replay, some threads read checkpoints, some measure, and the caller's stores. Only a few chunks
of checkpoints are ever held in memory.
"""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trace_analysis.heartbeat import beating, doing, showing
from trace_analysis.replay import lineage, provenance, rounds, trainer_log
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints, Past, Read
from trace_analysis.replay.clock import Clock, in_words
from trace_analysis.replay.compile import DoesNotFit
from trace_analysis.replay.meter import Forwards, Meter, Meters, Shared, adam_for, in_this_precision
from trace_analysis.replay.plan import Job, Ledger, Place, is_up_to_date, plan
from trace_analysis.replay.rounds import Round
from trace_analysis.selection import Selection
from trace_analysis.shards import ALONE, Shard
from trace_analysis.signals.checking import PutOffCheck
from trace_analysis.signals.registry import BUILT_IN, is_ours
from trace_analysis.signals.signal import Signal, reads_other_checkpoints
from trace_analysis.signals.study import Study, Unavailable
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import RunFolder, replaying
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Measured, Result
from trace_analysis.store.schemas import Declaration
from trace_analysis.store.stored_run import StoredRun
from trace_data.progress import progress_bar, say_beside_progress
from trace_jax import Trajectory, devices, trees
from trace_jax.errors import TraceError, require
from trace_jax.host import cores
from trace_jax.models.model import PyTorchModel, Variables

_MOST_THREADS = 4
_COPIES_IN_A_JOB = 64  # of the parameters, in the hungriest signal


def measure(
    folder: RunFolder,
    study: Study,
    trajectory: Trajectory,
    selection: Selection,
    warn: lineage.Warn,
    *,
    caveats: Sequence[str] | None = None,
    stages: Sequence[str] | None = None,
    continues: bool | None = None,
    shard: Shard = ALONE,
    meters: Meters | None = None,
    accepted: Callable[[], None] = lambda: None,
    minutes: float | None = None,
    report: Callable[[], object] | None = None,
) -> StoredRun:
    """Replay into a folder that exists, write `metrics.csv`, and warn of what the user should know.

    `caveats` about the model, and `stages`, replace the folder's own where they are given.
    `accepted` is called once the folder has taken the checkpoints for its own. The selection's
    optional signals keep within `minutes`. `report` is called whenever there are new results to
    show while more are to come. Shards must all do the same, so they have no use for either.
    """
    with contextlib.ExitStack() as held:
        held.enter_context(beating(isinstance(study.model, PyTorchModel)))
        held.enter_context(doing("Checking the checkpoints"))
        # In one order for all, so that no two replays can wait for each other.
        for name in sorted(signal.name for signal in selection.signals):
            held.enter_context(replaying(folder.path, name, shard, say_beside_progress))
        # Workers take turns to make sure that the folder is about this trajectory and model.
        with folder.claiming():
            checkpoints = Checkpoints(trajectory, journal := Journal(folder), shard)
            if folder.manifest().trained_here:
                lineage.check_own(checkpoints, study.like)
            else:
                lineage.take_up(checkpoints, continues, warn)
                trainer_log.join(checkpoints)
            journal.note_model(provenance.identify_model(journal, study, trajectory))
        accepted()
        if caveats is not None:
            journal.note_caveats("model", caveats)
        if stages is not None:
            journal.note_stages(stages)
        meters = meters or held.enter_context(Meters(study))
        _replay(checkpoints, study, selection, meters, minutes, report)
    run = refresh_csv(folder)
    for message in (*run.index.damaged.values(), *run.warnings):
        warn(message)
    return run


def has_measured(
    folder: RunFolder, study: Study, trajectory: Trajectory, selection: Selection
) -> bool:
    """Whether `measure` would change no result at the steps that the folder knows."""
    checkpoints, given = Checkpoints(trajectory, Journal(folder)), selection.settings
    with Meters(study) as meters:
        return all(is_up_to_date(s, given, study, checkpoints, meters) for s in selection.signals)


def _replay(
    checkpoints: Checkpoints,
    study: Study,
    selection: Selection,
    meters: Meters,
    minutes: float | None,
    report: Callable[[], object] | None,
) -> None:
    """Bring the signals' results up to date. Other replays and a trainer may be at work too."""
    journal, skipped = checkpoints.journal, selection.skipped
    for step in journal.index.damaged.keys() - set(checkpoints.steps):
        journal.note_damage(step, "")
    # A user's signals are not remembered by name, so nothing else would ever clear their notes.
    for name in [*(name for name in journal.index.skips if name not in BUILT_IN), *skipped]:
        journal.note_skip(name, skipped.get(name, ""))
    journal.note_signals(names := [signal.name for signal in selection.signals])
    if checkpoints.shard != ALONE:
        journal.note_due(names, checkpoints.steps)
        minutes = None
    first = [] if minutes is None else rounds.answering(selection.signals)
    order, trajectory = (
        _rounds(checkpoints, study, selection, first, minutes, report),
        checkpoints.trajectory,
    )
    with contextlib.ExitStack() as held:
        if len(order) > 1 and rounds.is_downloaded(trajectory):
            trajectory = held.enter_context(rounds.keeping(trajectory))
        optional = set(selection.optional).difference(signal.name for signal in first)
        clock = Clock(journal.folder, study, trajectory, minutes, optional)
        checkpoints = dataclasses.replace(checkpoints, trajectory=trajectory)
        replay = _Replay(checkpoints, study, selection.settings, meters, clock, report)
        replay.measure(order[0], is_first=True)
        if order[1:]:
            replay.report_news()
        for later in order[1:]:
            replay.measure(later, is_first=False)
    if checkpoints.shard == ALONE:
        run, own = StoredRun(journal.folder), journal.index.due.keys() - BUILT_IN
        journal.note_due([*names, *(name for name in own if not run.records(name))], [])


def _rounds(
    checkpoints: Checkpoints,
    study: Study,
    selection: Selection,
    first: Sequence[Signal],
    minutes: float | None,
    report: Callable[[], object] | None,
) -> list[Round]:
    """One for a small model, whose signals are then compiled side by side."""
    signals, trajectory = selection.signals, checkpoints.trajectory
    is_long = isinstance(study.model, PyTorchModel) or minutes is not None
    if not (is_long and signals and checkpoints.shard == ALONE):
        return [Round(signals)]
    order = [Round(first)] if first else []
    order += rounds.by_cost([signal for signal in signals if signal not in first], study.model)
    if rounds.is_downloaded(trajectory) and not rounds.has_room_to_keep(trajectory, study.like):
        return [Round([signal for one in order for signal in one.signals])]
    index, count = checkpoints.journal.index, len(checkpoints.steps)
    return [*(rounds.first_look(first, study, index, count) if report else ()), *order]


@dataclasses.dataclass
class _Replay:
    """What the rounds of one replay share."""

    checkpoints: Checkpoints
    study: Study
    given: Collection[str]  # the settings that may not be changed
    meters: Meters
    clock: Clock
    report: Callable[[], object] | None
    has_news: bool = False  # that no report shows
    has_checked_products: bool = False

    def report_news(self) -> None:
        if self.report and self.has_news:
            self.report()
        self.has_news = False

    def measure(self, one: Round, *, is_first: bool) -> None:
        while True:
            with contextlib.suppress(AnchorLost):
                jobs = self._once(one, is_first)
                break
        damaged = self.checkpoints.journal.index.damaged
        require(
            len(damaged) < len(self.checkpoints.steps),
            f"No checkpoint can be read. {next(iter(damaged.values()), '')}",
        )
        self.has_news |= is_first or any(job.seconds is not None for job in jobs)

    def _once(self, one: Round, is_first: bool) -> list[Job]:
        journal, clock = self.checkpoints.journal, self.clock
        clock.begin_round()
        jobs = [job for signal in one.signals if (job := self._planned(signal, one.is_look))]
        if jobs or is_first:  # the first round also learns which checkpoints are sound
            _run_jobs(jobs, self.checkpoints, self.study, clock, self._title(one, jobs))
        for job in jobs:
            job.ledger.close()
            if job.is_stopped and (missing := job.missing()):
                name, seconds = job.signal.name, job.seconds or 0
                journal.note_skip(name, clock.why_stopped(name, missing, missing * seconds))
        if any(step in journal.index.damaged for job in jobs for step in job.anchors):
            raise AnchorLost
        return jobs

    def _title(self, one: Round, jobs: Sequence[Job]) -> str:
        if not (jobs and isinstance(self.study.model, PyTorchModel)):
            return "replay"
        names = ", ".join(job.signal.name for job in jobs)
        return f"first look at {names}" if one.is_look else names

    def _planned(self, signal: Signal, is_look: bool) -> Job | None:
        """None if it is skipped. A default that does not fit in memory stops no other."""
        skipped = (Unavailable, DoesNotFit) if signal.name in self.clock.optional else Unavailable
        try:
            with doing(f"Preparing {signal.name}"):
                return plan(
                    signal,
                    self.given,
                    self.study,
                    self.checkpoints,
                    self.meters,
                    self._admit,
                    is_look,
                )
        except skipped as reason:
            self.checkpoints.journal.note_skip(signal.name, str(reason).rstrip("."))
            return None

    def _admit(self, job: Job) -> None:
        signal, model, check = job.signal, self.study.model, self.study.rounding
        is_slow = isinstance(model, PyTorchModel) and rounds.is_costly(signal, model)
        if (is_slow or signal.name in self.clock.optional) and (work := job.work()).checkpoints:
            seconds = self.clock.book(signal.name, work)
            if is_slow:  # even its first checkpoint may take long
                say_beside_progress(f"{signal.name} may take {in_words(seconds)}.")
        self.report_news()  # only now, since the caller reports by itself if no more is to come
        if (
            signal.needs_hessian
            and isinstance(check, PutOffCheck)
            and not self.has_checked_products
        ):
            with doing("Checking the Hessian-vector products"):
                caveats = check.caveats(self.checkpoints.trajectory)
            self.checkpoints.journal.note_caveats("products", caveats)
            self.has_checked_products = True


def _announce(job: Job) -> None:
    """What its checkpoints will take, once the first has been timed."""
    assert job.meter is not None and job.seconds is not None
    facts, largest = [f"{job.meter.tokens:,} tokens", *job.changes], job.meter.largest
    if largest.spread_over > 1 or largest.planned_bytes > devices.HOST_BUDGET_BYTES:
        spread = f" on each of {largest.spread_over} devices" if largest.spread_over > 1 else ""
        facts.append(devices.in_words(largest.planned_bytes) + spread)
    time = in_words(job.count * job.seconds)
    say_beside_progress(f"{job.signal.name}: {', '.join(facts)}; roughly {time} in all.")


def _run_jobs(
    jobs: list[Job], checkpoints: Checkpoints, study: Study, clock: Clock, title: str
) -> None:
    # As many as the cores and the memory allow. XLA seldom fills a CPU from one small program.
    room = 4 * devices.memory_budget() // (_COPIES_IN_A_JOB * 4 * trees.count(study.like))
    threads = max(1, min(cores(), _MOST_THREADS, room))
    is_host = devices.current_hardware().is_host
    # An accelerator takes one chunk at a time, and must find the next one loaded.
    queue = threads if is_host else max(1, 2 * len(jobs))
    # A user's loader may not be safe beside itself.
    ahead = threads if checkpoints.journal.folder.manifest().trained_here else 0
    # The next checkpoint of a large model would take memory that no plan has counted.
    if trees.size_in_bytes(study.like) > devices.HOST_BUDGET_BYTES:
        queue = ahead = 0
    running: dict[Future[list[Result]], tuple[Job, list[Place]]] = {}
    unannounced = [job for job in jobs if job.signal.cost and isinstance(study.model, PyTorchModel)]

    def submit(job: Job, pool: ThreadPoolExecutor) -> None:
        chunk, job.waiting = job.waiting, {}
        snapshots, shared = zip(*chunk.values(), strict=True)
        future = pool.submit(in_this_precision(job.results), snapshots, shared)
        running[future] = job, list(chunk)

    def collect(leave: int) -> None:
        """Store what is finished, and wait until no more than `leave` chunks are not."""
        while (finished := [f for f in running if f.done()]) or len(running) > leave:
            for future in finished:
                job, places = running.pop(future)
                with job.attempt():
                    results = future.result()
                for place, result in zip(places, results, strict=True):
                    job.ledger.store(place, result)
                bar.update(len(places))
                if job in unannounced:
                    unannounced.remove(job)
                    _announce(job)
                if job.signal.name in clock.optional and clock.left < (job.seconds or 0):
                    job.is_stopped = True
            if len(running) > leave:
                concurrent.futures.wait(running, return_when="FIRST_COMPLETED")

    with (
        _pool(threads) as on_host,
        _pool(1) as on_accelerator,
        progress_bar(title, len(jobs) * len(checkpoints.share), "result") as bar,
        showing(bar.refresh),
    ):
        try:
            for job in _full_jobs(jobs, checkpoints, ahead, bar):
                if not is_ours(job.signal):
                    # A user's code may not be safe beside itself: batched LAPACK, for one, is not.
                    collect(leave=0)
                submit(job, on_accelerator if job.signal.jit and not is_host else on_host)
                collect(leave=queue)
        except TraceError:
            collect(leave=0)
            raise
        collect(leave=0)


def _full_jobs(jobs: list[Job], checkpoints: Checkpoints, ahead: int, bar: Any) -> Iterator[Job]:
    """Give each checkpoint to the jobs that lack it, and yield each job as its chunk fills."""
    try:
        for step, variables in _loaded(jobs, checkpoints, ahead):
            full, shared = [], Shared()
            for job in list(jobs):
                try:
                    if variables is None or not job.wants(step):
                        bar.update()
                    elif job.enqueue(step, variables, shared):
                        full.append(job)
                except Unavailable as reason:
                    jobs.remove(job)
                    checkpoints.journal.note_skip(job.signal.name, str(reason))
                    bar.total -= len(checkpoints.share)
            yield from full
    except TraceError:  # such as a failed download; what came before it is still measured
        yield from (job for job in jobs if job.waiting)
        raise
    yield from (job for job in jobs if job.waiting)


def _loaded(
    jobs: list[Job], checkpoints: Checkpoints, ahead: int
) -> Iterator[tuple[int, Variables | None]]:
    """Each step, with its variables if some signal lacks it. New ones are read `ahead` of time."""
    steps, begun = checkpoints.share, dict[int, Future[Read] | None]()
    with _pool(max(1, ahead)) as readers:
        for place, step in enumerate(steps):
            for coming in (s for s in steps[place + 1 : place + 1 + ahead] if s not in begun):
                is_new = not checkpoints.unchanged(coming)
                begun[coming] = readers.submit(checkpoints.read, coming) if is_new else None
            done = checkpoints.unchanged(step) and not any(job.wants(step) for job in jobs)
            reading = begun.pop(step, None)
            yield step, None if done else checkpoints.load(step, reading)


@contextlib.contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class LiveSignals:
    """Signals compiled for one checkpoint at a time. Seeds and forks of a study share them."""

    def __init__(self, study: Study, signals: Sequence[Signal], repeatable: bool = False) -> None:
        self.study, self._repeatable, self.meters = study, repeatable, dict[str, Meter]()
        options = devices.current_hardware().repeatable if repeatable else {}
        self._forwards = Forwards(study.model, 1, options)
        for signal in signals:
            self.prepare(signal)

    def prepare(self, signal: Signal) -> None:
        """Call it again after a change to a value that a compiled signal has read."""
        require(
            not reads_other_checkpoints(signal),
            f"The signal {signal.name!r} reads other checkpoints, so it cannot be measured "
            "during training. Replay it afterwards.",
        )
        study, forwards = self.study, self._forwards
        self.meters[signal.name] = Meter(
            signal, study, study.like, chunk=1, forwards=forwards, repeatable=self._repeatable
        )

    def declarations(self, journal: Journal, at_hand: Trajectory) -> dict[str, Declaration]:
        """Notes the model. `at_hand` has the weights on which old results can be checked."""
        journal.note_model(provenance.identify_model(journal, self.study, at_hand))

        def of(meter: Meter) -> Declaration:
            return provenance.declaration_for(
                journal, meter.signal, lambda _: meter, at_hand, {}, live=True
            )

        return {name: of(meter) for name, meter in self.meters.items()}


class LiveLog:
    """Where one run's live measurements go. The caller holds the folder's `training` lock."""

    def __init__(
        self,
        journal: Journal,
        follower: lineage.Follower,
        signals: LiveSignals,
        declarations: Mapping[str, Declaration],
    ) -> None:
        self._journal, self._follower, self._meters = journal, follower, signals.meters
        self._seen: dict[int, str] = {}  # the weights at each step that was measured here
        self._ledgers: dict[str, Ledger] = {}
        for name, meter in self._meters.items():
            signal, like = meter.signal, signals.study.like
            past = Past(journal, signal, like, self._was_seen) if signal.needs_earlier else None
            self._ledgers[name] = Ledger(journal, signal, declarations[name], past)

    def _was_seen(self, step: int) -> bool:
        return self._seen.get(step) == self._journal.index.weights[step]

    def measure(
        self, step: int, variables: Variables, optimiser_state: Any, *, reuse: bool = False
    ) -> list[Measured]:
        """Measure and store. With `reuse`, a result that is already stored stands as it is."""
        self._seen[step] = trees.digest(variables)
        self._follower.arrive(step, self._seen[step])
        found, shared = [], Shared()
        for name, ledger in self._ledgers.items():
            meter = self._meters[name]
            try:
                adam = adam_for(meter.signal, optimiser_state, variables)
            except Unavailable as reason:
                self._journal.note_skip(name, str(reason))
                continue
            place, snapshot = ledger.snapshot(step, variables, adam)
            if reuse and (record := ledger.record(step)) and not ledger.needs_correcting(record):
                rows = record.rows()
                ledger.declare()
            else:
                rows = ledger.store(place, *meter.results([snapshot], [shared]), live=True)
            found += [Measured(step, name, row) for row in rows]
        return found

    def note_change(self, signal: str) -> None:
        """The user has changed something that it reads, and it is to measure again."""
        self._ledgers[signal].note_change()

    def close(self, edited: Collection[str] = ()) -> None:
        """`edited` names the signals that read something which the user changed meanwhile."""
        for name, ledger in self._ledgers.items():
            if name not in edited:
                ledger.close()
