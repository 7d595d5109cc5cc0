"""Debiased CKA between checkpoints and between layers."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import (
    Points,
    PointSettings,
    States,
    choose_points,
    map_layers,
    states_of,
)
from trace_analysis.signals.signal import OfStates, Reading, Signal, Unavailable, evenly_spread
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, trees
from trace_jax.estimators.similarity import cka_with_error
from trace_jax.models.model import Variables
from trace_jax.settings import setting

_UNDEFINED = "the states are constant"


@dataclasses.dataclass(frozen=True)
class SimilaritySettings(PointSettings):
    max_points: int = setting(256, "Points to keep.", least=8)
    references: int = setting(
        32, "Checkpoints, evenly spread, that each is compared with.", least=2
    )


def _anchors(steps: Sequence[int], settings: SimilaritySettings) -> list[int]:
    return evenly_spread(steps, settings.references)


def _prepare(study: Study, settings: SimilaritySettings) -> tuple[tuple[Points], Any]:
    points, _, _ = choose_points(study, settings)
    if len(points.scale) < 8 * points.parts:
        raise Unavailable("there are fewer than 8 distinct validation points")
    states = states_of(study, points)
    references = trees.stack([states(load()) for load in study.anchors.values()])
    return (points,), (references, tuple(map(str, study.anchors)))


def _measure(
    model: Model, variables: Variables, states: tuple[States], context: Any, key: jax.Array
) -> list[Reading]:
    references, steps = context
    (layers,) = states
    over_time = map_layers(
        lambda pair: jax.lax.map(lambda reference: cka_with_error(pair[0], reference), pair[1]),
        {name: (x, references[name]) for name, x in layers.items()},
    )
    pairs = {f"{a} and {b}": (layers[a], layers[b]) for a, b in itertools.combinations(layers, 2)}
    readings = [
        Reading("cka_between_layers", *result, split="val", layer=pair, undefined=_UNDEFINED)
        for pair, result in map_layers(lambda pair: cka_with_error(*pair), pairs).items()
    ]
    for layer, result in over_time.items():
        where: dict[str, Any] = {"split": "val", "layer": layer, "undefined": _UNDEFINED}
        readings.append(Reading("cka_between_steps", *result, labels=steps, **where))
        readings.append(Reading("cka_to_final", *trees.take(result, -1), **where))
    return readings


def similarity(task: Task) -> Signal:
    """CKA between checkpoints and between layers. One forward pass and 32 small comparisons."""
    plots = [
        Plot(
            "Similarity between checkpoints",
            ("cka_between_steps",),
            y_label="Step compared with",
            caption="Debiased CKA. A phase shows as a bright block on the diagonal.",
            kind="heatmap",
            panels=("layer",),
        ),
        Plot(
            "Similarity to the last checkpoint and between layers",
            ("cka_to_final", "cka_between_layers"),
            y_label="CKA",
            panels=("metric",),
        ),
    ]
    watch = [Watch("Similarity to the end", "cka_to_final", "val")]
    return OfStates(
        "similarity",
        _measure,
        settings=SimilaritySettings(),
        prepare=_prepare,
        anchors=_anchors,
        plots=plots,
        watch=watch,
    )
