"""Replay and report: the one way in, for `analyse`, for `train` and for the commands."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trace_analysis.progress import say_beside_progress
from trace_analysis.replay import loop
from trace_analysis.replay.lineage import Warn
from trace_analysis.replay.meters import Meters
from trace_analysis.report import write_report
from trace_analysis.selection import Selection, as_stages, select
from trace_analysis.shards import ALONE, Shard, as_shard
from trace_analysis.signals.checking import checked_on_checkpoints
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.signals.sizing import scaled_settings
from trace_analysis.signals.study import Study
from trace_analysis.store import locks
from trace_analysis.store.export import refresh_csv
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.schemas import Manifest
from trace_analysis.store.stored_run import StoredRun
from trace_data import Task
from trace_jax import Model, Trajectory, trees
from trace_jax.checkpoints.base_model import with_base
from trace_jax.checkpoints.trajectory import open_for
from trace_jax.errors import require


def warn_in_python(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def check_types(model: Model, task: Task, continues: bool | None = None) -> None:
    require(continues in (None, True, False), f"continues is {continues!r}; give True or False.")
    require(
        isinstance(model, Model),
        f"The first argument is a {type(model).__name__}, not a trace_jax.Model. Wrap your network "
        "with trace_jax.from_linen, from_nnx or from_function, and give the task second.",
    )
    require(
        isinstance(task, Task),
        f"The second argument is a {type(task).__name__}. Give a trace_data.Task.",
    )


def open_for_analysis(folder: RunFolder, study: Study) -> None:
    """Make the folder if it is new, and refuse it if it is of other data."""
    folder.create(Manifest.new(study.task, trees.count(study.like["params"]), {}))
    folder.keep_task(study.task)


def skip_messages(run: StoredRun) -> list[str]:
    return [f"Skipped {name}: {reason}." for name, reason in run.index.skipped.items()]


def measure(
    folder: RunFolder,
    study: Study,
    trajectory: Trajectory,
    selection: Selection,
    warn: Warn,
    *,
    caveats: Sequence[str] | None = None,
    stages: Sequence[str] | None = None,
    continues: bool | None = None,
    shard: Shard = ALONE,
    meters: Meters | None = None,
    accepted: Callable[[], None] = lambda: None,
) -> StoredRun:
    """Replay into a folder that exists, write `metrics.csv`, and warn of what the user should know.

    `caveats` about the model, and `stages`, replace the folder's own where they are given.
    `accepted` is called once the folder has taken the checkpoints for its own.
    """
    with contextlib.ExitStack() as held:
        # In one order for all, so that no two replays can wait for each other.
        for name in sorted(signal.name for signal in selection.signals):
            held.enter_context(locks.replaying(folder.path, name, shard, say_beside_progress))
        checkpoints = loop.begin(folder, study, trajectory, warn, continues, shard)
        accepted()
        if caveats is not None:
            checkpoints.journal.note_caveats("model", caveats)
        if stages is not None:
            checkpoints.journal.note_stages(stages)
        loop.replay(checkpoints, study, selection, meters or held.enter_context(Meters(study)))
    run = refresh_csv(folder)
    for message in (*run.index.damaged.values(), *run.warnings):
        warn(message)
    return run


def analyse(
    model: Model,
    task: Task,
    checkpoints: Trajectory | str | Path,
    out: str | Path,
    *,
    signals: Sequence[SignalSpec] | None = None,
    settings: Mapping[str, Any] | None = None,
    stages: Sequence[str] | None = None,
    continues: bool | None = None,
    shard: tuple[int, int] = (0, 1),
    base: str | Path = "",
) -> Path:
    """Check the model, replay its checkpoints into a run folder, and write the report.

    Called again, it computes only what is missing. A folder shows one training: checkpoints of
    another take its place, with a warning, and nothing is deleted. Damaged checkpoints and skipped
    signals raise warnings too.

    Args:
        model: from `trace_jax.from_linen`, `from_nnx`, `from_function`, `from_pretrained` or
            `from_torch`.
        task: the data to measure on.
        checkpoints: a folder of them, or a `trace_jax.Trajectory`.
        out: the run folder.
        signals: built-in names, `module:function` strings, functions or `Signal`s. By default
            performance, curvature, dimension, probes and weights, and events if the task has any.
        settings: of the signals, such as `{"curvature.k": 5}`.
        stages: thresholds to time, such as `"performance/token_accuracy/train>=0.99"`. By default
            those that the folder was last given.
        continues: whether these checkpoints are of the training that the folder holds. It matters
            only for steps that the two do not share, where their weights cannot tell. True
            also brings back earlier steps that were set aside for want of that word.
        shard: `(i, n)` measures the i-th of n shares of the checkpoints, for n processes on one
            folder. The report carries a caution until all are done.
        base: the model that the checkpoints were trained from, as a folder, a file or
            `hf://ORG/NAME`. It is step 0. By default it is the one that a Trainer's folder names.

    Returns:
        The path of `report.html`. `open_run(out)` gives the values and the findings.

    Example:
        >>> import numpy as np, trace_analysis, trace_data, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(lambda w, x: x @ w)
        >>> saved = trace_jax.Trajectory(range(6), lambda step: {"params": step * np.eye(2)})
        >>> stages = ["performance/loss<=0.1"]
        >>> trace_analysis.analyse(model, task, saved, "mine", signals=[], stages=stages).name
        'report.html'
        >>> trace_analysis.open_run("mine").findings.stages
        {'performance/loss<=0.1': 3}
    """
    check_types(model, task, continues)
    folder, timed, share = RunFolder.at(out), as_stages(stages or ()), as_shard(shard)
    settings = scaled_settings(model, task) | dict(settings or {})
    selection = select(task, signals, settings).with_stages(task, timed)
    folder.check_free()
    trajectory = with_base(
        open_for(model, checkpoints, warn_in_python), model, base, warn_in_python
    )
    study, caveats = checked_on_checkpoints(model, task, trajectory, selection.signals)
    selection.check_stages(study, timed)
    open_for_analysis(folder, study)
    run = measure(
        folder,
        study,
        trajectory,
        selection,
        warn_in_python,
        caveats=caveats,
        stages=None if stages is None else [stage.name for stage in timed],
        continues=continues,
        shard=share,
    )
    for message in skip_messages(run):
        warn_in_python(message)
    return write_report(folder)
