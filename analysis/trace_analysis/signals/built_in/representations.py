"""The geometry of the hidden states, each layer's taken as a cloud of points.

dimension    TwoNN intrinsic dimension, and its mean over layers (TRACE's equation 2)
scales       GRIDE from near neighbours to far, and the participation ratio
similarity   debiased CKA between checkpoints and between layers
information  MINE from the first state to each later one, and between neighbours (appendix C)
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import FORWARD, INTERNAL
from trace_analysis.signals.display import Metric, Plot, Watch, evenly_spread
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import (
    Points,
    PointSettings,
    States,
    Study,
    Unavailable,
    choose_points,
    hidden_names,
    map_layers,
    states_of,
)
from trace_data import Task
from trace_jax import Model, mutual_information, trees
from trace_jax.estimators.dimension import UNDEFINED, gride, participation_ratio, two_nn_influences
from trace_jax.estimators.sampling import from_influences
from trace_jax.estimators.similarity import MIN_ROWS, cka_with_error
from trace_jax.models.model import Variables
from trace_jax.models.parts import guess_component
from trace_jax.settings import setting

SIGNALS = ("dimension", "scales", "similarity", "information")
_of_points = functools.partial(
    Signal, needs_states=True, cost=dataclasses.replace(FORWARD, on_text={"points": "token"})
)
_CONSTANT = "the states are constant"


def _prepare_dimension(study: Study, settings: PointSettings) -> tuple[Points, Any]:
    points, kind, repeats = choose_points(study, settings)
    return points, (kind, repeats, len(points.scale) // points.parts)


def _measure_dimension(
    model: Model, variables: Variables, layers: States, context: Any, key: jax.Array
) -> list[Reading]:
    kind, repeats, count = context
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
    metrics = [
        Metric(
            "two_nn",
            role="dimension",
            meaning="the number of directions in which nearby hidden states differ",
        ),
        INTERNAL,
    ]
    return _of_points(
        "dimension",
        _measure_dimension,
        settings=PointSettings(),
        prepare=_prepare_dimension,
        plots=[plot],
        watch=watch,
        metrics=metrics,
    )


@dataclasses.dataclass(frozen=True)
class ScaleSettings(PointSettings):
    max_rank: int = setting(
        32, "The largest n in the ratio of the 2n-th to the n-th distance.", least=1
    )


def _prepare_scales(study: Study, settings: ScaleSettings) -> tuple[Points, tuple[int, ...]]:
    points, _, _ = choose_points(study, settings)
    most = min(settings.max_rank, (len(points.scale) // points.parts - 1) // 2)
    if most < 1:
        raise Unavailable("there are fewer than 3 distinct validation points")
    return points, tuple(2**power for power in range(most.bit_length()))


def _measure_scales(
    model: Model, variables: Variables, layers: States, ranks: tuple[int, ...], key: jax.Array
) -> list[Reading]:
    results = map_layers(lambda x: (gride(x, ranks), participation_ratio(x)), layers)
    labels = tuple(f"n = {rank}" for rank in ranks)
    readings = []
    for layer, (scaled, ratio) in results.items():
        where: dict[str, Any] = {"split": "val", "layer": layer}
        readings += [
            Reading(
                "gride", scaled.value, scaled.stderr, labels=labels, undefined=UNDEFINED, **where
            ),
            Reading("participation_ratio", *ratio, undefined=_CONSTANT, **where),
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
    return _of_points(
        "scales",
        _measure_scales,
        settings=ScaleSettings(),
        prepare=_prepare_scales,
        plots=plots,
        watch=watch,
        metrics=[INTERNAL],
    )


@dataclasses.dataclass(frozen=True)
class SimilaritySettings(PointSettings):
    max_points: int = setting(256, "Points to keep.", least=8)
    references: int = setting(
        32, "Checkpoints, evenly spread, that each is compared with.", least=2
    )


def _prepare_similarity(study: Study, settings: SimilaritySettings) -> tuple[Points, Any]:
    points, _, _ = choose_points(study, settings)
    if len(points.scale) < 8 * points.parts:
        raise Unavailable("there are fewer than 8 distinct validation points")
    states = states_of(study, points)
    references = trees.stack([states(load()) for load in study.anchors.values()])
    return points, (references, tuple(map(str, study.anchors)))


def _measure_similarity(
    model: Model, variables: Variables, layers: States, context: Any, key: jax.Array
) -> list[Reading]:
    references, steps = context
    over_time = map_layers(
        lambda pair: jax.lax.map(lambda reference: cka_with_error(pair[0], reference), pair[1]),
        {name: (x, references[name]) for name, x in layers.items()},
    )
    pairs = {f"{a} and {b}": (layers[a], layers[b]) for a, b in itertools.combinations(layers, 2)}
    readings = [
        Reading("cka_between_layers", *result, split="val", layer=pair, undefined=_CONSTANT)
        for pair, result in map_layers(lambda pair: cka_with_error(*pair), pairs).items()
    ]
    for layer, result in over_time.items():
        where: dict[str, Any] = {"split": "val", "layer": layer, "undefined": _CONSTANT}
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
    return _of_points(
        "similarity",
        _measure_similarity,
        settings=SimilaritySettings(),
        prepare=_prepare_similarity,
        anchors=lambda steps, settings: evenly_spread(steps, settings.references),
        plots=plots,
        watch=watch,
        metrics=[Metric("cka_*", role="internal", title="CKA *")],
    )


@dataclasses.dataclass(frozen=True)
class InformationSettings(PointSettings):
    restarts: int = setting(3, "Critics fitted for each pair, on fresh splits.", least=2)
    steps: int = setting(200, "Updates of a critic.", least=1)


def _prepare_information(
    study: Study, settings: InformationSettings
) -> tuple[Points, InformationSettings]:
    points, _, _ = choose_points(study, settings)
    if len(hidden_names(study)) < 2 or len(points.scale) < MIN_ROWS * points.parts:
        raise Unavailable(f"it needs two hidden states and {MIN_ROWS} distinct validation points")
    return points, settings


def _measure_information(
    model: Model,
    variables: Variables,
    layers: States,
    settings: InformationSettings,
    key: jax.Array,
) -> list[Reading]:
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
    metrics = [
        Metric(
            "from_input",
            role="internal",
            meaning="how much a hidden state tells of the embedding, in nats",
        ),
        Metric(
            "ceiling", role="baseline", of="from_input", meaning="the most that the sample can show"
        ),
        INTERNAL,
    ]
    return _of_points(
        "information",
        _measure_information,
        settings=InformationSettings(),
        prepare=_prepare_information,
        plots=[plot],
        watch=watch,
        metrics=metrics,
    )
