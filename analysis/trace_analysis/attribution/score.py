"""A skill's score as a function of the weights, and its gradient. Higher is better.

It is the `skills` signal's mean margin where the model picks an option, and else minus its loss of
a token. Either is a sum of the losses of predictions, each times a slope, so it is differentiated
one batch at a time. Shapes: N examples, K options, P outputs of all the batches.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._options import (
    Pool,
    Scores,
    Terms,
    joined_terms,
    losses_of,
    offered_in,
    pooled_losses,
    prepared,
    scores_of,
)
from trace_analysis.signals.study import Study
from trace_data import Skill
from trace_data.skill import CHOSEN, SHARED
from trace_jax import Batch, devices, trees
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.model import Variables
from trace_jax.trees import Tree

FOLDS = 8
Leaves = dict[str, Any]  # of the variables, by their paths, such as `params/head`
Running = Callable[[Any], Variables]  # in pure JAX: what a score is given, to what the model reads
# Of a gradient on the device: its sum so far, a batch's term, and as much again for working.
_GRADIENT_COPIES = 3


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


def metric_of(skill: Skill) -> str:
    return "margin" if skill.kind in CHOSEN else "loss"


def _with_needed_terms(skill: Skill) -> Skill:
    """What all the options share cancels in a margin, so its logits need not be made."""
    if skill.kind not in ("pairs", "choices"):
        return skill
    weights = skill.split.weights * (skill.options != SHARED)
    return dataclasses.replace(skill, split=dataclasses.replace(skill.split, weights=weights))


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """In full float32, and to the same bits each time."""
    repeatable = dict(devices.current_hardware().repeatable)
    return jax.jit(full_precision(function), compiler_options=repeatable, **options)


def _with_gradient(
    losses_at: Callable[..., jax.Array],
    total: Leaves,
    variables: Variables,
    batch: Batch,
    slopes: jax.Array,
    classes: int,
) -> Leaves:
    """`total` plus the batch's gradient in the leaves that it has."""
    leaves = trees.named_leaves(variables)

    def weighted(own: Leaves) -> jax.Array:
        losses = losses_at(trees.with_leaves(variables, leaves | own), batch, classes)
        return jnp.sum(jnp.where(slopes != 0, losses.ravel(), 0) * slopes)

    own = {name: leaves[name] for name in total}
    gradient = jax.grad(trees.of_free_part(weighted, own))(trees.free_part(own))
    return jax.tree.map(jnp.add, total, gradient)


def in_groups(leaves: Leaves, room: float) -> list[Leaves]:
    """Few groups, each of which has one leaf or takes no more bytes than `room`."""
    groups: list[Leaves] = []
    for name in sorted(leaves, key=lambda name: -trees.size_in_bytes(leaves[name])):
        fits = (x for x in groups if trees.size_in_bytes([x, leaves[name]]) <= room)
        if (group := next(fits, None)) is None:
            groups.append(group := {})
        group[name] = leaves[name]
    return groups


