"""Two signals of your own, for any run.

trace-jax replay runs/quick --signals=examples/custom_signal.py:weight_norm
trace-jax replay runs/quick --signals=examples/custom_signal.py:activity --set=activity.above=2
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis import Plot, Reading, Signal
from trace_data import Task
from trace_jax import Batch, Model


def weight_norm(
    model: Model, variables: Any, batch: Batch, context: Any, key: jax.Array
) -> dict[str, jax.Array]:
    """The shortest signal is one function that returns scalars by name."""
    return {"l2": jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(variables["params"])))}


@dataclasses.dataclass(frozen=True)
class ActivitySettings:
    above: float = 1.0


def activity(task: Task) -> Signal:
    """A fuller one has settings, a reading for each layer and its own figure."""

    def measure(
        model: Model, variables: Any, batch: Batch, context: Any, key: jax.Array
    ) -> list[Reading]:
        settings = context  # as it is for any signal without a `prepare` of its own
        _, hidden = model.apply(variables, batch.inputs, None)
        return [
            Reading(
                "share",
                jnp.mean(abs(state) > settings.above, where=batch.real[..., None]),
                layer=layer,
            )
            for layer, state in hidden.items()
        ]

    plot = Plot("Large activations", ["share"], y_label="Share of units")
    return Signal("activity", measure, settings=ActivitySettings(), plots=[plot])
