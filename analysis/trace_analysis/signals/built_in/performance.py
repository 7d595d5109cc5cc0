"""Loss, perplexity and output accuracy (TRACE's table 3 and equation 4)."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._choosing import chosen, if_all_chosen
from trace_analysis.signals.display import Plot, Watch
from trace_analysis.signals.signal import Reading, Signal
from trace_analysis.signals.study import Study, at_cells, sample_of
from trace_data import Task
from trace_data.targets import target_annotations
from trace_jax import Batch, Model
from trace_jax.estimators import at_least_float32
from trace_jax.estimators.bleu import bleu
from trace_jax.estimators.sampling import proportion, ratio
from trace_jax.models.model import Variables, cross_entropy
from trace_jax.models.outputs import logits_in, required_logits
from trace_jax.settings import Settings, setting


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


def _prepare(study: Study, settings: PerformanceSettings) -> tuple[Any, Any]:
    batches, rows = {}, {}
    for name in ("train", "val"):
        sample = sample_of(study, name, settings.examples)
        split, (outputs, cells) = sample.split, sample.outputs_by_example()
        sentences = outputs.shape[1] > 1 and split.branches.max() == 0
        categories = {
            annotation: _category(study.task, annotation, expected, bool(sentences))
            for annotation, labels in target_annotations(split).items()
            if name == "val"
            and study.task.classes
            and (expected := at_cells(labels, cells)).max() >= 0
        }
        floor = None if split.logprobs is None else -split.logprobs.reshape(-1)[cells]
        batches[name], rows[name] = (
            sample.batches,
            _Rows(outputs, floor, categories, bool(sentences)),
        )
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
    return chosen(model.criterion, outputs, logits, targets)


def _accuracies(
    predicted: jax.Array, targets: jax.Array, rows: _Rows, split: str
) -> Iterator[Reading]:
    scored = jnp.asarray(rows.outputs >= 0)
    right = (predicted == targets) & scored
    yield Reading("token_accuracy", *proportion(right.sum(1), scored.sum(1)), split=split)
    if rows.sentences:
        exact = jnp.all(right == scored, axis=1)
        yield Reading("exact_match", *proportion(exact, jnp.ones(len(exact))), split=split)
        score_ = bleu(predicted, targets, scored)
        yield Reading("bleu", *score_, split=split, undefined="no target has four tokens")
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
    yield from if_all_chosen(accuracies, predicted, scored)


def _measure(
    model: Model, variables: Variables, batches: Any, rows: Any, key: jax.Array
) -> list[Reading]:
    return [r for s in rows for r in _split_readings(model, variables, batches[s], rows[s], s)]


def performance(task: Task) -> Signal:
    """Loss, perplexity, accuracy, exact match and BLEU. One forward pass over two samples."""
    headline = ("loss", "perplexity", "floor_perplexity", "token_accuracy", "exact_match", "bleu")
    val = task.splits["val"]
    annotations = list(target_annotations(val))
    floor = " The dashed floor is the generator's own score: a model that beats it is leaking."
    plots = [
        Plot(
            "Loss and perplexity",
            ("loss", "perplexity"),
            caption="With dropout off." + floor * (val.logprobs is not None),
            panels=("metric",),
            references={"floor_loss": "loss", "floor_perplexity": "perplexity"},
            log_y=True,
        ),
        Plot(
            "Prediction accuracy",
            ("token_accuracy", "exact_match", "bleu"),
            caption="Each prediction is made from the true tokens before it."
            * (val.weights.ndim == 2),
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
    return Signal(
        "performance",
        _measure,
        settings=PerformanceSettings(),
        prepare=_prepare,
        plots=plots,
        watch=watch,
        version="2",
    )
