"""Measuring one signal: prepared once, compiled once, and run on chunks of checkpoints.

A snapshot is what a signal is given of a checkpoint: its variables, and whatever else it asks for.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from trace_analysis.replay.compile import Runner, refusing_when_out
from trace_analysis.replay.fingerprint import watching_files
from trace_analysis.replay.readings import as_readings, as_result, check_earlier_names
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Cost, Earlier, Reading, Signal, cost_of
from trace_analysis.signals.study import Points, States, Study, Unavailable, hidden_points
from trace_analysis.store.results import Result
from trace_jax import Batch, Model, Trajectory, devices, trees
from trace_jax.checkpoints.optimisers import AdamState, NotAdam, adam_in
from trace_jax.checkpoints.torch import NeedsTorch
from trace_jax.errors import DamagedCheckpoint, TraceError, first_line, require
from trace_jax.estimators.hessian import AGREES
from trace_jax.estimators.numerics import full_precision
from trace_jax.host import cores
from trace_jax.models.model import Variables, is_built_in
from trace_jax.trees import free_part

_ROUNDED = "float32 rounding changes this checkpoint's Hessian products by over 1%"
_TINY = 1000  # copies of its parameters fit in memory
_MOST_THREADS = 8

# One checkpoint's hidden states so far. It travels with the checkpoint, and is dropped with it.
Shared = dict["Forward", States]


def adam_for(signal: Signal, optimiser_state: Any, like: Variables) -> AdamState | None:
    """Where the signal needs it and the state has it. Another optimiser is `Unavailable`.

    The state may be given as a function, which is then called only if it is needed.
    """
    if not signal.needs_adam:
        return None
    try:
        state = optimiser_state() if callable(optimiser_state) else optimiser_state
        adam = adam_in(state, like["params"])
    except (NotAdam, NeedsTorch) as reason:
        raise Unavailable(str(reason).rstrip(".")) from None
    if adam is not None and not adam.certain and not getattr(signal.settings, "adam", True):
        raise Unavailable(
            "it is defined for Adam, and a state alone cannot tell Adam from Nadam, RAdam, Yogi, "
            "Adamax or LAMB. If the optimiser is plain Adam or AdamW, set "
            f"{signal.name}.adam=true, and any of {signal.name}.beta_1, beta_2, epsilon and "
            "learning_rate that the state does not record"
        )
    return adam


def adam_at(signal: Signal, trajectory: Trajectory, step: int, like: Variables) -> AdamState | None:
    if trajectory.optimiser_state is None:
        return None
    try:
        return adam_for(signal, functools.partial(trajectory.optimiser_state, step), like)
    except (DamagedCheckpoint, FileNotFoundError):
        return None  # deleted since its weights were read; the value then says that it has no state


def snapshot_for(
    signal: Signal, variables: Variables, step: int, adam: AdamState | None
) -> Variables:
    """With the collections that the signal asks for. `adam` has the same shapes if unknown."""
    if signal.needs_earlier:
        variables = {**variables, "earlier": Earlier()}
    if not signal.needs_adam:
        return variables
    found = adam or AdamState(jax.tree.map(np.zeros_like, free_part(variables["params"])))
    numbers = ("learning_rate", "beta_1", "beta_2", "epsilon", "epsilon_root")
    state = {name: np.float32(getattr(found, name)) for name in numbers} | {
        "saved": np.bool_(adam is not None),
        "certain": np.bool_(adam is not None and adam.certain),
        "step": np.float32(step if found.updates is None else found.updates),
        "second_moment": found.second_moment,
    }
    return {**variables, "adam": state}


def blank_snapshot(signal: Signal, study: Study) -> Variables:
    """Of zeros that take no memory."""
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), study.like)
    return snapshot_for(signal, zeros, 0, None)


class Forward:
    """A forward pass to the hidden states at some points."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self._lock = runner, threading.Lock()

    def states(self, snapshots: Sequence[Variables], shared: Sequence[Shared]) -> list[States]:
        with self._lock:
            if lacking := [at for at, known in enumerate(shared) if self not in known]:
                found = self.runner([snapshots[at] for at in lacking])
                for at, states in zip(lacking, found, strict=True):
                    shared[at][self] = states
        return [known[self] for known in shared]


