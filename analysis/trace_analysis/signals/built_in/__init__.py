"""The built-in signals. Each is a function of a task, named in its module's `SIGNALS`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp

from trace_analysis.signals.display import Metric
from trace_analysis.signals.signal import UNDEFINED, Cost, Reading

FORWARD = Cost(budget=1e11, tokens=(4096, math.inf))  # of one forward pass over a sample
INTERNAL = Metric("*", role="internal")  # last in a list, for all of a signal's other metrics


def undefined_if(condition: jax.Array, why: str, readings: Iterable[Reading]) -> Iterator[Reading]:
    """The readings; NaN, with the reason as their note, where the condition holds."""
    for reading in readings:
        value = jnp.where(condition, jnp.nan, reading.value)
        flags = {**reading.flags, UNDEFINED + why: condition}
        yield dataclasses.replace(reading, value=value, flags=flags)
