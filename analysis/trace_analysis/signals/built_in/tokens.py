"""Each scored token's loss, and its means by position and by label."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import FORWARD
from trace_analysis.signals.built_in._options import prediction_losses
from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study, sample_of
from trace_data import Task
from trace_data.task import REPETITION, Labels, inherited_annotations, target_labels
from trace_jax import Batch, Model
from trace_jax.estimators.sampling import ratio
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting

SIGNALS = ("tokens",)
_POSITION_BINS = 8
_LATEST, _EARLY_SHARE = 500, 0.1  # Olsson et al. compare the 500th token with the 50th


@dataclasses.dataclass(frozen=True)
class TokenLossSettings(Settings):
    examples: int = setting(512, "Validation examples whose tokens are followed.", least=2)


class _Grid(NamedTuple):
    """Arrays are [examples, columns], for those rows and columns of the split that are scored."""

    outputs: np.ndarray  # the flat index of each among the outputs, or -1
    weights: np.ndarray
    coords: dict[str, list[int]]
    labels: dict[str, Labels]
    in_context: tuple[tuple[int, int], np.ndarray] | None  # two positions, and where each is


def _position_bins(positions: np.ndarray) -> Labels:
    """Of positions from 1, or -1. The bins widen, as the loss changes fastest at first."""
    first, last = positions[positions > 0].min(), positions.max()
    edges = first - 1 + np.unique(np.geomspace(1, last - first + 2, _POSITION_BINS + 1).round())
    spans = zip(edges[:-1].astype(int), edges[1:].astype(int) - 1, strict=True)
    names = [f"{low}" if low == high else f"{low} to {high}" for low, high in spans]
    return Labels(np.digitize(positions, edges) - 1, names)


def _early_and_late(positions: np.ndarray) -> tuple[tuple[int, int], np.ndarray] | None:
    """The late one is the last that half of the examples score."""
    counts = np.bincount(positions[positions > 0])[: _LATEST + 1]
    late = int(np.flatnonzero(2 * counts >= len(positions)).max(initial=0))
    early = round(_EARLY_SHARE * late)
    where = np.stack([positions == early, positions == late])
    where &= where.any(2, keepdims=True).all(0)
    return ((early, late), where) if where.any(2).all(0).sum() > 1 else None


def _present(labels: Labels, scored: np.ndarray) -> Labels:
    ids = np.where(scored, labels.ids, -1)
    used = np.unique(ids[ids >= 0])
    return Labels(
        np.where(ids >= 0, np.searchsorted(used, ids), -1), [labels.names[i] for i in used]
    )


def _prepare(study: Study, settings: TokenLossSettings) -> tuple[Batch, Any]:
    sample = sample_of(study, "val", settings.examples)
    outputs, cells = sample.outputs_by_example()
    outputs, cells, table = outputs[outputs >= 0], cells[outputs >= 0], sample.layout.table
    (rows, at_row), (columns, at_column) = (
        np.unique(index, return_inverse=True) for index in np.divmod(cells, sample.layout.width)
    )

    def spread(values: np.ndarray, fill: int) -> np.ndarray:
        grid = np.full((len(rows), len(columns)), fill, values.dtype)
        grid[at_row, at_column] = values
        return grid

    positions = spread(table.positions[cells] + 1, -1)
    labels = {
        name: found._replace(ids=found.ids[:, columns])
        for name, found in target_labels(study.task, sample.split, rows).items()
    }
    if np.ptp(positions[positions > 0]):
        labels.setdefault("position", _position_bins(positions))
    labels = {name: _present(found, positions > 0) for name, found in labels.items()}
    return sample.batches, _Grid(
        spread(outputs, -1),
        spread(table.weights[cells], 0),
        {"example": rows.tolist(), "column": columns.tolist()},
        {name: found for name, found in labels.items() if found.names},
        _early_and_late(positions),
    )


def _means(losses: jax.Array, grid: _Grid) -> Iterator[Reading]:
    for name, (ids, names) in grid.labels.items():
        by_label = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=len(names)))
        mean = ratio(by_label(losses * grid.weights, ids), by_label(grid.weights, ids))
        yield Reading(f"loss_by/{name}", *mean, split="val", labels=tuple(names))
    if grid.in_context is not None:
        positions, where = grid.in_context
        early, late = jnp.sum(losses * where, 2) / where.sum(2).clip(1)
        yield Reading("in_context", *ratio(late - early, 1.0 * where[0].any(1)), split="val")
        yield Reading("in_context_position", jnp.array(positions), labels=("early", "late"))


def _measure(
    model: Model, variables: Variables, batches: Batch, grid: _Grid, key: jax.Array
) -> list[Reading]:
    score = functools.partial(prediction_losses, model, variables)
    losses, scored = jax.lax.map(score, batches).reshape(-1)[grid.outputs], grid.outputs >= 0
    each = Reading(
        "loss",
        jnp.where(scored, losses, jnp.nan),
        split="val",
        dims=("example", "column"),
        coords=grid.coords,
        undefined="this token is not scored, or its loss is not finite",
    )
    return [each, *_means(jnp.where(scored, losses, 0), grid)]


def tokens(task: Task) -> Signal:
    """Each token's loss, for groups learned together and the in-context score. One forward pass."""
    inherited = inherited_annotations(task.splits["val"])
    names = dict.fromkeys(
        [*task.splits["val"].target_annotations, *inherited, REPETITION, "position"]
    )
    plots = [
        Plot(f"Loss by {name}", [f"loss_by/{name}"], y_label="Validation loss") for name in names
    ]
    caption = (
        "The loss at a late position less that at an early one, in the same examples. Below 0, "
        "the model gains from its context. The metric in_context_position has the two positions."
    )
    plots.append(Plot("In-context score", ["in_context"], y_label="Loss", caption=caption))
    watch = [Watch(f"Loss by {name}", f"loss_by/{name}", "val") for name in names]
    metrics = [
        Metric("loss", role="token_losses"),
        Metric(
            "loss_by/*",
            role="error",
            by="*",
            meaning="the mean loss of the targets that have this label",
        ),
        Metric(
            "in_context",
            role="error",
            meaning="the loss late in a sequence less that early in it",
            gain="Late tokens gain on early ones",
        ),
    ]
    return Signal(
        "tokens",
        _measure,
        settings=TokenLossSettings(),
        prepare=_prepare,
        plots=plots,
        watch=[Watch("In-context score", "in_context", "val"), *watch],
        cost=FORWARD,
        metrics=metrics,
        # Version 2 only adds the curves of inherited annotations. Without any, results that are
        # stored as version 1 are whole, and must not be measured again.
        version="2" if inherited else "1",
    )
