"""MINE between the first hidden state and each later one, and between neighbours (appendix C)."""

import dataclasses
import itertools

import jax

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import (
    Points,
    PointSettings,
    States,
    choose_points,
    hidden_names,
    map_layers,
)
from trace_analysis.signals.signal import OfStates, Reading, Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, mutual_information
from trace_jax.estimators.information import MIN_ROWS
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class InformationSettings(PointSettings):
    restarts: int = setting(3, "Critics fitted for each pair, on fresh splits.", least=2)
    steps: int = setting(200, "Updates of a critic.", least=1)


def _prepare(
    study: Study, settings: InformationSettings
) -> tuple[tuple[Points], InformationSettings]:
    points, _, _ = choose_points(study, settings)
    if len(hidden_names(study)) < 2 or len(points.scale) < MIN_ROWS * points.parts:
        raise Unavailable(f"it needs two hidden states and {MIN_ROWS} distinct validation points")
    return (points,), settings


def _measure(
    model: Model,
    variables: Variables,
    states: tuple[States],
    settings: InformationSettings,
    key: jax.Array,
) -> list[Reading]:
    (layers,) = states
    first, *later = layers
    pairs = {
        "from_input": [(first, name) for name in later],
        "adjacent": list(itertools.pairwise(layers)),
    }
    results = map_layers(
        lambda pair: mutual_information(
            *pair, key=key, restarts=settings.restarts, steps=settings.steps
        ),
        {(a, b): (layers[a], layers[b]) for a, b in itertools.chain(*pairs.values())},
    )
    readings = [Reading("ceiling", results[first, later[0]].ceiling, split="val")]
    for metric, group in pairs.items():
        for a, b in group:
            value, stderr, _, at_ceiling = results[a, b]
            flags = {"at the ceiling that this sample allows": at_ceiling}
            readings.append(
                Reading(metric, value, stderr, flags=flags, split="val", layer=f"{a} → {b}")
            )
    return readings


def information(task: Task) -> Signal:
    """Mutual information by MINE. Three critics for each pair of layers, about 1 s a pair."""
    plot = Plot(
        "Mutual information",
        ("from_input", "adjacent"),
        y_label="Lower bound (nats)",
        caption="Scored on rows that the critic never saw. One layer determines the next, so the "
        "bound shows how easily they are matched, and cannot pass the dashed ceiling. With one "
        "layer, the two panels are the same.",
        panels=("metric",),
        references={"ceiling": ""},
        compare=True,
    )
    watch = [Watch("Mutual information", "from_input", "val")]
    return OfStates(
        "information",
        _measure,
        settings=InformationSettings(),
        prepare=_prepare,
        plots=[plot],
        watch=watch,
    )
