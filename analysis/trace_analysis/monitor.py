"""Signals inside a user's own training loop."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_analysis.analysing import check_types, open_for_analysis, skip_messages, warn_in_python
from trace_analysis.replay.identity import code_of
from trace_analysis.replay.lineage import Follower
from trace_analysis.replay.live import LiveLog, LiveSignals
from trace_analysis.report import write_report
from trace_analysis.selection import as_stages, select
from trace_analysis.signals.checking import checked_study
from trace_analysis.signals.registry import SignalSpec
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.sizing import scaled_settings
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.journal import Journal
from trace_analysis.store.stored_run import StoredRun
from trace_data import Task
from trace_jax import Model, Trajectory
from trace_jax.checkpoints.evidence import Witness
from trace_jax.checkpoints.iterates import copies_in
from trace_jax.checkpoints.state_dicts import read_live
from trace_jax.checkpoints.trajectory import as_measured, shapes_of
from trace_jax.errors import require, whole
from trace_jax.models.model import Variables
from trace_jax.models.state_dict import PyTorchModel


class Monitor:
    """Signals inside your own training loop. It works on copies and has its own random keys.

    Use it in a `with` block, which holds the run folder and writes the report at the end. A folder
    shows one training. If this one goes back over known steps with other weights, it takes the
    earlier one's place, with a warning, and nothing is deleted.

    Args:
        model: from `trace_jax.from_linen`, `from_nnx` or `from_function`.
        task: the data to measure on.
        out: the run folder.
        signals: as for `analyse`, less those that read other checkpoints.
        settings: of the signals, such as `{"curvature.k": 5}`.
        stages: thresholds to time, such as `"performance/token_accuracy/train>=0.99"`.
        continues: True when your loop has resumed, so that the folder's steps before the first one
            measured now are kept. False starts afresh. By default they are kept if the first
            weights are ones that the folder has seen, or come after all that it has.

    Example:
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
        settings = scaled_settings(model, task) | dict(settings or {})
        self._selection = select(task, signals, settings).with_stages(task, self._stages or ())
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
        open_for_analysis(self._folder, study)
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

    def _is_watched(self, signal: Signal) -> bool:
        """One that is not compiled follows every later change by itself."""
        return signal.jit or signal.name not in self._edited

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

        Example:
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
            if signal.jit:
                self._live.compile_again(signal)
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
        self._codes = {s.name: code_of(s) for s in self._selection.signals if self._is_watched(s)}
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
