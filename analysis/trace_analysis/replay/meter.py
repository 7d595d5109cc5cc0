"""One signal on one study: prepared once, compiled once, run on chunks of checkpoints."""

import functools
import hashlib
import math
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from trace_analysis.signals.signal import Reading, Signal, settings_of
from trace_analysis.signals.study import Study
from trace_analysis.store.index import Row
from trace_jax import devices, trees
from trace_jax.checkpoints.trajectory import AdamState
from trace_jax.errors import TraceError, require
from trace_jax.estimators import full_precision
from trace_jax.models.model import Variables

# More checkpoints at once fall out of a CPU's cache, and keep an accelerator busy.
_MAX_CHUNK = {"cpu": 2, "accelerator": 64}


def signal_key(signal: Signal, study: Study, anchors: Sequence[str] = ()) -> str:
    """Stands for all that a result depends on, but for its own checkpoint."""
    facts = (signal.name, signal.version, settings_of(signal), study.identity, tuple(anchors))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def snapshot_for(
    signal: Signal, variables: Variables, step: int, adam: AdamState | None
) -> Variables:
    """With the `adam` collection if the signal needs it. Its shapes are the same if unknown."""
    if not signal.needs_adam:
        return variables
    moment, rate = adam or AdamState(jax.tree.map(np.zeros_like, variables["params"]))
    state = {
        "saved": np.bool_(adam is not None),
        "step": np.float32(step),
        "learning_rate": np.float32(rate),
        "second_moment": moment,
    }
    return {**variables, "adam": state}


def _number(value: Any) -> float:
    """With no more digits than the value has."""
    return float(str(value)) if value.dtype.kind == "f" else float(value)


def _rows(reading: Reading) -> Iterator[Row]:
    labels = reading.labels or ("",)
    require(
        np.size(reading.value) == len(labels),
        f"The metric {reading.metric!r} has shape {np.shape(reading.value)} and "
        f"{len(reading.labels)} labels. Give a scalar, or a Reading with a label for each entry.",
    )

    def each(values: Any) -> np.ndarray:
        return np.broadcast_to(np.reshape(values, -1), len(labels))

    values, errors = each(reading.value), each(np.nan if reading.stderr is None else reading.stderr)
    flags = {note: each(raised) for note, raised in reading.flags.items()}
    for index, label in enumerate(labels):
        value, stderr = _number(values[index]), _number(errors[index])
        notes = [note for note, raised in flags.items() if raised[index]]
        if not math.isfinite(value):
            value, stderr, notes = math.nan, math.nan, [f"undefined: {reading.undefined}"]
        yield Row(
            reading.metric,
            reading.split,
            reading.layer,
            str(label),
            value,
            stderr,
            "; ".join(notes),
        )


def _readings(signal: Signal, result: Any) -> list[Reading]:
    if isinstance(result, Mapping):
        return [
            Reading(name, *(v if isinstance(v, tuple) else (v,))[:2]) for name, v in result.items()
        ]
    readings = [result] if isinstance(result, Reading) else result
    require(
        isinstance(readings, list | tuple | Iterator),
        f"The signal {signal.name!r} must return a dict of scalars or a list of Readings.",
    )
    return list(readings)


def _working_bytes(jaxpr: Any) -> int:
    """An upper estimate of a computation's memory: every intermediate, as if none were reused."""
    own = sum(
        math.prod(variable.aval.shape) * variable.aval.dtype.itemsize
        for equation in jaxpr.eqns
        for variable in equation.outvars
        if hasattr(variable.aval, "shape")
    )
    return own + max(map(_working_bytes, jax.extend.core.subjaxprs(jaxpr)), default=0)


class Meter:
    """`chunk` fixes how many checkpoints run at once; by default memory and the devices do."""

    def __init__(
        self, signal: Signal, study: Study, example: Variables, chunk: int | None = None
    ) -> None:
        self.signal = signal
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
                return _readings(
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
        self._program = functools.cache(self._compile)

    def _affordable_chunk(self, example: Variables) -> int:
        on_cpu = jax.default_backend() == "cpu"
        if on_cpu and not self.signal.vectorise:
            return jax.local_device_count()
        each = _working_bytes(self._measure.trace(example, self._arrays).jaxpr.jaxpr)
        most = _MAX_CHUNK["cpu" if on_cpu else "accelerator"]
        return (
            int(np.clip(devices.memory_budget() // max(1, each), 1, most))
            * jax.local_device_count()
        )

    def _compile(self) -> Any:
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
        compiled = jax.jit(program)
        return lambda stack: compiled(devices.put(stack, split), arrays)

    def outline(self, example: Variables) -> list[Reading]:
        """The readings that it gives, with shapes for values where it can be traced."""
        measure = self._measure.eval_shape if self.signal.jit else self._measure
        return measure(example, self._arrays)

    def rows(self, snapshots: Sequence[Variables]) -> list[list[Row]]:
        """For up to `chunk` checkpoints. A short chunk is padded, so all run the same program."""
        if not self.signal.jit:
            results = [self._measure(variables, self._arrays) for variables in snapshots]
        else:
            with self._lock:
                program = self._program()
            padded = [*snapshots, *[snapshots[-1]] * (self.chunk - len(snapshots))]
            stacked = jax.device_get(program(trees.stack(padded)))
            results = [trees.take(stacked, index) for index in range(len(snapshots))]
        return [[row for reading in readings for row in _rows(reading)] for readings in results]
