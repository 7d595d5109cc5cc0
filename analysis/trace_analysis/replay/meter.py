"""One signal on one study: prepared once, compiled once, run on chunks of checkpoints."""

import threading
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.replay import memory
from trace_analysis.replay.readings import as_readings, as_result
from trace_analysis.signals.signal import Reading, Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.metrics import Result
from trace_jax import Trajectory, devices, trees
from trace_jax.checkpoints.adam import AdamState, NotAdam, adam_in
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.errors import TraceError, require
from trace_jax.estimators import full_precision
from trace_jax.models.model import Variables
from trace_jax.parameters import free_part

# More checkpoints at once fall out of a CPU's cache, and keep an accelerator busy.
_MAX_CHUNK = {"cpu": 2, "accelerator": 64}


def _compiler_options() -> dict[str, Any]:
    """XLA's older CPU code generator, while it lasts, compiles signals in 60% of the time."""
    has_it = jax.default_backend() == "cpu" and jax.__version__.startswith("0.10.")
    return {"xla_cpu_use_fusion_emitters": False} if has_it else {}


def adam_for(signal: Signal, optimiser_state: Any, like: Variables) -> AdamState | None:
    """Where the signal needs it and the state has it. Another optimiser is `Unavailable`."""
    try:
        adam = adam_in(optimiser_state, like["params"]) if signal.needs_adam else None
    except NotAdam as reason:
        raise Unavailable(str(reason)) from None
    if adam is not None and adam.rescaled and not getattr(signal.settings, "adam", True):
        raise Unavailable(
            "it is defined for Adam, and this optimiser does more after Adam's scaling than AdamW "
            f"does, as LAMB would. If it is Adam, set {signal.name}.adam=true"
        )
    return adam


def adam_at(signal: Signal, trajectory: Trajectory, step: int, like: Variables) -> AdamState | None:
    if not signal.needs_adam or trajectory.optimiser_state is None:
        return None
    try:
        return adam_for(signal, trajectory.optimiser_state(step), like)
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
        "certain": np.bool_(found.certain),
        "step": np.float32(step if found.updates is None else found.updates),
        "second_moment": found.second_moment,
    }
    return {**variables, "adam": state}


class Meter:
    """`chunk` fixes how many checkpoints run at once; by default memory and the devices do."""

    def __init__(
        self, signal: Signal, study: Study, example: Variables, chunk: int | None = None
    ) -> None:
        self.signal = signal
        with memory.refusing_when_out(signal.name):
            prepared = full_precision(signal.prepare)(study, signal.settings)
        require(
            isinstance(prepared, tuple | list) and len(prepared) == 2,
            f"The `prepare` of {signal.name!r} must return a pair: the batch and the context.",
        )
        # Arrays become arguments of the compiled function, and all else is a constant in it.
        leaves, structure = jax.tree.flatten(prepared)
        is_array = [isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves]
        self._arrays = [
            leaf if array else None for leaf, array in zip(leaves, is_array, strict=True)
        ]

        @full_precision
        def measure(variables: Variables, arrays: list[Any]) -> list[Reading]:
            merged = [
                a if array else leaf
                for a, array, leaf in zip(arrays, is_array, leaves, strict=True)
            ]
            batch, context = jax.tree.unflatten(structure, merged)
            key = jax.random.key(zlib.crc32(signal.name.encode()))
            try:
                return as_readings(
                    signal, signal.measure(study.model, variables, batch, context, key)
                )
            except jax.errors.JAXTypeError as error:
                cause = str(error).partition("\n")[0]
                raise TraceError(
                    f"The signal {signal.name!r} cannot be traced ({cause}). Use jax.numpy "
                    "throughout, or make it a Signal with jit=False."
                ) from error

        self._measure: Any = jax.jit(measure) if signal.jit else measure
        self.chunk = (chunk or self._affordable_chunk(example)) if signal.jit else 1
        self._lock = threading.Lock()
        self._programs: dict[str, Any] = {}

    def _affordable_chunk(self, example: Variables) -> int:
        on_cpu = jax.default_backend() == "cpu"
        if on_cpu and not self.signal.vectorise:
            return jax.local_device_count()
        each = memory.working_bytes(self._measure.trace(example, self._arrays).jaxpr.jaxpr)
        most = _MAX_CHUNK["cpu" if on_cpu else "accelerator"]
        return (
            int(np.clip(devices.memory_budget() // max(1, each), 1, most))
            * jax.local_device_count()
        )

    def _compile(self, like: Variables) -> Any:
        """For stacks of checkpoints with the shapes `like`. It is refused if it would not fit."""
        used = devices.dividing(jax.local_devices(), self.chunk)
        split, whole = devices.sharding(used, split=True), devices.sharding(used, split=False)
        arrays = devices.put(self._arrays, whole)

        def on_device(stack: Variables, arrays: list[Any]) -> Any:
            if self.chunk > len(used):
                return jax.vmap(self._measure, (0, None))(stack, arrays)
            return jax.tree.map(lambda x: x[None], self._measure(trees.take(stack, 0), arrays))

        program = on_device
        if len(used) > 1:
            specs = split.spec, whole.spec
            program = jax.shard_map(
                on_device, mesh=split.mesh, in_specs=specs, out_specs=split.spec, check_vma=False
            )
        placed = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), like
        )
        with memory.refusing_when_out(self.signal.name):
            compiled = jax.jit(program).lower(placed, arrays).compile(_compiler_options())
        memory.check_fits(self.signal.name, needed := memory.needed_bytes(compiled))

        def run(stack: Variables) -> Any:
            with memory.refusing_when_out(self.signal.name, needed):
                return jax.device_get(compiled(devices.put(stack, split), arrays))

        return run

    def outline(self, example: Variables) -> list[Reading]:
        """The readings that it gives, with shapes for values where it can be traced."""
        measure = self._measure.eval_shape if self.signal.jit else self._measure
        return measure(example, self._arrays)

    def program_for(self, example: Variables) -> Any:
        """For a chunk of checkpoints such as `example`. The first to ask compiles it."""
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.chunk, *x.shape), x.dtype), trees.shapes(example)
        )
        with self._lock:
            if str(like) not in self._programs:
                self._programs[str(like)] = self._compile(like)
        return self._programs[str(like)]

    def results(self, snapshots: Sequence[Variables]) -> list[Result]:
        """For up to `chunk` checkpoints. A short chunk is padded, so all run the same program."""
        watch = self.signal.watch
        if not self.signal.jit:
            with memory.refusing_when_out(self.signal.name):
                return [as_result(self._measure(v, self._arrays), watch) for v in snapshots]
        stack = trees.stack([*snapshots, *[snapshots[-1]] * (self.chunk - len(snapshots))])
        stacked = self.program_for(snapshots[0])(stack)
        return [as_result(trees.take(stacked, index), watch) for index in range(len(snapshots))]