class Score:
    """Each program is compiled when it is first needed, and holds one batch at a time.

    Attributes:
        metric: the `skills` signal's name for it: `margin`, or `loss`, of which it is minus.
        folds: disjoint random groups, of the examples' numbers.
        weights: [N], with a mean of 1: how much each example counts. For a loss that goes with its
            scored tokens, so `values / weights` is minus each example's own loss of a token.
    """

    def __init__(self, study: Study, skill: Skill, folds: int, running: Running) -> None:
        def losses_at(variables: Variables, batch: Batch, classes: int) -> jax.Array:
            return losses_of(study.model, running(variables), batch, classes)

        skill, count = _with_needed_terms(skill), min(folds, len(skill))
        shuffled = np.random.default_rng(1).permutation(len(skill))
        self.metric = metric_of(skill)
        self.folds = [np.sort(shuffled[fold::count]) for fold in range(count)]
        pools, terms = prepared(study, [skill.part(fold) for fold in self.folds], apart=True)
        chunks = list(_chunks(pools))
        ends = [chunk.outputs.stop for chunk in chunks]
        self._size = ends[-1]
        self._chunks = [
            [chunks[i] for i in np.unique(np.searchsorted(ends, own.outputs, "right"))]
            for own in terms
        ]
        joined, offered = joined_terms(terms), offered_in([skill])
        joined = joined._replace(examples=np.concatenate(self.folds)[joined.examples])
        self._layout = joined, skill.rights, offered
        self._has_rivals = offered.shape[1] > 2  # so the best wrong option depends on the weights
        self._terms = jax.jit(functools.partial(_terms, self.metric))
        self._slopes = jax.jit(jax.grad(lambda *given: _terms(self.metric, *given)[0].mean()))
        self._losses = compiled(losses_at, static_argnames="classes")
        self._with_gradient = compiled(
            functools.partial(_with_gradient, losses_at),
            static_argnames="classes",
            donate_argnums=0,
        )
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

        It is on the host, and shaped like `trees.free_part(params)`.
        """
        params = {"params": variables["params"]}
        leaves = self.gradient_in(trees.named_leaves(params), variables, folds, lambda _, x: x)
        return trees.with_leaves(params, leaves)["params"]

    @functools.cached_property
    def _room(self) -> float:
        """Asked once, with the weights in place, since other groups would be compiled anew."""
        return devices.free_memory() / _GRADIENT_COPIES

    def gradient_in(
        self,
        names: Iterable[str],
        variables: Variables,
        folds: Iterable[int] | None,
        reduced: Callable[[str, jax.Array], Any],
    ) -> dict[str, np.ndarray]:
        """As `gradient`, in only these leaves of any collection, and each as it is `reduced`.

        Where the device has no room for all of them, it makes a pass for each group that fits.
        """
        variables, chunks = jax.device_put(variables), self._chunks_of(folds)
        losses = self._all_losses(variables, chunks if self._has_rivals else ())
        slopes = np.asarray(self._slopes(losses, *self._layout))
        leaves = trees.named_leaves(variables)
        free = jax.eval_shape(trees.free_part, {name: leaves[name] for name in names})

        def of_group(group: Leaves) -> dict[str, np.ndarray]:
            total = jax.tree.map(jnp.zeros_like, group)
            for batch, classes, own in chunks:
                total = self._with_gradient(total, variables, batch, slopes[own], classes=classes)
            return {name: np.asarray(reduced(name, leaf)) for name, leaf in total.items()}

        return dict(collections.ChainMap(*map(of_group, in_groups(free, self._room))))


def _terms(
    metric: str, losses_P: jax.Array, terms: Terms, rights: np.ndarray, offered: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """[N] each: the examples' values, and their weights."""
    return _weighted(metric, scores_of(losses_P[terms.outputs], terms, rights, offered))


def _weighted(metric: str, scores: Scores) -> tuple[Any, Any]:
    if metric == "margin":
        return scores.margin, np.ones(len(scores.margin))
    return -scores.loss / scores.weight.mean(), scores.weight / scores.weight.mean()


def score_of(
    study: Study, skill: Skill, *, folds: int = FOLDS, running: Running = lambda given: given
) -> Score:
    """Fewer folds need less padding. Two are the even and the odd ones of the usual eight."""
    return Score(study, skill, folds, running)


def scorer_of(
    study: Study, skills: Sequence[Skill]
) -> Callable[[Variables], list[tuple[np.ndarray, np.ndarray]]]:
    """Each skill's `Score.values` and `Score.weights`, from one program for all of them."""
    pools, terms = prepared(study, list(map(_with_needed_terms, skills)))
    joined, offered = joined_terms(terms), offered_in(skills)
    rights = np.concatenate([skill.rights for skill in skills])
    spans = list(itertools.pairwise(np.cumsum([0, *map(len, skills)])))

    def measure(variables: Variables, batches: Sequence[Batch]) -> Scores:
        own = [Pool(x, pool.classes) for x, pool in zip(batches, pools, strict=True)]
        losses_P = pooled_losses(study.model, variables, own)
        return scores_of(losses_P[joined.outputs], joined, rights, offered)

    program = compiled(measure)

    def by_skill(variables: Variables) -> list[tuple[np.ndarray, np.ndarray]]:
        scores = jax.device_get(program(variables, [pool.batches for pool in pools]))
        return [
            _weighted(metric_of(skill), trees.take(scores, slice(*span)))
            for skill, span in zip(skills, spans, strict=True)
        ]

    return by_skill
