"""A function of one checkpoint, compiled for chunks of them and placed on the devices.

What does not fit in memory is refused, with the amount that it needs.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from trace_jax import devices, host, trees
from trace_jax.devices import split_evenly
from trace_jax.errors import TraceError, first_line
from trace_jax.estimators.numerics import full_precision
from trace_jax.trees import Tree

_MOST_VECTORISED = 2**23  # numbers in an input; a larger one keeps a device busy by itself
Program = Callable[[Sequence[Tree]], list[Any]]


class DoesNotFit(TraceError):
    """By the compiler's plan, so before anything was run."""


class RanOut(TraceError):
    """Though the plan fitted."""


def _bytes_of(variables: Iterable[Any]) -> int:
    shaped = (variable.aval for variable in variables if hasattr(variable.aval, "shape"))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in shaped)


def _working_bytes(jaxpr: Any) -> int:
    """An upper estimate that needs no compiling: every intermediate, as if none were reused."""
    own = _bytes_of(variable for equation in jaxpr.eqns for variable in equation.outvars)
    return own + max(map(_working_bytes, jax.extend.core.subjaxprs(jaxpr)), default=0)


def rough_bytes(jaxpr: Any) -> int:
    """With its inputs, which for a forward pass are most of it."""
    return _bytes_of([*jaxpr.invars, *jaxpr.constvars]) + _working_bytes(jaxpr)


def _refusal(signal: str, cause: str) -> str:
    return (
        f"The signal {signal!r} {cause}. Lower its settings (`trace-jax replay --help` lists "
        "them), or leave it out. Its earlier settings and results stand."
    )


def check_fits(signal: str, needed: int) -> None:
    if needed > (free := devices.free_memory()):
        amounts = devices.in_words(needed), devices.in_words(free)
        raise DoesNotFit(_refusal(signal, "needs {} of memory, and {} is free".format(*amounts)))


@contextlib.contextmanager
def refusing_when_out(signal: str, needed: int = 0) -> Iterator[None]:
    """A limit on the process, or another program, can take memory that looked free."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = first_line(error)
        said_so = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        if not (said_so or isinstance(error, MemoryError)):
            raise
        amount = f"needs {devices.in_words(needed)} and " if needed else ""
        raise RanOut(_refusal(signal, f"{amount}ran out of memory ({cause})")) from error


class Runner:
    """Runs `function(input, fixed)` from host arrays to host arrays, for the signal `name`.

    The arrays in `fixed` become arguments of the compiled function, and all else in it constants.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tree, Any], Any],
        fixed: Any,
        options: Mapping[str, Any],
    ) -> None:
        self._name, self._options = name, devices.quick_to_compile() | dict(options)
        self.chunk = 1  # inputs that run side by side; set it before the first is run
        self.planned_bytes = 0  # on each device, once it is compiled
        self.spread_over = 1  # the devices that share each input
        leaves, structure = jax.tree.flatten(fixed)
        self._arrays = [x if isinstance(x, np.ndarray | jax.Array) else None for x in leaves]

        @jax.jit
        @full_precision
        def traced(input_: Tree, arrays: list[Any]) -> Any:
            merged = [x if a is None else a for a, x in zip(arrays, leaves, strict=True)]
            return function(input_, jax.tree.unflatten(structure, merged))

        self._function, self._lock = traced, threading.Lock()
        self._programs: dict[str, Program] = {}

    def outline(self, example: Tree) -> Any:
        """The result, with shapes for its arrays."""
        return self._function.eval_shape(example, self._arrays)

    def rough_bytes(self, example: Tree) -> int:
        """For one input, without compiling."""
        return rough_bytes(self._function.trace(example, self._arrays).jaxpr.jaxpr)

    def affordable_chunk(self, example: Tree, count: int, vectorise: bool) -> int:
        """For `count` inputs in all. Without `vectorise`, each device of a CPU takes one."""
        kind, local = devices.current_hardware(), jax.local_device_count()
        if (kind.is_host and not vectorise) or trees.count(example) > _MOST_VECTORISED:
            return local
        fitting = devices.memory_budget() // max(1, self.rough_bytes(example))
        most, each = int(np.clip(fitting, 1, kind.checkpoints)), max(1, -(-count // local))
        # Even chunks need little padding. A CPU keeps one size, and so the same bits in any replay.
        return local * (most if kind.is_host else split_evenly(each, most)[1])

    def _compiled(self, function: Any, like: Tree, shardings: Any, whole: Any) -> Any:
        """It is refused if it would not fit."""
        arrays, name = devices.put(self._arrays, whole), self._name
        with refusing_when_out(name):
            lowered = jax.jit(function).lower(devices.placed_shapes(like, shardings), arrays)
            compiled = lowered.compile(self._options)
        host.return_freed_memory()
        self.planned_bytes = needed = devices.needed_bytes(compiled)
        check_fits(name, needed)

        def run(input_: Tree) -> Any:
            with refusing_when_out(name, needed):
                return jax.device_get(compiled(jax.device_put(input_, shardings), arrays))

        return run

    def _one_at_a_time(self, like: Tree, used: Sequence[jax.Device]) -> Program:
        """Each device of `used` is sent only its share of an input."""
        whole = devices.sharding(used, split=False)
        run = self._compiled(self._function, like, devices.spread(like, used), whole)
        self.spread_over = len(used)
        return lambda inputs: [run(one) for one in inputs]

    def _side_by_side(self, like: Tree) -> Program:
        """A short chunk is padded, so that all run the same program."""
        size, used = self.chunk, devices.dividing(jax.local_devices(), self.chunk)
        split, whole = devices.sharding(used, split=True), devices.sharding(used, split=False)

        def on_device(stack: Tree, arrays: list[Any]) -> Any:
            if size > len(used):
                return jax.vmap(self._function, (0, None))(stack, arrays)
            return jax.tree.map(lambda x: x[None], self._function(trees.take(stack, 0), arrays))

        program = on_device
        if len(used) > 1:
            specs = split.spec, whole.spec
            program = jax.shard_map(
                on_device, mesh=split.mesh, in_specs=specs, out_specs=split.spec, check_vma=False
            )
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), like)
        run = self._compiled(program, like, jax.tree.map(lambda _: split, like), whole)

        def of_chunk(inputs: Sequence[Tree]) -> list[Any]:
            stacked = run(trees.stack([*inputs, *[inputs[-1]] * (size - len(inputs))]))
            return [trees.take(stacked, index) for index in range(len(inputs))]

        return lambda inputs: [
            one for at in range(0, len(inputs), size) for one in of_chunk(inputs[at : at + size])
        ]

    def _compile(self, like: Tree) -> Program:
        """An input is spread over the devices only where one device has no room for the work."""
        local = jax.local_devices()
        try:
            return (
                self._side_by_side(like) if self.chunk > 1 else self._one_at_a_time(like, local[:1])
            )
        except DoesNotFit:
            if len(local) == self.chunk == 1:
                raise
        return self._one_at_a_time(like, local)

    def program_for(self, example: Tree) -> Program:
        """For inputs such as `example`. The first to ask compiles it."""
        like = trees.shapes(example)
        with self._lock:
            if str(like) not in self._programs:
                self._programs[str(like)] = self._compile(like)
            return self._programs[str(like)]

    def __call__(self, inputs: Sequence[Tree]) -> list[Any]:
        try:
            return self.program_for(inputs[0])(inputs)
        except RanOut:
            if self.chunk == 1:
                raise
        # Another process, such as a trainer, holds memory that JAX counted as free.
        with self._lock:
            self.chunk, self._programs = 1, {}
        return self(inputs)
