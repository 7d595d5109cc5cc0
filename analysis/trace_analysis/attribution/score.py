"""A skill's score as a function of the weights, and its gradient. Higher is better.

It is the `skills` signal's mean margin where the model picks an option, and else minus its loss of
a token. Either is a sum of the losses of predictions, each times a slope, so it is differentiated
one batch at a time. Shapes: N examples, K options, P outputs of all the batches.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._options import Pool, Terms, losses_of, prepared, scores_of
from trace_analysis.signals.study import Study
from trace_data import Skill
from trace_data.skill import CHOSEN
from trace_jax import Batch, Model, devices, trees
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.model import Variables
from trace_jax.trees import Tree

FOLDS = 8


class _Chunk(NamedTuple):
    """One batch. Its examples are all of one fold."""

    batch: Batch
    classes: int  # as a `Pool` has it
    outputs: slice  # of the P


def _chunks(pools: Sequence[Pool]) -> Iterator[_Chunk]:
    first = 0
    for batches, classes in pools:
        size = batches.weights[0].size * max(1, classes)
        for number in range(len(batches.weights)):
            yield _Chunk(trees.take(batches, number), classes, slice(first, first + size))
            first += size


def _compiled(function: Callable[..., Any], model: Model, **options: Any) -> Callable[..., Any]:
    return jax.jit(
        full_precision(functools.partial(function, model)),
        static_argnames="classes",
        compiler_options=dict(devices.current_hardware().repeatable),
        **options,
    )


def _with_gradient(
    model: Model, total: Tree, variables: Variables, batch: Batch, slopes: jax.Array, classes: int
) -> Tree:
    def weighted(params: Tree) -> jax.Array:
        losses = losses_of(model, {**variables, "params": params}, batch, classes).ravel()
        return jnp.sum(jnp.where(slopes != 0, losses, 0) * slopes)

    params = variables["params"]
    gradient = jax.grad(trees.of_free_part(weighted, params))(trees.free_part(params))
    return jax.tree.map(jnp.add, total, gradient)


class Score:
    """Each program is compiled when it is first needed, and holds one batch at a time.

    Attributes:
        metric: the `skills` signal's name for it: `margin`, or `loss`, of which it is minus.
        folds: up to 8 disjoint random groups, of the examples' numbers.
        weights: [N], with a mean of 1: how much each example counts. For a loss that goes with its
            scored tokens, so `values / weights` is minus each example's own loss of a token.
    """

    def __init__(self, study: Study, skill: Skill) -> None:
        count = min(FOLDS, len(skill))
        shuffled = np.random.default_rng(1).permutation(len(skill))
        self.metric = "margin" if skill.kind in CHOSEN else "loss"
        self.folds = [np.sort(shuffled[fold::count]) for fold in range(count)]
        pools, terms = prepared(study, [skill.part(fold) for fold in self.folds], apart=True)
        chunks = list(_chunks(pools))
        ends = [chunk.outputs.stop for chunk in chunks]
        self._size = ends[-1]
        self._chunks = [
            [chunks[i] for i in np.unique(np.searchsorted(ends, own.outputs, "right"))]
            for own in terms
        ]
        joined = Terms(*map(np.concatenate, zip(*terms, strict=True)))
        options = np.array([len(example.options) for example in skill.examples])
        self._layout = (
            joined._replace(examples=np.concatenate(self.folds)[joined.examples]),
            skill.rights,
            np.arange(options.max()) < options[:, None],
        )
        self._has_rivals = options.max() > 2  # so the best wrong option depends on the weights
        self._terms = jax.jit(functools.partial(_terms, self.metric))
        self._slopes = jax.jit(jax.grad(lambda *given: _terms(self.metric, *given)[0].mean()))
        self._losses = _compiled(losses_of, study.model)
        self._with_gradient = _compiled(_with_gradient, study.model, donate_argnums=0)
        self.weights = np.asarray(self._terms(np.zeros(self._size), *self._layout)[1], float)

    def _chunks_of(self, folds: Iterable[int] | None) -> list[_Chunk]:
        wanted = range(len(self.folds)) if folds is None else folds
        return [chunk for fold in wanted for chunk in self._chunks[fold]]

    def _all_losses(self, variables: Variables, chunks: Iterable[_Chunk]) -> np.ndarray:
        """[P], with 0 for the other batches."""
        losses = np.zeros(self._size)
        for batch, classes, outputs in chunks:
            losses[outputs] = np.ravel(self._losses(variables, batch, classes=classes))
        return losses

    def values(self, variables: Variables, folds: Iterable[int] | None = None) -> np.ndarray:
        """[N], whose mean is the score. Examples that are in none of `folds` get 0."""
        losses = self._all_losses(jax.device_put(variables), self._chunks_of(folds))
        return np.asarray(self._terms(losses, *self._layout)[0], float)

    def gradient(self, variables: Variables, folds: Iterable[int] | None = None) -> Tree:
        """Of `values(variables, folds).mean()`, so the folds' gradients sum to the score's.

        It is shaped like `trees.free_part(params)`, which is like `params` if all are real floats.
        """
        variables, chunks = jax.device_put(variables), self._chunks_of(folds)
        losses = self._all_losses(variables, chunks if self._has_rivals else ())
        slopes = np.asarray(self._slopes(losses, *self._layout))
        free = jax.eval_shape(trees.free_part, variables["params"])
        total = jax.tree.map(jnp.zeros_like, free)
        for batch, classes, outputs in chunks:
            total = self._with_gradient(total, variables, batch, slopes[outputs], classes=classes)
        return total


def _terms(
    metric: str, losses_P: jax.Array, terms: Terms, rights: np.ndarray, offered: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """[N] each: the examples' values, and their weights."""
    scores = scores_of(losses_P[terms.outputs], terms, rights, offered)
    if metric == "margin":
        return scores.margin, jnp.ones_like(scores.margin)
    return -scores.loss / scores.weight.mean(), scores.weight / scores.weight.mean()


def score_of(study: Study, skill: Skill) -> Score:
    return Score(study, skill)
