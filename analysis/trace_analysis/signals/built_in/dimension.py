"""TwoNN intrinsic dimension of each layer, and the mean over layers (TRACE's equation 2)."""

from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import (
    Points,
    PointSettings,
    States,
    choose_points,
    map_layers,
)
from trace_analysis.signals.signal import OfStates, Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model
from trace_jax.estimators.dimension import UNDEFINED, two_nn_influences
from trace_jax.estimators.sampling import from_influences
from trace_jax.models.groups import guess_component
from trace_jax.models.model import Variables


def _prepare(study: Study, settings: PointSettings) -> tuple[tuple[Points], Any]:
    points, kind, repeats = choose_points(study, settings)
    return (points,), (kind, repeats, len(points.scale) // points.parts)


def _measure(
    model: Model, variables: Variables, states: tuple[States], context: Any, key: jax.Array
) -> list[Reading]:
    (layers,), (kind, repeats, count) = states, context
    results = map_layers(two_nn_influences, layers)

    def two_nn(layer: str, value: jax.Array, influences: jax.Array) -> Reading:
        found = from_influences(value, influences)
        return Reading("two_nn", *found, split="val", layer=layer, undefined=UNDEFINED)

    readings = []
    for layer, (value, influences, duplicates) in results.items():
        readings += [
            two_nn(layer, value, influences),
            Reading("points", count - duplicates, split="val", layer=layer, labels=(kind,)),
            Reading("duplicates", repeats + duplicates, split="val", layer=layer),
        ]
    # The paper averages over transformer layers.
    blocks = [name for name in results if guess_component(name) != "embedding"] or list(results)
    value, influences, _ = jax.tree.map(
        lambda *parts: jnp.stack(parts).mean(0), *(results[name] for name in blocks)
    )
    return [*readings, two_nn("mean", value, influences)]


def dimension(task: Task) -> Signal:
    """TwoNN intrinsic dimension of each layer. One forward pass and a neighbour search."""
    plot = Plot(
        "Intrinsic dimension",
        ("two_nn",),
        y_label="TwoNN dimension",
        caption="The mean is over the states that are not embeddings. Where there is only one, "
        "the mean covers its line.",
    )
    watch = [Watch("Intrinsic dimension", "two_nn", "val")]
    return OfStates(
        "dimension", _measure, settings=PointSettings(), prepare=_prepare, plots=[plot], watch=watch
    )
