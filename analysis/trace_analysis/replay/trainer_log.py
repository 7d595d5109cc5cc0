"""A Trainer's log joins the run folder of its checkpoints.

It is read from inside the last checkpoint, and kept under the digest of that one's weights. So it
is shown just while they are. A log that lies beside the checkpoints may be another training's.
"""

from trace_analysis.logs.reading import read
from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.store.logs import KeptLogs, save
from trace_data import DataError
from trace_jax.checkpoints.discover import TRAINER_STATE
from trace_jax.checkpoints.trajectory import paths_of


def join(checkpoints: Checkpoints) -> None:
    """The caller holds the `claiming` lock, and the checkpoints are the folder's training."""
    paths, cautions = paths_of(checkpoints.trajectory), []
    with_logs = [step for step in sorted(paths) if (paths[step] / TRAINER_STATE).is_file()]
    for step in filter(checkpoints.is_sound, reversed(with_logs)):
        try:
            _keep(checkpoints, step)
            break
        except (DataError, OSError) as error:
            cautions.append(f"The Trainer's log at step {step:,} is left out. {error}")
    checkpoints.journal.note_caveats("log", cautions[:1])


def _keep(checkpoints: Checkpoints, step: int) -> None:
    history, journal = checkpoints.history(step), checkpoints.journal
    if history and not history.log:  # nothing has been logged yet
        return
    if history and history.step not in (0, step):
        raise DataError(f"It calls that step {history.step:,}, so the two count otherwise.")
    logs = read([paths_of(checkpoints.trajectory)[step] / TRAINER_STATE])
    folder, weights = journal.folder, journal.index.weights
    with folder.exporting():
        save(folder.trainer_log(step, weights[step]), KeptLogs(logs))
        for earlier in (other for other in weights if other < step):
            folder.trainer_log(earlier, weights[earlier]).unlink(missing_ok=True)
