"""The ways in from Python: `analyse` for saved checkpoints, `Monitor` inside a training loop."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_analysis.heartbeat import beating, doing
from trace_analysis.replay.lineage import Follower
from trace_analysis.replay.provenance import code_of
from trace_analysis.replay.run import LiveLog, LiveSignals, measure
from trace_analysis.report import write_report
from trace_analysis.selection import FOR_PRETRAINED, as_stages, select, time_limit, with_those_of
from trace_analysis.shards import as_shard
from trace_analysis.signals.checking import checked_on_checkpoints, checked_study
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal, read_index
from trace_analysis.store.schemas import Manifest
from trace_analysis.store.stored_run import StoredRun
from trace_data import Task
from trace_data.progress import say_beside_progress
from trace_jax import Model, Trajectory, trees
from trace_jax.checkpoints.optimisers import Witness, copies_in
from trace_jax.checkpoints.trainer import with_base
from trace_jax.checkpoints.trajectory import as_measured, open_for, read_live, shapes_of
from trace_jax.errors import require, whole
from trace_jax.models.model import PyTorchModel, Variables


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


def _open_for_analysis(folder: RunFolder, study: Study) -> None:
    """Make the folder if it is new, and refuse it if it is of other data."""
    folder.create(Manifest.new(study.task, trees.count(study.like["params"]), {}))
    folder.keep_task(study.task)


def skip_messages(run: StoredRun) -> list[str]:
    return [f"Skipped {name}: {reason}." for name, reason in run.index.skipped.items()]


def write_early_report(folder: RunFolder) -> Path:
    """While more signals are to come."""
    with doing("Writing the report"):
        path = write_report(folder)
    say_beside_progress(f"The report so far is {path}. Measuring goes on, and can be stopped.")
    return path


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
    minutes: float | None = None,
) -> Path:
    """Check the model, replay its checkpoints into a run folder, and write the report.

    Called again, it computes only what is missing, and checks three results of each signal of
    yours. A folder shows one training: checkpoints of another take its place, with a warning, and
    nothing is deleted. Damaged checkpoints and skipped signals raise warnings too.

    For a model from `from_pretrained` or `from_torch`, cheap signals come first, and the report is
    written again as costlier ones are added.

    Args:
        model: from `trace_jax.from_linen`, `from_nnx`, `from_function`, `from_pretrained` or
            `from_torch`.
        task: the data to measure on.
        checkpoints: a folder of them, or a `trace_jax.Trajectory`.
        out: the run folder.
        signals: built-in names, `module:function` strings, functions or `Signal`s. By default
            performance, curvature, dimension, probes and weights, and skills and events if the task
            has any. A model from `from_pretrained` or `from_torch` also gets tokens and heads.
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
            LoRA adapters are merged into it.
        minutes: the time for the default signals. One that would not fit is skipped, but for
            skills, or else performance and tokens. By default 10 for a model from
            `from_pretrained` or `from_torch`, and no limit for others. Shards have none.

    Returns:
        The path of `report.html`. `open_run(out)` gives the values and the findings.

    Examples:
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
    folder.check_free()
    is_pytorch = isinstance(model, PyTorchModel)
    usual = with_those_of(task, FOR_PRETRAINED) if is_pytorch else None
    selection = select(task, usual if signals is None else signals, settings, model).into(folder)
    selection = (selection.unnamed() if signals is None else selection).with_stages(task, timed)
    minutes = time_limit(minutes, model, selection)
    with beating(is_pytorch):
        with doing("Checking the model"):
            saved = open_for(model, checkpoints, warn_in_python)
            trajectory = with_base(saved, model, base, warn_in_python, read_index(folder).stamps)
            study, caveats = checked_on_checkpoints(model, task, trajectory, selection.signals)
            selection.check_stages(study, timed)
            _open_for_analysis(folder, study)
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
            minutes=minutes,
            report=functools.partial(write_early_report, folder),
        )
        for message in skip_messages(run):
            warn_in_python(message)
        with doing("Writing the report"):
            return write_report(folder)