class Forwards:
    """Those of one model, so that signals which read the same points share one."""

    def __init__(
        self, model: Model, chunk: int | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._model, self._chunk, self._options = model, chunk, options or {}
        self._known: dict[str, Forward] = {}
        self._lock = threading.Lock()

    def of(self, points: Points, signal: str, example: Variables, count: int) -> Forward:
        """`signal` is named if it does not fit. It is to run on `count` checkpoints."""
        with self._lock:
            if (digest := trees.digest(points)) not in self._known:
                runner = Runner(
                    signal, lambda v, p: hidden_points(self._model, v, p), points, self._options
                )
                runner.chunk = self._chunk or runner.affordable_chunk(example, count, False)
                self._known[digest] = Forward(runner)
            return self._known[digest]


def _compiler_options(cost: Cost, repeatable: bool) -> dict[str, Any]:
    options = dict(devices.current_hardware().repeatable) if repeatable or cost.repeatable else {}
    if cost.repeatable and devices.current_hardware().is_host:
        options["xla_cpu_enable_concurrency_optimized_scheduler"] = False  # a tenth less memory
    return options


def _watching(signal: Signal) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_ours(signal) else watching_files()


def _parts_of(batch: Any, kind: type) -> tuple[list[Any], Any]:
    return jax.tree.flatten(batch, is_leaf=lambda part: isinstance(part, kind))


class Meter:
    """One signal on one study. `example` is a snapshot, or its shapes.

    `chunk` fixes how many checkpoints run at once. By default memory, the devices and the `count`
    of checkpoints do. A `repeatable` meter gives the same bits each time, on a GPU too.
    """

    def __init__(
        self,
        signal: Signal,
        study: Study,
        example: Variables,
        chunk: int | None = None,
        *,
        count: int = 1,
        forwards: Forwards | None = None,
        repeatable: bool = False,
    ) -> None:
        self.signal, self._study = signal, dataclasses.replace(study, data=signal.data)
        with refusing_when_out(signal.name), _watching(signal):
            prepared = full_precision(signal.prepare)(self._study, signal.settings)
        require(
            isinstance(prepared, tuple | list) and len(prepared) == 2,
            f"The `prepare` of {signal.name!r} must return a pair: the batch and the context.",
        )
        self._prepared, self._forwards = prepared, list[Forward]()
        if signal.needs_states:
            points, self._arrangement = _parts_of(prepared[0], Points)
            require(
                points and all(isinstance(part, Points) for part in points),
                f"The signal {signal.name!r} needs states, so its `prepare` must give "
                "study.points(...) as the batch.",
            )
            forwards = forwards or Forwards(study.model, chunk)
            self._forwards = [forwards.of(p, signal.name, example, count) for p in points]
            prepared = None, prepared[1]
        options = _compiler_options(cost_of(signal, study.model), repeatable)
        self._runner = Runner(signal.name, self._measure, prepared, options)
        if signal.jit:
            self._runner.chunk = chunk or self._runner.affordable_chunk(
                self._example_input(example), count, signal.vectorise
            )

    def afresh(self, example: Variables) -> "Meter":
        """Prepared and compiled again, for one checkpoint at a time."""
        return Meter(self.signal, self._study, example, chunk=1)

    @property
    def chunk(self) -> int:
        return self._runner.chunk

    @property
    def largest(self) -> Runner:
        """Of its own program and its forward passes, the one that takes the most memory."""
        runners = self._runner, *(forward.runner for forward in self._forwards)
        return max(runners, key=lambda runner: runner.planned_bytes)

    @property
    def planned_bytes(self) -> int:
        """On each device, once it is compiled."""
        return self.largest.planned_bytes

    @property
    def tokens(self) -> int:
        """In its largest batch, or in all of them if it makes only one pass."""
        parts, _ = _parts_of(self._prepared[0], Batch)
        sizes = [int(np.sum(x.real)) for x in parts if isinstance(x, Batch)]
        is_one_pass = cost_of(self.signal, self._study.model).passes == 1
        return sum(sizes) if is_one_pass else max(sizes, default=0)

    def _measure(self, input_: Any, prepared: Any) -> list[Reading]:
        """`input_` is a snapshot or, for a signal that needs states, those at its points."""
        signal, variables, (batch, context) = self.signal, input_, prepared
        if signal.needs_states:
            variables, batch = {}, jax.tree.unflatten(self._arrangement, input_)
        key = jax.random.key(zlib.crc32(signal.name.encode()))
        try:
            with _watching(signal):
                found = signal.measure(self._study.model, variables, batch, context, key)
            return as_readings(signal, found)
        except jax.errors.JAXTypeError as error:
            raise TraceError(
                f"The signal {signal.name!r} cannot be traced ({first_line(error)}). Use jax.numpy "
                "throughout, or make it a Signal with jit=False."
            ) from error

    def _example_input(self, example: Variables) -> Any:
        return tuple(forward.runner.outline(example) for forward in self._forwards) or example

    def rough_bytes(self, example: Variables) -> int:
        """For one checkpoint, without compiling."""
        own = self._runner.rough_bytes(self._example_input(example))
        return max([own, *(forward.runner.rough_bytes(example) for forward in self._forwards)])

    def outline(self, example: Variables) -> list[Reading]:
        """The readings that it gives, with shapes for values where it can be traced."""
        if self.signal.jit:
            return self._runner.outline(self._example_input(example))
        return self._readings([example], [{}])[0]

    def compile(self, example: Variables) -> None:
        """For checkpoints such as `example`. Raises `DoesNotFit`."""
        self._runner.program_for(self._example_input(example))
        for forward in self._forwards:
            forward.runner.program_for(example)

    def _readings(self, snapshots: Sequence[Variables], shared: Sequence[Shared]) -> list[Any]:
        inputs: Sequence[Any] = snapshots
        if self.signal.needs_states:
            states = [forward.states(snapshots, shared) for forward in self._forwards]
            inputs = list(zip(*states, strict=True))
        if self.signal.jit:
            return self._runner(inputs)
        with refusing_when_out(self.signal.name):
            return [full_precision(self._measure)(one, self._prepared) for one in inputs]

    def _flagged_for_rounding(self, readings: list[Reading], snapshot: Variables) -> list[Reading]:
        if not self.signal.needs_hessian:
            return readings
        gap = self._study.rounding({name: snapshot[name] for name in self._study.like})
        flags = {_ROUNDED: gap is not None and gap > AGREES}
        return [dataclasses.replace(one, flags={**one.flags, **flags}) for one in readings]

    def results(
        self, snapshots: Sequence[Variables], shared: Sequence[Shared] | None = None
    ) -> list[Result]:
        """`shared` has, for each checkpoint, the hidden states that other meters have found."""
        found = self._readings(snapshots, shared or [{} for _ in snapshots])
        for readings, snapshot in zip(found, snapshots, strict=True):
            if self.signal.needs_earlier and not is_ours(self.signal):
                check_earlier_names(self.signal, readings, snapshot["earlier"])
        flagged = map(self._flagged_for_rounding, found, snapshots)
        return [as_result(readings, self.signal.watch) for readings in flagged]


def is_tiny(study: Study) -> bool:
    return _TINY * trees.size_in_bytes(study.like) < devices.free_memory()


def in_this_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, since a `with jax.enable_x64()` holds only for the caller's."""
    wide = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def wrapped(*arguments: Any) -> Any:
        with jax.enable_x64(wide):
            return function(*arguments)

    return wrapped


def _is_compiled_by_us(signal: Signal) -> bool:
    return is_ours(signal) and signal.jit


class Meters:
    """A study's meters, compiled before they are needed and kept for the replays that follow.

    Use it in a `with` block. Seeds of one model and task can share it. Work in the background
    only saves time: if it fails, the replay does it again and raises.
    """

    def __init__(self, study: Study) -> None:
        self._study, self._forwards = study, Forwards(study.model)
        self._kept: dict[str, Meter] = {}
        self._locks: Callable[[str], Any] = functools.cache(lambda name: threading.Lock())
        threads = int(np.clip(cores(), 1, _MOST_THREADS))
        self._pool = concurrent.futures.ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def of(self, signal: Signal, study: Study, example: Variables, count: int) -> Meter:
        """For `count` checkpoints. `study` has the signal's anchors."""
        if not _is_compiled_by_us(signal) or study.anchors:
            return Meter(signal, study, example, count=count, forwards=self._forwards)
        with self._locks(signal.name):
            kept = self._kept.get(signal.name)
            if kept is None or kept.signal != signal or kept.signal.data is not signal.data:
                kept = Meter(signal, study, example, count=count, forwards=self._forwards)
                self._kept[signal.name] = kept
            return kept

    def compile_soon(self, meter: Meter, example: Variables) -> None:
        if _is_compiled_by_us(meter.signal):
            self._pool.submit(in_this_precision(meter.compile), trees.shapes(example))

    def compile_ahead(self, signals: Sequence[Signal], count: int) -> None:
        """While a training goes on. A model that may not fit is left to the replay's planning."""
        study = self._study

        def prepare(signal: Signal) -> None:
            example = trees.shapes(blank_snapshot(signal, study))
            self.compile_soon(self.of(signal, study, example, count), example)

        for signal in signals if is_tiny(study) else ():
            if not _is_compiled_by_us(signal) or signal.anchors:
                continue
            if is_built_in(study.model):
                self._pool.submit(in_this_precision(prepare), signal)
            else:  # a user's code may not be safe beside itself
                with contextlib.suppress(TraceError):
                    prepare(signal)
