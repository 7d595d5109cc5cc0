"""Accuracy factorised over a task's nested candidate sets, each factor with its chance level."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._choosing import chosen, if_all_chosen
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal, Unavailable
from trace_analysis.signals.study import Study, at_cells, sample_of
from trace_data import Event, Task
from trace_data.task import EXACT
from trace_jax import Batch, Model
from trace_jax.estimators.sampling import proportion
from trace_jax.models.model import Variables
from trace_jax.models.outputs import required_logits
from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class EventSettings(Settings):
    examples: int = setting(10_000, "Validation examples to score.", least=1)


class _Context(NamedTuple):
    outputs: np.ndarray  # [examples, K]
    sets: dict[str, np.ndarray]  # [examples, K, candidates], padded with -1
    groups: dict[str, np.ndarray]  # [examples, K, labels], whether a prediction is in a group
    labels: dict[str, tuple[str, ...]]
    chance: dict[str, np.ndarray]  # [labels] for each event
    events: tuple[Event, ...]


def _chance(
    event: Event, sets: dict[str, np.ndarray], groups: np.ndarray, classes: int
) -> np.ndarray:
    """What a guess that is uniform over all classes would score, in each group."""

    def distinct(members: np.ndarray) -> np.ndarray:
        return (members >= 0) & ~np.tril(members[..., None] == members[..., None, :], -1).any(-1)

    inside = distinct(sets[event.inside])
    given = np.full(inside.shape[:2], classes)
    if event.given:
        inside &= (sets[event.inside][..., None] == sets[event.given][..., None, :]).any(-1)
        given = distinct(sets[event.given]).sum(-1)
    hits, trials = (np.einsum("nk,nkg->g", x, groups) for x in (inside.sum(-1), given))
    return np.divide(hits, trials, out=np.full(len(hits), np.nan), where=trials > 0)


def _prepare(study: Study, settings: EventSettings) -> tuple[Batch, _Context]:
    sample, task = sample_of(study, "val", settings.examples), study.task
    split, (outputs, cells) = sample.split, sample.outputs_by_example()
    rows = at_cells(np.cumsum(split.weights > 0) - 1, cells)
    sets = {name: members[rows] for name, members in split.candidates.items()}
    sets[EXACT] = at_cells(split.targets, cells)[..., None]
    labels = {event.by: tuple(task.labels.get(event.by, ())) for event in task.events}
    groups = {
        by: at_cells(split.target_annotations[by], cells)[..., None] == np.arange(len(names))
        if by
        else (cells >= 0)[..., None]
        for by, names in labels.items()
    }
    chance = {e.name: _chance(e, sets, groups[e.by], task.classes) for e in task.events}
    return sample.batches, _Context(outputs, sets, groups, labels, chance, tuple(task.events))


def factorise(predicted: jax.Array, context: _Context) -> Iterator[Reading]:
    """The readings for the predicted classes [examples, K]."""
    within = {
        name: jnp.any(s == predicted[..., None], -1, keepdims=True)
        for name, s in context.sets.items()
    }
    for event in context.events:
        given = context.groups[event.by] & within.get(event.given, True)
        hits, trials = jnp.sum(given & within[event.inside], 1), given.sum(1)
        where: dict[str, Any] = {"split": "val", "labels": context.labels[event.by]}
        undefined = f"no prediction is in {event.given or 'this group'}"
        counted = (
            Reading(event.name, *proportion(hits, trials), undefined=undefined, **where),
            Reading(f"hits({event.name})", hits.sum(0), **where),
            Reading(f"trials({event.name})", trials.sum(0), **where),
        )
        share, *counts = if_all_chosen(counted, predicted, jnp.asarray(context.outputs >= 0))
        yield from (share, Reading(f"chance({event.name})", context.chance[event.name], **where))
        yield from counts


def _measure(
    model: Model, variables: Variables, batches: Batch, context: _Context, key: jax.Array
) -> list[Reading]:
    def predict(batch: Batch) -> jax.Array:
        outputs, _ = model.apply(variables, batch.inputs, None)
        logits = required_logits(outputs, batch.weights.shape)
        return chosen(model.criterion, outputs, logits, batch.targets)

    predicted = jax.lax.map(predict, batches)
    return list(factorise(predicted.reshape(-1)[context.outputs], context))


def events(task: Task) -> Signal:
    """The stages of a task with candidate sets, such as Alchemy. One forward pass."""
    if not task.events:
        raise Unavailable("the task defines no events")
    figures: dict[str, list[Event]] = {}
    for event in task.events:
        figures.setdefault(event.figure, []).append(event)
    plots = [
        Plot(
            title,
            [event.name for event in group],
            y_label="Probability",
            caption="X|Y is the chance that a prediction is in the set X, given that it is in Y; C "
            "is the exact answer. Dashed lines are what a uniform guess scores.",
            panels=("label",),
            references={f"chance({event.name})": event.name for event in group},
            compare=True,
        )
        for title, group in figures.items()
    ]
    stages = [event.name for event in task.events if event.stage]
    watched = [*stages, EXACT, *(event.name for event in task.events if event.by)]
    watch = [Watch(f"P({name})", name, "val") for name in dict.fromkeys(watched)]
    return Signal(
        "events",
        _measure,
        settings=EventSettings(),
        prepare=_prepare,
        stages=stages,
        plots=plots,
        watch=watch,
        version="2",
    )
