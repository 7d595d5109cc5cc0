"""One signal on one study: prepared once, compiled once, run on chunks of checkpoints."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.replay import memory
from trace_analysis.replay.forward import Forward, Forwards, Shared
from trace_analysis.replay.readings import as_readings, as_result
from trace_analysis.replay.runner import Runner
from trace_analysis.replay.sources import watching_files
from trace_analysis.signals.registry import SECOND_ORDER, is_ours
from trace_analysis.signals.signal import Reading, Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.metrics import Result
from trace_jax import Batch, Trajectory, hardware, trees
from trace_jax.checkpoints.adam import AdamState, NotAdam, adam_in
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.checkpoints.torch_files import NeedsTorch
from trace_jax.errors import TraceError, first_line, require
from trace_jax.estimators import full_precision
from trace_jax.estimators.derivative_check import AGREES
from trace_jax.models.model import Variables
from trace_jax.parameters import free_part

_ROUNDED = "float32 rounding changes this checkpoint's Hessian products by over 1%"


def _compiler_options(signal: Signal, repeatable: bool) -> dict[str, Any]:
    lacks_basis = signal.name in SECOND_ORDER and vars(signal.settings).get("few_vectors")
    # Without a basis, eigenvectors are rebuilt from products that must repeat to the bit.
    options = dict(hardware.current().repeatable) if repeatable or lacks_basis else {}
    if lacks_basis and hardware.current().is_host:
        options["xla_cpu_enable_concurrency_optimized_scheduler"] = False  # a tenth less memory
    return options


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


def adam_digest(signal: Signal, adam: AdamState | None) -> str | None:
    return trees.digest(adam) if signal.needs_adam else None


def snapshot_for(
    signal: Signal, variables: Variables, step: int, adam: AdamState | None
) -> Variables:
    """With the `adam` collection if the signal needs it. Its shapes are the same if unknown."""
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


def _watching(signal: Signal) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_ours(signal) else watching_files()


class Meter:
    """`chunk` fixes how many checkpoints run at once.

    By default memory, the devices and the `count` of checkpoints do. A `repeatable` meter gives the
    same bits each time, on a GPU too.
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
        self.signal, self._study = signal, study
        with memory.refusing_when_out(signal.name), _watching(signal):
            prepared = full_precision(signal.prepare)(study, signal.settings)
        require(
            isinstance(prepared, tuple | list) and len(prepared) == 2,
            f"The `prepare` of {signal.name!r} must return a pair: the batch and the context.",
        )
        self._prepared, self._forwards = prepared, list[Forward]()
        if signal.needs_states:
            forwards = forwards or Forwards(study.model, chunk)
            self._forwards = [forwards.of(p, signal.name, example, count) for p in prepared[0]]
            prepared = None, prepared[1]
        options = _compiler_options(signal, repeatable)
        self._runner = Runner(signal.name, self._measure, prepared, options)
        if signal.jit:
            inputs = self._example_input(example)
            self._runner.chunk = chunk or self._runner.affordable_chunk(
                inputs, count, signal.vectorise
            )

    @property
    def chunk(self) -> int:
        return self._runner.chunk

    @property
    def _largest(self) -> Runner:
        runners = self._runner, *(forward.runner for forward in self._forwards)
        return max(runners, key=lambda runner: runner.planned_bytes)

    @property
    def planned_bytes(self) -> int:
        """On each device, once it is compiled."""
        return self._largest.planned_bytes

    @property
    def spread_over(self) -> int:
        """The devices that share each checkpoint."""
        return self._largest.spread_over

    def _measure(self, input_: Any, prepared: Any) -> list[Reading]:
        signal, (batch, context) = self.signal, prepared
        variables, batch = ({}, input_) if self._forwards else (input_, batch)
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
        """What the signal's own program reads: a checkpoint, or its hidden states."""
        return tuple(forward.runner.outline(example) for forward in self._forwards) or example

    def tokens(self) -> int:
        """In the batches of a built-in signal."""
        parts = jax.tree.leaves(self._prepared[0], is_leaf=lambda part: isinstance(part, Batch))
        return sum(int(np.sum(part.real)) for part in parts if isinstance(part, Batch))

    def rough_bytes(self, example: Variables) -> int:
        """For one checkpoint, without compiling."""
        own = self._runner.rough_bytes(self._example_input(example))
        return max([own, *(forward.runner.rough_bytes(example) for forward in self._forwards)])

    def outline(self, example: Variables) -> list[Reading]:
        """The readings that it gives, with shapes for values where it can be traced."""
        if self.signal.jit:
            return self._runner.outline(self._example_input(example))
        return full_precision(self._measure)(example, self._prepared)

    def compile(self, example: Variables) -> None:
        """For checkpoints such as `example`. Raises `DoesNotFit`."""
        self._runner.program_for(self._example_input(example))
        for forward in self._forwards:
            forward.runner.program_for(example)

    def _flagged_for_rounding(self, readings: list[Reading], snapshot: Variables) -> list[Reading]:
        if self.signal.name not in SECOND_ORDER:
            return readings
        gap = self._study.rounding({name: snapshot[name] for name in self._study.like})
        flags = {_ROUNDED: gap is not None and gap > AGREES}
        return [dataclasses.replace(one, flags={**one.flags, **flags}) for one in readings]

    def results(
        self, snapshots: Sequence[Variables], shared: Sequence[Shared] | None = None
    ) -> list[Result]:
        """`shared` has, for each checkpoint, the hidden states that other meters have found."""
        if self._forwards:
            shared = shared or [{} for _ in snapshots]
            states = [forward.states(snapshots, shared) for forward in self._forwards]
            found = self._runner(list(zip(*states, strict=True)))
        elif self.signal.jit:
            found = self._runner(snapshots)
        else:
            with memory.refusing_when_out(self.signal.name):
                found = [full_precision(self._measure)(one, self._prepared) for one in snapshots]
        flagged = map(self._flagged_for_rounding, found, snapshots)
        return [as_result(readings, self.signal.watch) for readings in flagged]
