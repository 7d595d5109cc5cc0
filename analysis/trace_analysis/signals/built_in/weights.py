"""The size of each part's weights, how far they have moved, and their stable rank."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trace_analysis.signals.built_in import INTERNAL
from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.signal import Earlier, Reading, Signal
from trace_analysis.signals.study import Study
from trace_data import Task
from trace_jax import Model, trees
from trace_jax.estimators.numerics import largest_singular_value, squared_distance
from trace_jax.models.layout import NO_MATRIX, Kernel, kernels_of, matrices_of
from trace_jax.models.model import Variables
from trace_jax.models.parts import Part, parts_of, spans_of
from trace_jax.settings import Settings, setting
from trace_jax.trees import is_free

SIGNALS = ("weights",)
# The kinds of group that each series shows.
_KINDS = {"layer": ["layer"], "component": ["component"], "head": ["head", "key_value"]}
_UNDEFINED = {
    "norm": "the weights are not finite",
    "distance": "the first checkpoint is this one or is gone, or there is no memory to keep it. "
    "A base model (--base) would stand for it",
    "movement": "there is no earlier checkpoint at hand, or no memory to keep it",
    "stable_rank": "this part has no matrix, only zeros, or an array whose inputs and outputs "
    "cannot be told apart",
}
_NEW_GAP = "the gap between checkpoints changes here, which changes this value"


@dataclasses.dataclass(frozen=True)
class WeightSettings(Settings):
    stable_rank: bool = setting(True, "Also find each matrix's largest singular value.")


def _prepare(study: Study, settings: WeightSettings) -> tuple[None, Any]:
    params, leaves = study.like["params"], trees.named_leaves(study.like["params"])
    kinds = {
        kind: {
            name: free
            for declared in _KINDS[kind]
            for name, part in parts_of(study.model.groups, declared, params).items()
            if (free := [piece for piece in part if is_free(leaves[piece.leaf])])
        }
        for kind in _KINDS
    }
    kernels = kernels_of(study.model, study.like, study.batch("val", 1).inputs)
    return None, functools.partial(_readings, kinds, kernels, settings)


def _readings(
    kinds: Mapping[str, Mapping[str, Part]],
    kernels: Mapping[str, Kernel | None],
    settings: WeightSettings,
    params: Any,
    earlier: Earlier,
) -> Iterator[Reading]:
    pieces = {p.name: p for parts in kinds.values() for part in parts.values() for p in part}
    now, start, previous = map(trees.named_leaves, (params, earlier.start, earlier.previous))

    @functools.cache
    def squares(name: str) -> np.ndarray:
        """A piece's norm, distance and movement; and a matrix's norm and top singular value."""
        leaf, selection = pieces[name].leaf, tuple(spans_of(pieces[name].selection))
        array = np.asarray(now[leaf])[selection]
        moves = [
            squared_distance(array, np.asarray(then[leaf])[selection]) if then else math.nan
            for then in (start, previous)
        ]
        size, kernel = squared_distance(array), kernels[leaf] if settings.stable_rank else NO_MATRIX
        if kernel is None:
            return np.array([size, *moves, math.nan, math.nan])
        matrices = matrices_of(array, kernel)
        tops = sum(largest_singular_value(matrix) ** 2 for matrix in matrices)
        return np.array([size, *moves, size if len(matrices) else 0, tops])

    def of(sums: np.ndarray, name: str, labels: tuple[str, ...]) -> Iterator[Reading]:
        values = dict(zip(("norm", "distance", "movement"), np.sqrt(sums[:3]), strict=True))
        if settings.stable_rank:
            values["stable_rank"] = sums[3] / np.where(sums[4] > 0, sums[4], np.nan)
        for metric, value in values.items():
            flags = {_NEW_GAP: metric == "movement" and len(set(earlier.gaps)) > 1}
            yield Reading(
                name.format(metric), value, labels=labels, flags=flags, undefined=_UNDEFINED[metric]
            )

    for kind, parts in filter(lambda item: item[1], kinds.items()):
        sums = np.array([sum(squares(piece.name) for piece in part) for part in parts.values()]).T
        if kind == "layer":
            yield from of(sums.sum(1), "{}", ())
        yield from of(sums, "{}_by_" + kind, tuple(parts))


def _measure(model: Model, variables: Variables, batch: None, readings: Any, key: Any) -> Any:
    return readings(variables["params"], variables.get("earlier", Earlier()))


def weights(task: Task) -> Signal:
    """Each part's norm, distance from the start, movement and stable rank. It reads no data."""
    titles = {
        "norm": "Weight norm",
        "distance": "Distance from the first checkpoint",
        "movement": "Movement of the weights",
        "stable_rank": "Stable rank",
    }
    meanings = {
        "norm": "the length of a layer's weights as one vector",
        "distance": "how far a layer's weights are from the first checkpoint's",
        "movement": "how far a layer's weights moved since the checkpoint before",
        "stable_rank": "about how many directions a layer's matrices use",
    }
    plot = Plot(
        "Weights by layer",
        [f"{metric}_by_layer" for metric in titles],
        caption="Distance is from the first checkpoint, which is the start of training only if it "
        "is step 0. Movement is from the one before. Stable rank is a matrix's squared norm over "
        "its largest squared singular value, averaged over a layer's matrices by the latter.",
        panels=("metric",),
    )
    metrics = [
        *(
            Metric(f"{name}_by_layer", role="internal", by="layer", meaning=meaning)
            for name, meaning in meanings.items()
        ),
        INTERNAL,
    ]
    return Signal(
        "weights",
        _measure,
        settings=WeightSettings(),
        prepare=_prepare,
        jit=False,
        plots=[plot],
        watch=[Watch(title, f"{metric}_by_layer") for metric, title in titles.items()],
        needs_earlier={"distance": "start", "movement": "previous"},
        metrics=metrics,
        version="2",
    )