class Monitor:
    """Signals inside your own training loop. It works on copies and has its own random keys.

    Use it in a `with` block, which holds the run folder and writes the report at the end. A folder
    shows one training. If this one goes back over known steps with other weights, it takes the
    earlier one's place, with a warning, and nothing is deleted.

    Args:
        model: from `trace_jax.from_linen`, `from_nnx` or `from_function`.
        task: the data to measure on.
        out: the run folder.
        signals: as for `analyse`, less those that read other checkpoints. Tokens and heads are no
            defaults here.
        settings: of the signals, such as `{"curvature.k": 5}`.
        stages: thresholds to time, such as `"performance/token_accuracy/train>=0.99"`.
        continues: True when your loop has resumed, so that the folder's steps before the first one
            measured now are kept. False starts afresh. By default they are kept if the first
            weights are ones that the folder has seen, or come after all that it has.

    Examples:
        >>> import numpy as np, trace_analysis, trace_data, trace_jax
        >>> split = trace_data.Split(np.eye(2), np.arange(2))
        >>> task = trace_data.Task({"train": split, "val": split})
        >>> model = trace_jax.from_function(lambda w, x: x @ w)
        >>> with trace_analysis.Monitor(model, task, "live", signals=["performance"]) as monitor:
        ...     for step in range(3):
        ...         values = monitor.measure(step, {"params": step * np.eye(2)})
        >>> values["performance/token_accuracy/val"]
        1.0
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        out: str | Path,
        *,
        signals: Sequence[SignalSpec] | None = None,
        settings: Mapping[str, Any] | None = None,
        stages: Sequence[str] | None = None,
        continues: bool | None = None,
    ) -> None:
        check_types(model, task, continues)
        self._model, self._task, self._folder = model, task, RunFolder.at(out)
        self._stages = None if stages is None else as_stages(stages)
        chosen = select(task, signals, settings, model).into(self._folder)
        self._selection = chosen.with_stages(task, self._stages or ())
        self._continues, self._like = continues, shapes_of(model)
        self._log: LiveLog | None = None
        self._held: contextlib.ExitStack | None = None
        self._previous: Variables | None = None  # their change tells Adam's unnamed states apart
        self._said: set[str] = set()
        self._codes: dict[str, str] = {}  # each signal's fingerprint, as its last use left it
        self._edited: set[str] = set()

    def __enter__(self) -> "Monitor":
        folder = self._folder
        folder.check_free()
        require(
            not (folder.exists and folder.manifest().trained_here),
            f"{folder.path} holds a run that trace-jax trained. Give the Monitor a new folder.",
        )
        self._held, self._log, self._codes = contextlib.ExitStack(), None, {}
        self._held.enter_context(folder.training())
        return self

    def _begin(self, step: int, variables: Variables) -> LiveLog:
        selection = self._selection
        study, caveats = checked_study(self._model, self._task, variables, selection.signals)
        selection.check_stages(study, self._stages or ())
        self._live = live = LiveSignals(study, selection.signals)
        _open_for_analysis(self._folder, study)
        journal = Journal(self._folder)
        journal.note_caveats("model", caveats)
        for name, reason in selection.skipped.items():
            journal.note_skip(name, reason)
        if self._stages is not None:
            journal.note_stages([stage.name for stage in self._stages])
        declarations = live.declarations(journal, Trajectory([step], lambda _: variables))
        follower = Follower(journal, warn_in_python, continues=self._continues)
        return LiveLog(journal, follower, live, declarations)

    def _warn_once(self) -> None:
        run = StoredRun(self._folder)
        for message in (*run.index.damaged.values(), *run.warnings, *skip_messages(run)):
            if message not in self._said:
                self._said.add(message)
                warn_in_python(message)

    def _newly_edited(self) -> list[Signal]:
        """The signals that read something which the user's loop has changed since their use."""
        used = [signal for signal in self._selection.signals if signal.name in self._codes]
        edited = [signal for signal in used if code_of(signal) != self._codes[signal.name]]
        self._edited |= {signal.name for signal in edited}
        return edited

    def measure(
        self, step: int, variables: Variables, optimiser_state: Any = None
    ) -> dict[str, float]:
        """Measure one step's weights, and store the results.

        Args:
            step: how many updates they have had.
            variables: a dict with the key `params`, and any other collections. For a PyTorch
                model, its `state_dict()`.
            optimiser_state: the state of your Adam, which only `sharpness` needs. For one of
                optax's, also set `sharpness.adam`.

        Returns:
            The scalar values, by `signal/metric/split/layer/label` less the empty parts.

        Examples:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> split = trace_data.Split(np.eye(2), np.arange(2))
            >>> task = trace_data.Task({"train": split, "val": split})
            >>> model = trace_jax.from_function(lambda w, x: x @ w)
            >>> with trace_analysis.Monitor(model, task, "one", signals=["performance"]) as monitor:
            ...     values = monitor.measure(0, {"params": np.zeros((2, 2))})
            >>> round(values["performance/loss/val"], 3)
            0.693
        """
        require(self._held is not None, "Use the Monitor in a `with` block.")
        step = whole("step", step)
        require(step >= 0, f"step is {step}; it counts updates, so it cannot be negative.")
        for signal in self._newly_edited():
            assert self._log is not None
            self._log.note_change(signal.name)
            if signal.jit:  # one that is not compiled follows every change by itself
                self._live.prepare(signal)
        variables = jax.tree.map(np.array, read_live(variables, self._model))
        variables = as_measured(variables, self._like)
        first = self._log is None
        require(
            not (first and copies_in(optimiser_state, variables.get("params"))),
            "This optimiser trains at other weights than those to evaluate, and nothing shows "
            "which these are. Give those to evaluate, as from "
            "optax.contrib.schedule_free_eval_params, and leave out optimiser_state.",
        )
        if any(signal.needs_adam for signal in self._selection.signals):
            witness = Witness(variables, (self._previous, variables) if self._previous else None)
            optimiser_state = functools.partial(
                read_live, optimiser_state, self._model, lambda: witness
            )
            self._previous = variables if isinstance(self._model, PyTorchModel) else None
        self._log = self._log or self._begin(step, variables)
        measured = self._log.measure(step, variables, optimiser_state)
        self._codes = {s.name: code_of(s) for s in self._selection.signals}
        if first:
            self._warn_once()
        return {row.key(signal).path: row.value for _, signal, row in measured}

    def __exit__(self, error_type: type | None, *_: object) -> None:
        held, self._held = self._held, None
        with held or contextlib.nullcontext():
            if self._log is not None and error_type is None:
                self._newly_edited()
                self._log.close(self._edited)
                write_report(self._folder)
