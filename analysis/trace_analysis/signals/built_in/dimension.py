"""TwoNN intrinsic dimension of each layer, and the mean over layers (TRACE's equation 2)."""

from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import (
    Points,
    PointSettings,
    choose_points,
    hidden_points,
    map_layers,
)
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, two_nn
from trace_jax.models.groups import guess_component
from trace_jax.models.model import Variables

_UNDEFINED = "too few distinct points, or all neighbours are equally far"


def _prepare(study: Study, settings: PointSettings) -> tuple[Points, Any]:
    points, kind, repeats = choose_points(study, settings)
    return points, (kind, repeats)


def _measure(
    model: Model, variables: Variables, points: Points, context: Any, key: jax.Array
) -> list[Reading]:
    kind, repeats = context
    layers = hidden_points(model, variables, points)
    results, count = map_layers(two_nn, layers), len(points.scale) // points.parts
    readings = []
    for layer, result in results.items():
        readings += [
            Reading(
                "two_nn",
                result.value,
                result.stderr,
                split="val",
                layer=layer,
                undefined=_UNDEFINED,
            ),
            Reading("points", count - result.duplicates, split="val", layer=layer, labels=(kind,)),
            Reading("duplicates", repeats + result.duplicates, split="val", layer=layer),
        ]
    # The paper averages over transformer layers. Their errors are correlated, as they share their
    # rows, so the mean error is the honest bound.
    blocks = [r for name, r in results.items() if guess_component(name) != "embedding"] or list(
        results.values()
    )
    value, stderr, _ = (jnp.mean(jnp.stack(parts)) for parts in zip(*blocks, strict=True))
    return [
        *readings,
        Reading("two_nn", value, stderr, split="val", layer="mean", undefined=_UNDEFINED),
    ]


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
    return Signal(
        "dimension", _measure, settings=PointSettings(), prepare=_prepare, plots=[plot], watch=watch
    )
