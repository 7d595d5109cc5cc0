"""The class that a model chooses, where its outputs allow a choice."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.signal import UNDEFINED, Reading
from trace_jax.models.model import Criterion, cross_entropy

NO_CHOICE = -1


def _favours_lowest(
    criterion: Criterion, outputs: Any, logits: jax.Array, targets: jax.Array
) -> jax.Array:
    """As for distances. It is tried on made-up outputs, which could be probabilities too.

    The target's output is exchanged with another's. So the outputs' level, which a criterion may
    care about too, is the same in both trials, and so is any weight of the target's class.
    """
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
    lead = (is_target - jnp.roll(is_target, 1, -1)) / 4

    def losses_with(made_up: jax.Array) -> jax.Array:
        replaced = jax.tree.map(lambda leaf: made_up if leaf is logits else leaf, outputs)
        return criterion(replaced, targets)

    return jnp.nansum(losses_with(0.5 - lead) - losses_with(0.5 + lead)) < 0


def chosen(criterion: Criterion, outputs: Any, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """By the `logits` among the `outputs`. A plain argmax takes a row of NaN for class 0."""
    if criterion is not cross_entropy:
        logits = jnp.where(_favours_lowest(criterion, outputs, logits, targets), -logits, logits)
    return jnp.where(jnp.isfinite(logits.max(-1)), logits.argmax(-1), NO_CHOICE)


def if_all_chosen(
    readings: Iterable[Reading], predicted: jax.Array, scored: jax.Array
) -> Iterator[Reading]:
    """The readings, which are undefined if any scored position has no choice."""
    is_broken = jnp.any((predicted == NO_CHOICE) & scored)
    return undefined_if(is_broken, "the model's outputs are not finite", readings)


def if_finite(readings: Iterable[Reading], *states: jax.Array) -> Iterator[Reading]:
    """A probe's readings. On NaN it would give one answer throughout, which can score well."""
    is_broken = ~jnp.array([jnp.isfinite(x).all() for x in states]).all()
    return undefined_if(is_broken, "the hidden states are not finite", readings)


def undefined_if(condition: jax.Array, why: str, readings: Iterable[Reading]) -> Iterator[Reading]:
    for reading in readings:
        value = jnp.where(condition, jnp.nan, reading.value)
        flags = {**reading.flags, UNDEFINED + why: condition}
        yield dataclasses.replace(reading, value=value, flags=flags)
