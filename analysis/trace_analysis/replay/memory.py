"""How much memory a measurement takes, and the refusal when there is not that much."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from trace_jax import devices
from trace_jax.errors import TraceError


def working_bytes(jaxpr: Any) -> int:
    """An upper estimate that needs no compiling: every intermediate, as if none were reused."""
    own = sum(
        math.prod(variable.aval.shape) * variable.aval.dtype.itemsize
        for equation in jaxpr.eqns
        for variable in equation.outvars
        if hasattr(variable.aval, "shape")
    )
    return own + max(map(working_bytes, jax.extend.core.subjaxprs(jaxpr)), default=0)


def needed_bytes(compiled: Any) -> int:
    """By the compiler's own plan, for each device."""
    plan = compiled.memory_analysis()
    return plan.temp_size_in_bytes + plan.argument_size_in_bytes + plan.output_size_in_bytes


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _refusal(signal: str, cause: str) -> TraceError:
    return TraceError(
        f"The signal {signal!r} {cause}. Lower its settings (`trace-jax replay --help` lists "
        "them). Its earlier settings and results stand."
    )


def check_fits(signal: str, needed: int) -> None:
    if needed > (free := devices.free_memory()):
        raise _refusal(signal, f"needs {_size(needed)} of memory, and {_size(free)} is free")


@contextlib.contextmanager
def refusing_when_out(signal: str, needed: int = 0) -> Iterator[None]:
    """A limit on the process, or another program, can take memory that looked free."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = str(error).partition("\n")[0]
        said_so = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        if not (said_so or isinstance(error, MemoryError)):
            raise
        amount = f"needs {_size(needed)} and " if needed else ""
        raise _refusal(signal, f"{amount}ran out of memory ({cause[:200]})") from error
