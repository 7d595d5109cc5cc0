"""The replay loop: run signals over a trajectory, computing only what is missing."""

import contextlib

from trace_analysis.replay import identity, lineage
from trace_analysis.replay.checkpoints import AnchorLost, Checkpoints
from trace_analysis.replay.fitting import announce, fitting_job
from trace_analysis.replay.meters import Meters
from trace_analysis.replay.workers import run_jobs
from trace_analysis.selection import Selection
from trace_analysis.shards import ALONE, Shard
from trace_analysis.signals.registry import BUILT_IN
from trace_analysis.signals.signal import Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.stored_run import StoredRun
from trace_jax import Trajectory
from trace_jax.errors import require


def begin(
    folder: RunFolder,
    study: Study,
    trajectory: Trajectory,
    warn: lineage.Warn,
    continues: bool | None = None,
    shard: Shard = ALONE,
) -> Checkpoints:
    """Make sure that the folder is about this trajectory and model. Workers take turns here."""
    with folder.claiming():
        checkpoints = Checkpoints(trajectory, journal := Journal(folder), shard)
        if folder.manifest().trained_here:
            lineage.check_own(checkpoints, study.like)
        else:
            lineage.take_up(checkpoints, continues, warn)
        journal.note_model(identity.identify_model(journal, study, trajectory))
    return checkpoints


def _replay_once(
    checkpoints: Checkpoints, study: Study, selection: Selection, meters: Meters
) -> None:
    jobs = []
    for signal in selection.signals:
        try:
            jobs.append(job := fitting_job(signal, selection.settings, study, checkpoints, meters))
        except Unavailable as reason:
            checkpoints.journal.note_skip(signal.name, str(reason))
        else:
            job.begin()
            announce(job, study, checkpoints)
    run_jobs(jobs, checkpoints, study, meters)
    for job in jobs:
        job.finish()
    if any(step in checkpoints.journal.index.damaged for job in jobs for step in job.anchors):
        raise AnchorLost


def replay(checkpoints: Checkpoints, study: Study, selection: Selection, meters: Meters) -> None:
    """Bring the signals' results up to date. Other replays and a trainer may be at work too."""
    journal, signals, skipped = checkpoints.journal, selection.signals, selection.skipped
    for step in journal.index.damaged.keys() - set(checkpoints.steps):
        journal.note_damage(step, "")
    # Your own signals are not remembered by name, so nothing else would ever clear their notes.
    for name in [*(name for name in journal.index.skips if name not in BUILT_IN), *skipped]:
        journal.note_skip(name, skipped.get(name, ""))
    journal.note_signals(names := [signal.name for signal in signals])
    if checkpoints.shard != ALONE:
        journal.note_due(names, checkpoints.steps)
    while True:
        with contextlib.suppress(AnchorLost):
            _replay_once(checkpoints, study, selection, meters)
            break
    if checkpoints.shard == ALONE:
        run, own = StoredRun(journal.folder), journal.index.due.keys() - BUILT_IN
        journal.note_due([*names, *(name for name in own if not run.records(name))], [])
    damaged = journal.index.damaged
    require(
        len(damaged) < len(checkpoints.steps),
        f"No checkpoint can be read. {next(iter(damaged.values()), '')}",
    )
