"""The log-probability of every option of every skill's examples, from as few programs as will do.

Rows of like length are pooled over the skills, so a folder of many compiles no slower than one. A
term is one prediction's part in one option's score. Shapes: E examples of all skills, P terms,
K options.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.study import CHUNK_TOKENS, Study
from trace_data import Skill
from trace_data.skill import SHARED
from trace_data.split import extents, joined_rows, real_positions
from trace_jax import Batch, Model, trees
from trace_jax.batches.layout import make_layout
from trace_jax.batches.sampling import fold_batches
from trace_jax.errors import require
from trace_jax.estimators.numerics import at_least_float32
from trace_jax.models.huggingface import PretrainedModel
from trace_jax.models.model import (
    PyTorchModel,
    Variables,
    is_built_in,
    is_packed,
    logits_in,
    required_logits,
)

# The longest rows of the first pool. Those of each further pool are up to 4 times as long.
_FIRST_POOL, _FIRST_PACKED_POOL = 32, 512
_SHORTEST_PACKED_ROW = 128  # short examples leave less of so long a row unused
_TIED = 2e-6  # of an option's score
Rows = dict[int, np.ndarray]  # by the skill's number


class Pool(NamedTuple):
    batches: Batch
    classes: int  # if not 0, each prediction gives a loss for each of so many


class Terms(NamedTuple):
    """[P] each. They come skill by skill, in the order of each one's `targets[weights > 0]`."""

    outputs: np.ndarray  # the place of each one's loss among those that the pools give
    examples: np.ndarray
    options: np.ndarray
    weights: np.ndarray


def _classes(skill: Skill) -> int:
    return len(skill.examples[0].options) if skill.kind == "labels" else 0


def _takes_any_length(model: Model) -> bool:
    return is_packed(model) or isinstance(model, PyTorchModel)


def _pooled_rows(model: Model, skills: Sequence[Skill]) -> list[Rows]:
    pools: dict[Any, Rows] = collections.defaultdict(dict)
    first = _FIRST_PACKED_POOL if is_packed(model) else _FIRST_POOL
    for number, skill in enumerate(skills):
        split, sizes = skill.split, np.zeros(len(skill.split))
        form: list[Any] = [_classes(skill), split.mask is None, jax.tree.structure(split.inputs)]
        if _takes_any_length(model) and real_positions(split).ndim == 2:
            sizes = np.ceil(np.log2(extents(split) / first) / 2).clip(0)
        else:
            form += [array.shape[1:] for array in jax.tree.leaves((split.inputs, split.targets))]
        if not is_packed(model):  # it reads each branch as a row, or else each row whole
            sizes = 2 * sizes + (split.branches.reshape(len(split), -1).max(1) > 0)
        for size in np.unique(sizes):
            pools[(*form, size)][number] = np.flatnonzero(sizes == size)
    return list(pools.values())


def _batched(
    model: Model, skills: Sequence[Skill], rows: Rows, apart: bool
) -> tuple[Batch, np.ndarray]:
    """And the output that has each of the rows' scored predictions, in their order."""
    parts = [(skills[number].split, own) for number, own in rows.items()]
    split = joined_rows(parts, trim=_takes_any_length(model))
    layout = make_layout(split, packed=is_packed(model))
    if layout.packed:
        length = max(layout.row_length, _SHORTEST_PACKED_ROW)
        layout = dataclasses.replace(layout, row_length=length)
    ends = np.cumsum([len(own) for own in rows.values()])[: -1 if apart else 0]
    units = np.split(
        np.arange(len(layout)), np.searchsorted(layout.units.origin // layout.width, ends)
    )
    dealt = np.ravel(list(itertools.zip_longest(*units, fillvalue=-1)))
    folds, cells = fold_batches(layout, dealt, len(units), CHUNK_TOKENS)
    batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), folds)
    cells, outputs = cells.ravel(), np.full(split.weights.size, -1)
    outputs[cells[cells >= 0]] = np.flatnonzero(cells >= 0)
    return batches, outputs[split.weights.ravel() > 0]


def _check_ids(study: Study, skill: Skill, batches: Batch) -> None:
    """JAX would read an id that is out of range as the nearest one, or give NaN."""
    split, batch = skill.split, trees.take(batches, 0)
    outputs, _ = jax.eval_shape(
        lambda v, x: study.model.apply(v, x, None), study.like, batch.inputs
    )
    logits = logits_in(outputs, batch.weights.shape)
    if logits is not None and split.targets.dtype.kind in "iu":
        largest = max(int(split.targets[split.weights > 0].max()), _classes(skill) - 1)
        require(
            largest < logits.shape[-1],
            f"The skill {skill.name!r} has targets up to {largest:,}, and the model predicts 0 to "
            f"{logits.shape[-1] - 1:,}. Read it with the model's own tokenizer.",
        )
    if is_built_in(study.model):
        require(
            split.inputs.max() < study.task.vocabulary,
            f"The skill {skill.name!r} has tokens that this model has no embedding for. Keep to "
            "those of its corpus.",
        )


def _largest_target(skill: Skill) -> float:
    return float(skill.split.targets[skill.split.weights > 0].max())


