"""How much memory a measurement takes, and the refusal when there is not that much."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.extend

from trace_jax import devices
from trace_jax.errors import TraceError, first_line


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
