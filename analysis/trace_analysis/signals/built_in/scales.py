"""Dimension across scales: GRIDE from near neighbours to far, and the participation ratio."""

import dataclasses

import jax

from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.points import (
    Points,
    PointSettings,
    States,
    choose_points,
    map_layers,
)
from trace_analysis.signals.signal import OfStates, Reading, Signal, Unavailable
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model
from trace_jax.estimators.dimension import UNDEFINED, gride, participation_ratio
from trace_jax.models.model import Variables
from trace_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class ScaleSettings(PointSettings):
    max_rank: int = setting(
        32, "The largest n in the ratio of the 2n-th to the n-th distance.", least=1
    )


def _prepare(study: Study, settings: ScaleSettings) -> tuple[tuple[Points], tuple[int, ...]]:
    points, _, _ = choose_points(study, settings)
    most = min(settings.max_rank, (len(points.scale) // points.parts - 1) // 2)
    if most < 1:
        raise Unavailable("there are fewer than 3 distinct validation points")
    return (points,), tuple(2**power for power in range(most.bit_length()))


def _measure(
    model: Model,
    variables: Variables,
    states: tuple[States],
    ranks: tuple[int, ...],
    key: jax.Array,
) -> list[Reading]:
    results = map_layers(lambda x: (gride(x, ranks), participation_ratio(x)), states[0])
    labels = tuple(f"n = {rank}" for rank in ranks)
    readings = []
    for layer, (scaled, ratio) in results.items():
        readings += [
            Reading(
                "gride",
                scaled.value,
                scaled.stderr,
                split="val",
                layer=layer,
                labels=labels,
                undefined=UNDEFINED,
            ),
            Reading(
                "participation_ratio",
                *ratio,
                split="val",
                layer=layer,
                undefined="the states are constant",
            ),
        ]
    return readings


def scales(task: Task) -> Signal:
    """GRIDE and the participation ratio. One forward pass and a search for 64 neighbours."""
    plots = [
        Plot(
            "Dimension across scales",
            ("gride",),
            y_label="GRIDE dimension",
            caption="n = 1 is TwoNN. Where the lines agree, the dimension holds across scales; "
            "where n = 1 stands apart, TwoNN describes only the finest structure or noise.",
            panels=("layer",),
        ),
        Plot("Participation ratio", ("participation_ratio",), y_label="Linear dimension"),
    ]
    watch = [Watch("Participation ratio", "participation_ratio", "val")]
    return OfStates(
        "scales", _measure, settings=ScaleSettings(), prepare=_prepare, plots=plots, watch=watch
    )
