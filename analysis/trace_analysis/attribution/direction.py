"""The direction along which examples are scored at one checkpoint.

A step on an example moves the trained weights by minus P times its loss's gradient, where P is
Adam's preconditioner. That changes the skill's score by minus the slope of the example's loss along
P g, where g is the score's gradient. So P g is the direction, and it serves every example.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import FOLDS, Score, score_of
from trace_data import Skill, TrainingData
from trace_data.skill import SHARED
from trace_jax import devices, trees
from trace_jax.checkpoints.trainable import Assemble
from trace_jax.checkpoints.trained import Trained, trained_at
from trace_jax.errors import require
from trace_jax.models.model import Variables
from trace_jax.trees import Tree

# Of the mean root of the second moment, added to each. A weight that no batch has moved yet has
# almost none, and Adam's step along it is bounded only because the moment rises with that step.
_DAMPING = 0.1
# Examples whose gradients stand in for moments that were not saved: a quarter, within these limits.
# A rare token that is in none of them seems never to have been trained on.
_SAMPLED = 32, 256
_COPIES = 3  # of the weights in a `Direction`, at most


class Direction(NamedTuple):
    """On the host."""

    trained: Trained
    along: Tree  # like `trained.params`
    half: Tree | None  # the part of it that is of half of the skill's examples, if it has several
    yardstick: float  # g P g: the gain from a step on the skill's score itself
    has_moments: bool  # that were saved


def _gradient(score: Score, trained: Trained, folds: Sequence[int]) -> Tree:
    return score.gradient({"params": trained.params, "fixed": trained.fixed}, folds)


def _with_square(total: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """An example whose gradient is not finite is named later, and must spoil no other."""
    return total + np.where(np.isfinite(gradient), gradient, 0) ** 2


def _preconditioned(one: Tree, other: Tree, second_moment: Tree) -> tuple[Tree, Tree, float]:
    """For g = `one` + `other`: P g, P `other` and g P g. A leaf at a time, to spare memory.

    P is taken to have no scale of its own, so clipping and the correction of bias drop out.
    """
    roots = sum(np.sqrt(x).sum(dtype=float) for x in jax.tree.leaves(second_moment))
    floor = float(_DAMPING * roots / trees.count(second_moment)) or 1.0

    def of_leaf(first: np.ndarray, second: np.ndarray, moment: np.ndarray) -> Any:
        gradient, factor = first + second, 1 / (1 + np.sqrt(moment) / floor)
        along = gradient * factor
        return along, second * factor, np.sum(gradient * along, dtype=float)

    with np.errstate(invalid="ignore", over="ignore"):  # the caller names what is not finite
        found = jax.tree.map(of_leaf, one, other, second_moment)
    along, half, terms = jax.tree.transpose(jax.tree.structure(one), None, found)
    return along, half, float(sum(jax.tree.leaves(terms)))


class Directions:
    """`at(step)` gives each. They are kept for their second use if there is room for `count`."""

    def __init__(self, question: Question, data: TrainingData, count: int) -> None:
        self._question, self._data = question, data
        self._scores: dict[Skill, Score] = {}
        needed = count * _COPIES * trees.size_in_bytes(question.study.like)
        self._has_room = needed < devices.free_memory() / 4
        self._made: dict[int, Direction] = {}

    def at(self, step: int) -> Direction:
        direction = self._made.get(step) or self._direction(step)
        if self._has_room:
            self._made[step] = direction
        return direction

    def _score(self, skill: Skill, folds: int, running: Assemble) -> Score:
        """In the weights that were trained, so an adapter's base has no gradient and no copy."""

        def of_trained(given: Tree) -> Variables:
            return running(given["params"], given["fixed"])

        if skill not in self._scores:
            study = self._question.study
            self._scores[skill] = score_of(study, skill, folds=folds, running=of_trained)
        return self._scores[skill]

    @functools.cached_property
    def _sample(self) -> Skill:
        """Some of the data, whose folds serve as batches."""
        order = np.random.default_rng(0).permutation(len(self._data))
        count = int(np.clip(len(order) // 4, *_SAMPLED))
        drawn = self._data.blocks(1, set(order[: 4 * count].tolist()).__contains__)
        # Some of those that are drawn may have had no loss, or even all.
        places = [place for place, _ in drawn] or [next(self._data.blocks(1))[0]]
        split = self._data.take(order[np.isin(order, places)][:count]).split
        return Skill(self._data.name, split, options=np.full(split.weights.shape, SHARED))

    def _estimated_moment(self, trained: Trained) -> Tree:
        score = self._score(self._sample, FOLDS, trained.running)
        total = jax.tree.map(np.zeros_like, trained.params)
        for fold in range(len(score.folds)):
            total = jax.tree.map(_with_square, total, _gradient(score, trained, [fold]))
        return total

    def _direction(self, step: int) -> Direction:
        question = self._question
        load = functools.partial(trained_at, question.study.model, question.trajectory)
        trained = load(step)
        adam = trained.adam
        if step == 0:  # it has no moments, and the next checkpoint's are of the steps from there
            adam = load(question.subject.steps[1]).adam
        # Without the moments, which a kept direction would hold on to.
        trained = Trained(trained.params, trained.fixed, trained.assemble, trained.running)
        moment = adam.second_moment if adam else self._estimated_moment(trained)
        score = self._score(question.skill, 2, trained.running)
        folds = len(score.folds)
        one, other = (_gradient(score, trained, range(first, folds, 2)) for first in (0, 1))
        along, half, yardstick = _preconditioned(one, other, moment)
        require(
            np.isfinite(yardstick),
            f"The gradient of {question.subject.name} is not finite at step {step}, so no example "
            "can be scored for it. Leave out the skill's examples whose loss is undefined.",
        )
        return Direction(trained, along, half if folds > 1 else None, yardstick, bool(adam))
