"""The class that a model chooses, where its outputs allow a choice."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp

from trace_analysis.signals.signal import UNDEFINED, Reading

NO_CHOICE = -1
_NOT_FINITE = UNDEFINED + "the model's outputs are not finite"


def chosen(logits: jax.Array) -> jax.Array:
    """A plain argmax takes a row of NaN for class 0, which can score well."""
    return jnp.where(jnp.isfinite(logits.max(-1)), logits.argmax(-1), NO_CHOICE)


def if_all_chosen(
    readings: Iterable[Reading], predicted: jax.Array, scored: jax.Array
) -> Iterator[Reading]:
    """The readings, which are undefined if any scored position has no choice."""
    is_broken = jnp.any((predicted == NO_CHOICE) & scored)
    for reading in readings:
        value = jnp.where(is_broken, jnp.nan, reading.value)
        yield dataclasses.replace(
            reading, value=value, flags={**reading.flags, _NOT_FINITE: is_broken}
        )