def _terms_of(skill: Skill, outputs: np.ndarray, first_example: int) -> Terms:
    examples, options = skill.predictions()
    weights = skill.split.weights[skill.split.weights > 0]
    if classes := _classes(skill):
        outputs = np.ravel(outputs[:, None] + np.arange(classes))
        options = np.tile(np.arange(classes), len(examples))
        examples, weights = examples.repeat(classes), weights.repeat(classes)
    return Terms(outputs, first_example + examples, options, weights)


def prepared(
    study: Study, skills: Sequence[Skill], *, apart: bool = False
) -> tuple[list[Pool], list[Terms]]:
    """The pools, and each skill's terms. With `apart`, no batch holds rows of two skills."""
    pools, before = [], 0
    places = [np.zeros(skill.split.weights.shape, np.int32) for skill in skills]
    for rows in _pooled_rows(study.model, skills):
        batches, outputs = _batched(study.model, skills, rows, apart)
        _check_ids(study, max((skills[number] for number in rows), key=_largest_target), batches)
        classes = _classes(skills[next(iter(rows))])
        outputs = before + outputs * max(1, classes)
        for number, own in rows.items():
            row, *column = np.nonzero(skills[number].split.weights[own] > 0)
            places[number][own[row], *column], outputs = np.split(outputs, [len(row)])
        pools.append(Pool(batches, classes))
        before += batches.weights.size * max(1, classes)
    firsts = np.cumsum([0, *map(len, skills)])
    return pools, [
        _terms_of(skill, own[skill.split.weights > 0], first)
        for skill, own, first in zip(skills, places, firsts, strict=False)
    ]


def joined_terms(terms: Sequence[Terms]) -> Terms:
    return Terms(*map(np.concatenate, zip(*terms, strict=True)))


def offered_in(skills: Sequence[Skill]) -> np.ndarray:
    """[E, K]: whether each example has that option."""
    counts = np.array([len(example.options) for skill in skills for example in skill.examples])
    return np.arange(counts.max()) < counts[:, None]


def prediction_losses(model: Model, variables: Variables, batch: Batch) -> jax.Array:
    """Shaped like the batch's weights. Where a weight is 0, the value means nothing."""
    if isinstance(model, PretrainedModel):
        # Its loss never holds all the logits. It is linear in the weights, so this is its terms.
        return jax.grad(lambda w: model.loss(variables, batch._replace(weights=w))[0])(
            batch.weights
        )
    return model.criterion(model.apply(variables, batch.inputs, None)[0], batch.targets)


def losses_of(model: Model, variables: Variables, batch: Batch, classes: int) -> jax.Array:
    if not classes:
        return at_least_float32(prediction_losses(model, variables, batch))
    outputs, _ = model.apply(variables, batch.inputs, None)
    logits = at_least_float32(required_logits(outputs, batch.weights.shape))
    return -jax.nn.log_softmax(logits)[..., :classes]


def pooled_losses(model: Model, variables: Variables, pools: Sequence[Pool]) -> jax.Array:
    """Flat, as `Terms.outputs` counts them."""

    def of_pools() -> Iterator[jax.Array]:
        for batches, classes in pools:
            yield jax.lax.map(lambda b, k=classes: losses_of(model, variables, b, k), batches)

    return jnp.concatenate([losses.ravel() for losses in of_pools()])


class Scores(NamedTuple):
    """[E] each."""

    loss: jax.Array  # the right option's weighted sum
    weight: jax.Array
    margin: jax.Array
    hit: jax.Array  # 1 if it is right. Options that tie for the lead share it
    choice: jax.Array


def scores_of(losses_P: jax.Array, terms: Terms, rights: np.ndarray, offered: np.ndarray) -> Scores:
    """`rights` is [E], and `offered` is from `offered_in`."""
    _, examples, options, weights = terms
    count, width = offered.shape

    def summed(values: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
        """Of each option's own terms [E, K], and of all the right one's [E]."""
        column = jnp.where(options == SHARED, width, options)
        sums = jnp.zeros((count, width + 1), values.dtype).at[examples, column].add(values)
        return sums[:, :-1], sums[jnp.arange(count), rights] + sums[:, -1]

    (own_EK, loss), (_, weight) = summed(losses_P * weights), summed(weights)
    scores_EK = jnp.where(offered, -own_EK, -jnp.inf)
    is_right = jnp.arange(width) == rights[:, None]
    right = scores_EK[jnp.arange(count), rights]
    margin = right - jnp.where(is_right, -jnp.inf, scores_EK).max(1)
    # Equal options may be summed in another order, and rounding must not choose between them.
    # A tie keeps its gradient, as a model that starts from zeros has nothing but ties.
    margin -= jax.lax.stop_gradient(jnp.where(jnp.abs(margin) < _TIED * jnp.abs(right), margin, 0))
    leads = scores_EK >= scores_EK.max(1, keepdims=True) - _TIED * jnp.abs(right[:, None])
    hit = jnp.sum(leads & is_right, 1) / leads.sum(1)  # NaN where the scores are
    return Scores(loss, weight, margin, hit, scores_EK.argmax(1))
