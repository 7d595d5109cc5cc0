"""One signal on one study: prepared once, compiled once, run on chunks of checkpoints."""

import dataclasses
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from trace_analysis.replay import memory
from trace_analysis.replay.readings import as_readings, as_result
from trace_analysis.signals.registry import SECOND_ORDER
from trace_analysis.signals.signal import Reading, Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_analysis.store.metrics import Result
from trace_jax import Batch, Trajectory, devices, trees
from trace_jax.checkpoints.adam import AdamState, NotAdam, adam_in
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.checkpoints.torch_files import NeedsTorch
from trace_jax.errors import TraceError, first_line, require
from trace_jax.estimators import full_precision
from trace_jax.estimators.derivative_check import AGREES
from trace_jax.models.model import Variables
from trace_jax.parameters import free_part

# More checkpoints at once fall out of a CPU's cache, and keep an accelerator busy.
_MAX_CHUNK = {"cpu": 2, "accelerator": 64}
_MOST_VECTORISED = 2**23  # parameters; a larger model keeps a device busy by itself
_ROUNDED = "float32 rounding changes this checkpoint's Hessian products by over 1%"
Program = Callable[[Sequence[Variables]], list[list[Reading]]]


def _compiler_options(signal: Signal) -> dict[str, Any]:
    options: dict[str, Any] = {}
    lacks_basis = signal.name in SECOND_ORDER and vars(signal.settings).get("few_vectors")
    if jax.default_backend() == "gpu" and lacks_basis:
        # Its eigenvectors are rebuilt from products that must repeat to the bit.
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    if jax.default_backend() == "cpu" and lacks_basis:
        options["xla_cpu_enable_concurrency_optimized_scheduler"] = False  # a tenth less memory
    if jax.default_backend() == "cpu" and jax.__version__.startswith("0.10."):
        # XLA's older code generator, while it lasts, compiles signals in 60% of the time.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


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
    except (NotAdam, NeedsTorch) as reason:
        raise Unavailable(str(reason).rstrip(".")) from None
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
        self.signal, self._study = signal, study
        self.planned_bytes = 0  # on each device, once it is compiled
        self.spread_over = 1  # the devices that share each checkpoint's parameters
        with memory.refusing_when_out(signal.name):
            prepared = full_precision(signal.prepare)(study, signal.settings)
        require(
            isinstance(prepared, tuple | list) and len(prepared) == 2,
            f"The `prepare` of {signal.name!r} must return a pair: the batch and the context.",
        )
        self._rows = prepared[0]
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
                cause = first_line(error)
                raise TraceError(
                    f"The signal {signal.name!r} cannot be traced ({cause}). Use jax.numpy "
                    "throughout, or make it a Signal with jit=False."
                ) from error

        self._measure: Any = jax.jit(measure) if signal.jit else measure
        self.chunk = (chunk or self._affordable_chunk(example)) if signal.jit else 1
        self._lock = threading.Lock()
        self._programs: dict[str, Any] = {}

    def tokens(self) -> int:
        """In the batches of a built-in signal."""
        parts = jax.tree.leaves(self._rows, is_leaf=lambda part: isinstance(part, Batch))
        return sum(int(np.sum(part.real)) for part in parts if isinstance(part, Batch))

    def rough_bytes(self, example: Variables) -> int:
        """For one checkpoint, without compiling."""
        return memory.rough_bytes(self._measure.trace(example, self._arrays).jaxpr.jaxpr)

    def _affordable_chunk(self, example: Variables) -> int:
        on_cpu = jax.default_backend() == "cpu"
        if (on_cpu and not self.signal.vectorise) or trees.count(example) > _MOST_VECTORISED:
            return jax.local_device_count()
        most = _MAX_CHUNK["cpu" if on_cpu else "accelerator"]
        fitting = devices.memory_budget() // max(1, self.rough_bytes(example))
        return int(np.clip(fitting, 1, most)) * jax.local_device_count()

    def _compiled(self, function: Any, like: Variables, shardings: Any, whole: Any) -> Any:
        """A function from host arrays to host readings. It is refused if it would not fit."""
        arrays, name = devices.put(self._arrays, whole), self.signal.name
        with memory.refusing_when_out(name):
            lowered = jax.jit(function).lower(devices.placed_shapes(like, shardings), arrays)
            compiled = lowered.compile(_compiler_options(self.signal))
        self.planned_bytes = needed = devices.needed_bytes(compiled)
        memory.check_fits(name, needed)

        def run(variables: Variables) -> Any:
            with memory.refusing_when_out(name, needed):
                return jax.device_get(compiled(jax.device_put(variables, shardings), arrays))

        return run

    def _one_at_a_time(self, like: Variables, used: Sequence[jax.Device]) -> Program:
        """Each device of `used` is sent only its share of a checkpoint."""
        whole = devices.sharding(used, split=False)
        run = self._compiled(self._measure, like, devices.spread(like, used), whole)
        self.spread_over = len(used)
        return lambda snapshots: [run(snapshot) for snapshot in snapshots]

    def _side_by_side(self, like: Variables) -> Program:
        """A short chunk is padded, so that all run the same program."""
        used = devices.dividing(jax.local_devices(), self.chunk)
        split, whole = devices.sharding(used, split=True), devices.sharding(used, split=False)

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
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.chunk, *x.shape), x.dtype), like)
        run = self._compiled(program, like, jax.tree.map(lambda _: split, like), whole)

        def measure(snapshots: Sequence[Variables]) -> list[Any]:
            stacked = run(
                trees.stack([*snapshots, *[snapshots[-1]] * (self.chunk - len(snapshots))])
            )
            return [trees.take(stacked, index) for index in range(len(snapshots))]

        return measure

    def _compile(self, like: Variables) -> Program:
        """Parameters are spread over the devices only where one device has no room for the work."""
        local = jax.local_devices()
        try:
            return (
                self._side_by_side(like) if self.chunk > 1 else self._one_at_a_time(like, local[:1])
            )
        except memory.DoesNotFit:
            if len(local) == self.chunk == 1:
                raise
        return self._one_at_a_time(like, local)

    def outline(self, example: Variables) -> list[Reading]:
        """The readings that it gives, with shapes for values where it can be traced."""
        measure = self._measure.eval_shape if self.signal.jit else self._measure
        return measure(example, self._arrays)

    def program_for(self, example: Variables) -> Program:
        """For checkpoints such as `example`. The first to ask compiles it."""
        like = trees.shapes(example)
        with self._lock:
            if str(like) not in self._programs:
                self._programs[str(like)] = self._compile(like)
        return self._programs[str(like)]

    def _flagged_for_rounding(self, readings: list[Reading], snapshot: Variables) -> list[Reading]:
        if self.signal.name not in SECOND_ORDER:
            return readings
        gap = self._study.rounding({name: snapshot[name] for name in self._study.like})
        flags = {_ROUNDED: gap is not None and gap > AGREES}
        return [dataclasses.replace(one, flags={**one.flags, **flags}) for one in readings]

    def results(self, snapshots: Sequence[Variables]) -> list[Result]:
        """For up to `chunk` checkpoints."""
        if self.signal.jit:
            found = self.program_for(snapshots[0])(snapshots)
        else:
            with memory.refusing_when_out(self.signal.name):
                found = [self._measure(snapshot, self._arrays) for snapshot in snapshots]
        flagged = map(self._flagged_for_rounding, found, snapshots)
        return [as_result(readings, self.signal.watch) for readings in flagged]
