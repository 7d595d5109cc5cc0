"""The whole analysis from Python: of saved checkpoints, or inside your own training loop."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_analysis.replay.live import LiveLog, LiveSignals
from trace_analysis.replay.loop import replay
from trace_analysis.report import write_report
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study, check_model
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import Index
from trace_data import Task
from trace_jax import Model, Trajectory, trees
from trace_jax.checkpoints.matching import widened
from trace_jax.checkpoints.trajectory import adam_in, last_sound_variables, open_for
from trace_jax.errors import require
from trace_jax.models.model import Variables


def _check_types(model: Model, task: Task) -> None:
    require(
        isinstance(model, Model),
        f"The first argument is a {type(model).__name__}, not a trace_jax.Model. Wrap your network "
        "with trace_jax.from_linen, from_nnx or from_function, and give the task second.",
    )
    require(
        isinstance(task, Task),
        f"The second argument is a {type(task).__name__}. Give a trace_data.Task.",
    )


def _resolved(
    specs: Sequence[registry.SignalSpec] | None, task: Task, settings: Mapping[str, Any] | None
) -> tuple[list[Signal], dict[str, str]]:
    require(not isinstance(specs, str), f"Give signals as a list, such as [{specs!r}].")
    default = (*registry.DEFAULT, *["events"] * bool(task.events))
    signals, skipped = registry.resolve(default if specs is None else specs, task, settings or {})
    registry.check_setting_names(settings or {}, signals)
    return signals, skipped


def _begin(folder: RunFolder, study: Study, caveats: list[str], skipped: Mapping[str, str]) -> None:
    if not folder.exists:
        folder.create(study.task, {}, parameters=trees.count(study.like["params"]))
    folder.keep_task(study.task)
    index = Index.read(folder)
    index.caveats = caveats
    index.skipped |= skipped
    index.write(folder)


def _warn(index: Index) -> None:
    skips = [f"Skipped {name}: {reason}." for name, reason in index.skipped.items()]
    for message in (*index.damaged.values(), *index.warnings(), *skips):
        warnings.warn(message, stacklevel=3)


def analyse(
    model: Model,
    task: Task,
    checkpoints: Trajectory | str | Path,
    out: str | Path,
    *,
    signals: Sequence[registry.SignalSpec] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Check the model, replay `checkpoints` into the run folder `out`, and return its report.

    `signals` are built-in names, `module:function` strings, functions or `Signal`s. `settings` is
    like `{"curvature.k": 5}`. Called again, it computes only what is missing. Damaged checkpoints
    and skipped signals raise warnings.
    """
    _check_types(model, task)
    folder, (chosen, skipped) = RunFolder.at(out), _resolved(signals, task, settings)
    folder.check_free()
    trajectory = (
        checkpoints if isinstance(checkpoints, Trajectory) else open_for(model, checkpoints)
    )
    variables = last_sound_variables(trajectory)
    study = Study(model, task, trees.shapes(variables))
    caveats = check_model(study, variables)
    with folder.writing("replay"):
        _begin(folder, study, caveats, skipped)
        _warn(replay(folder, study, trajectory, chosen, skipped))
        return write_report(folder)


class Monitor:
    """Signals inside your own training loop. It works on copies and has its own random keys.

    Use it in a `with` block, which holds the run folder `out` and writes the report at the end.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        out: str | Path,
        *,
        signals: Sequence[registry.SignalSpec] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        _check_types(model, task)
        self._model, self._task, self._folder = model, task, RunFolder.at(out)
        self._signals, self._skipped = _resolved(signals, task, settings)
        self._log: LiveLog | None = None
        self._held: contextlib.ExitStack | None = None

    def __enter__(self) -> "Monitor":
        self._folder.check_free()
        self._held = contextlib.ExitStack()
        self._held.enter_context(self._folder.writing("training"))
        return self

    def measure(
        self, step: int, variables: Variables, optimiser_state: Any = None
    ) -> dict[str, float]:
        """Measure `variables`, and return the values by `signal/metric/split/layer/label`.

        The `sharpness` signal also needs the state of your optax Adam.
        """
        require(self._held is not None, "Use the Monitor in a `with` block.")
        variables = jax.tree.map(lambda leaf: widened(np.array(leaf)), variables)
        if self._log is None:
            study = Study(self._model, self._task, trees.shapes(variables))
            _begin(self._folder, study, check_model(study, variables), self._skipped)
            self._log = LiveLog(self._folder, LiveSignals(study, self._signals))
            _warn(Index.read(self._folder))
        adam = adam_in(optimiser_state, variables["params"])
        rows = self._log.measure(int(step), variables, adam)
        return {"/".join(filter(None, (signal, *row[:4]))): row.value for signal, row in rows}

    def __exit__(self, error_type: type | None, *_: object) -> None:
        held, self._held = self._held, None
        with held or contextlib.nullcontext():
            if self._log is not None and error_type is None:
                write_report(self._folder)
