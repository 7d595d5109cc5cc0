"""How good the model's predictions are.

`performance` has the loss, perplexity and output accuracy (TRACE's table 3 and equation 4).
`events` factorises the accuracy over a task's nested candidate sets, each with its chance level.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in import FORWARD, undefined_if
from trace_analysis.signals.display import Metric, Plot, Watch
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import Study, Unavailable, at_cells, sample_of
from trace_data import Event, Task
from trace_data.task import EXACT, target_annotations
from trace_jax import Batch, Model
from trace_jax.estimators.numerics import at_least_float32
from trace_jax.estimators.sampling import bleu, proportion, ratio
from trace_jax.models.model import Criterion, Variables, cross_entropy, logits_in, required_logits
from trace_jax.settings import Settings, setting

SIGNALS = ("performance", "events")
NO_CHOICE = -1  # in place of a class, where the outputs are not finite


def _favours_lowest(
    criterion: Criterion, outputs: Any, logits: jax.Array, targets: jax.Array
) -> jax.Array:
    """As for distances. It is tried on made-up outputs, which could be probabilities too.

    The target's output is exchanged with another's. So the outputs' level, which a criterion may
    care about too, is the same in both trials, and so is any weight of the target's class.
    """
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
    lead = (is_target - jnp.roll(is_target, 1, -1)) / 4

    def losses_with(made_up: jax.Array) -> jax.Array:
        replaced = jax.tree.map(lambda leaf: made_up if leaf is logits else leaf, outputs)
        return criterion(replaced, targets)

    return jnp.nansum(losses_with(0.5 - lead) - losses_with(0.5 + lead)) < 0


def _chosen(criterion: Criterion, outputs: Any, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """By the `logits` among the `outputs`. A plain argmax takes a row of NaN for class 0."""
    if criterion is not cross_entropy:
        logits = jnp.where(_favours_lowest(criterion, outputs, logits, targets), -logits, logits)
    return jnp.where(jnp.isfinite(logits.max(-1)), logits.argmax(-1), NO_CHOICE)


def _if_all_chosen(
    readings: Iterable[Reading], predicted: jax.Array, scored: jax.Array
) -> Iterator[Reading]:
    """The readings, which are undefined if any scored position has no choice."""
    is_broken = jnp.any((predicted == NO_CHOICE) & scored)
    return undefined_if(is_broken, "the model's outputs are not finite", readings)


@dataclasses.dataclass(frozen=True)
class PerformanceSettings(Settings):
    examples: int = setting(2500, "Examples of each split to score.", least=1)


class _Category(NamedTuple):
    labels: tuple[str, ...]
    expected: np.ndarray  # [examples, K], each target's label or -1
    valid: np.ndarray | None  # [labels, classes], the words that have a label anywhere in the data


class _Rows(NamedTuple):
    outputs: np.ndarray  # [examples, K]
    floor: np.ndarray | None  # [examples, K], the generator's loss
    categories: dict[str, _Category]
    sentences: bool


def _category(task: Task, name: str, expected: np.ndarray, with_words: bool) -> _Category:
    """Over the labels that some sampled target has."""
    valid = np.zeros((len(task.labels[name]), task.classes), bool)
    for split in task.splits.values():
        if (labels := target_annotations(split).get(name)) is not None:
            known = (labels >= 0) & (split.targets >= 0) & (split.targets < task.classes)
            valid[labels[known], split.targets[known]] = True
    present = np.unique(expected[expected >= 0])
    return _Category(
        tuple(task.labels[name][label] for label in present),
        np.where(expected >= 0, np.searchsorted(present, expected), -1),
        valid[present] if with_words else None,
    )


def _prepare_performance(study: Study, settings: PerformanceSettings) -> tuple[Any, Any]:
    batches, rows = {}, {}
    for name in ("train", "val"):
        sample = sample_of(study, name, settings.examples)
        split, (outputs, cells) = sample.split, sample.outputs_by_example()
        sentences = bool(outputs.shape[1] > 1 and split.branches.max() == 0)
        categories = {
            annotation: _category(study.task, annotation, expected, sentences)
            for annotation, labels in target_annotations(split).items()
            if name == "val"
            and study.task.classes
            and (expected := at_cells(labels, cells)).max() >= 0
        }
        floor = None if split.logprobs is None else -split.logprobs.reshape(-1)[cells]
        batches[name] = sample.batches
        rows[name] = _Rows(outputs, floor, categories, sentences)
    return batches, rows


def _by_category(
    name: str, category: _Category, predicted: jax.Array, right: jax.Array
) -> Iterator[Reading]:
    member = jax.nn.one_hot(category.expected, len(category.labels))
    hits = {"token_accuracy": right}
    if category.valid is not None:
        hits["category_accuracy"] = jnp.asarray(category.valid)[category.expected, predicted]
    for metric, hit in hits.items():
        yield Reading(
            f"{name}/{metric}",
            *proportion(jnp.sum(member * hit[..., None], 1), member.sum(1)),
            split="val",
            labels=category.labels,
        )


def _losses(model: Model, outputs: Any, targets: jax.Array) -> jax.Array:
    """A cross-entropy is found from the odds against the target, and so keeps its digits near 0."""
    if model.criterion is not cross_entropy:
        return model.criterion(outputs, targets)
    logits = at_least_float32(required_logits(outputs, targets.shape))
    picked = jnp.take_along_axis(logits, targets[..., None], axis=-1)
    is_other = jnp.arange(logits.shape[-1]) != targets[..., None]
    return jax.nn.softplus(jax.nn.logsumexp(logits - picked, axis=-1, where=is_other))


def _predictions(model: Model, outputs: Any, targets: jax.Array) -> jax.Array | None:
    logits = logits_in(outputs, targets.shape) if targets.dtype.kind in "iu" else None
    # The highest of one logit is always the first, whatever the model says.
    if logits is None or logits.shape[-1] == 1:
        return None
    return _chosen(model.criterion, outputs, logits, targets)


def _accuracies(
    predicted: jax.Array, targets: jax.Array, rows: _Rows, split: str
) -> Iterator[Reading]:
    scored = jnp.asarray(rows.outputs >= 0)
    right = (predicted == targets) & scored
    yield Reading("token_accuracy", *proportion(right.sum(1), scored.sum(1)), split=split)
    if rows.sentences:
        exact = jnp.all(right == scored, axis=1)
        yield Reading("exact_match", *proportion(exact, jnp.ones(len(exact))), split=split)
        score = bleu(predicted, targets, scored)
        yield Reading("bleu", *score, split=split, undefined="no target has four tokens")
    for name, category in rows.categories.items():
        yield from _by_category(name, category, predicted, right)


def _split_readings(
    model: Model, variables: Variables, batches: Batch, rows: _Rows, split: str
) -> Iterator[Reading]:
    def score(batch: Batch) -> tuple[jax.Array, jax.Array | None]:
        outputs, _ = model.apply(variables, batch.inputs, None)
        return _losses(model, outputs, batch.targets), _predictions(model, outputs, batch.targets)

    def by_example(values: jax.Array) -> jax.Array:
        return jnp.asarray(values).reshape(-1)[rows.outputs]

    losses, guesses = jax.lax.map(score, batches)
    scored = jnp.asarray(rows.outputs >= 0)
    weights = by_example(batches.weights) * scored
    for prefix, values in (("", by_example(losses)), ("floor_", rows.floor)):
        if values is not None:
            loss = ratio(jnp.sum(jnp.where(scored, values, 0) * weights, 1), weights.sum(1))
            yield Reading(f"{prefix}loss", *loss, split=split)
            if model.criterion is cross_entropy:
                perplexity = jnp.exp(loss.value)
                error = perplexity * loss.stderr
                yield Reading(f"{prefix}perplexity", perplexity, error, split=split)
    if guesses is None:
        return
    predicted, targets = by_example(guesses), by_example(batches.targets)
    accuracies = _accuracies(predicted, targets, rows, split)
    yield from _if_all_chosen(accuracies, predicted, scored)


def _measure_performance(
    model: Model, variables: Variables, batches: Any, rows: Any, key: jax.Array
) -> list[Reading]:
    return [r for s in rows for r in _split_readings(model, variables, batches[s], rows[s], s)]


def performance(task: Task) -> Signal:
    """Loss, perplexity, accuracy, exact match and BLEU. One forward pass over two samples."""
    headline = ("loss", "perplexity", "floor_perplexity", "token_accuracy", "exact_match", "bleu")
    val = task.splits["val"]
    annotations = list(target_annotations(val))
    floor = " The dashed floor is the generator's own score: a model that beats it is leaking."
    forced = "Each prediction is made from the true tokens before it."
    plots = [
        Plot(
            "Loss and perplexity",
            ("loss", "perplexity"),
            caption="With dropout off." + ("" if val.logprobs is None else floor),
            panels=("metric",),
            references={"floor_loss": "loss", "floor_perplexity": "perplexity"},
            log_y=True,
        ),
        Plot(
            "Prediction accuracy",
            ("token_accuracy", "exact_match", "bleu"),
            caption=forced if val.weights.ndim == 2 else "",
            panels=("metric",),
        ),
        Plot("Performance at the last step", headline, kind="table"),
    ]
    plots += [
        Plot(
            f"Output accuracy by {name}",
            (f"{name}/category_accuracy", f"{name}/token_accuracy"),
            caption="Category accuracy accepts any word that can have the target's label; token "
            "accuracy only the target itself.",
            panels=("metric",),
            compare=name == "roles",
        )
        for name in annotations
    ]
    watch = [
        Watch("Validation loss", "loss", "val"),
        Watch("Validation accuracy", "token_accuracy", "val"),
        Watch("Exact match", "exact_match", "val"),
        Watch("Training loss", "loss", "train"),
        Watch("Training accuracy", "token_accuracy", "train"),
        *(Watch(f"Accuracy by {n}", f"{n}/token_accuracy", "val") for n in annotations),
    ]
    metrics = [
        Metric("loss", role="loss", gain="The {split} loss drops"),
        Metric(
            "exact_match",
            role="score",
            meaning="the share of examples in which every prediction is right",
            gain="The model gets more examples wholly right",
            compare=True,
        ),
        Metric(
            "token_accuracy",
            role="accuracy",
            gain="More {split} targets are predicted right",
            compare=True,
        ),
        Metric("bleu", role="score", title="BLEU", compare=True),
        Metric("perplexity", role="error", compare=True),
        Metric("floor_*", role="floor", of="*", meaning="a perfect model"),
        Metric(
            "*/token_accuracy",
            role="score",
            by="*",
            meaning="the share of right predictions, where the target has this label",
        ),
        Metric("*/category_accuracy", role="score", by="*"),
    ]
    return Signal(
        "performance",
        _measure_performance,
        settings=PerformanceSettings(),
        prepare=_prepare_performance,
        plots=plots,
        watch=watch,
        cost=dataclasses.replace(FORWARD, passes=2),
        metrics=metrics,
        version="2",
    )


@dataclasses.dataclass(frozen=True)
class EventSettings(Settings):
    examples: int = setting(10_000, "Validation examples to score.", least=1)


class _Candidates(NamedTuple):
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


def _prepare_events(study: Study, settings: EventSettings) -> tuple[Batch, _Candidates]:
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
    return sample.batches, _Candidates(outputs, sets, groups, labels, chance, tuple(task.events))


def factorise(predicted: jax.Array, context: _Candidates) -> Iterator[Reading]:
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
        share, *counts = _if_all_chosen(counted, predicted, jnp.asarray(context.outputs >= 0))
        yield from (share, Reading(f"chance({event.name})", context.chance[event.name], **where))
        yield from counts


def _measure_events(
    model: Model, variables: Variables, batches: Batch, context: _Candidates, key: jax.Array
) -> list[Reading]:
    def predict(batch: Batch) -> jax.Array:
        outputs, _ = model.apply(variables, batch.inputs, None)
        logits = required_logits(outputs, batch.weights.shape)
        return _chosen(model.criterion, outputs, logits, batch.targets)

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
    metrics = [
        Metric("chance(*)", role="baseline", of="*", meaning="a uniform guess"),
        Metric("*", role="event"),
    ]
    return Signal(
        "events",
        _measure_events,
        settings=EventSettings(),
        prepare=_prepare_events,
        stages=stages,
        plots=plots,
        watch=watch,
        cost=Cost(),
        metrics=metrics,
        version="2",
    )
