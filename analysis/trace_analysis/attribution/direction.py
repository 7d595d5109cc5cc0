"""The direction along which examples are scored at one checkpoint.

A step on an example moves the trained weights by minus P times its loss's gradient, where P is
Adam's preconditioner. That changes the skill's score by minus the slope of the example's loss along
P g, where g is the score's gradient. So P g is the direction, and it serves every example.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import Score, score_of
from trace_data import Skill, TrainingData
from trace_data.skill import SHARED
from trace_jax import devices, trees
from trace_jax.checkpoints.trainable import Assemble
from trace_jax.checkpoints.trained import Trained, trained_at
from trace_jax.errors import require
from trace_jax.trees import Tree

# Of the mean root of the second moment, added to each. A weight that no batch has moved yet has
# almost none, and Adam's step along it is bounded only because the moment rises with that step.
_DAMPING = 0.1
_SAMPLED = 32  # examples, whose gradients stand in for moments that were not saved
_COPIES = 3  # of the weights in a `Direction`, at most


class Direction(NamedTuple):
    trained: Trained  # on the device
    along: Tree  # like `trained.params`
    half: Tree | None  # the part of it that is of half of the skill's examples, if it has several
    yardstick: float  # g P g: the gain from a step on the skill's score itself
    has_moments: bool  # that were saved


@functools.partial(jax.jit, static_argnums=0)
def _assembled(assemble: Assemble, params: Tree, fixed: Tree) -> Tree:
    return assemble(params, fixed)


@functools.partial(jax.jit, static_argnums=0)
def _pulled_back(assemble: Assemble, params: Tree, fixed: Tree, gradient: Tree) -> Tree:
    return jax.vjp(lambda p: trees.free_part(assemble(p, fixed)["params"]), params)[1](gradient)[0]


def _gradient(score: Score, trained: Trained, folds: range) -> Tree:
    """In the weights that were trained."""
    given = trained.assemble, trained.params, trained.fixed
    return _pulled_back(*given, score.gradient(_assembled(*given), folds))


@jax.jit
def _with_square(total: Tree, gradient: Tree) -> Tree:
    """An example whose gradient is not finite is named later, and must spoil no other."""
    return jax.tree.map(lambda a, g: a + jnp.where(jnp.isfinite(g), g, 0) ** 2, total, gradient)


@jax.jit
def _preconditioned(one: Tree, other: Tree, second_moment: Tree) -> tuple[Tree, Tree, Tree]:
    """For g = `one` + `other`: P g, P `other` and g P g.

    P is taken to have no scale of its own, so clipping and the correction of bias drop out.
    """
    roots = jax.tree.map(jnp.sqrt, second_moment)
    floor = _DAMPING * sum(map(jnp.sum, jax.tree.leaves(roots))) / float(trees.count(roots))
    gradient = jax.tree.map(jnp.add, one, other)
    along, half = (
        jax.tree.map(lambda g, root: g / (1 + jnp.where(root > 0, root / floor, 0)), own, roots)
        for own in (gradient, other)
    )
    return along, half, sum(map(jnp.vdot, jax.tree.leaves(gradient), jax.tree.leaves(along)))


class Directions:
    """`at(step)` gives each. They are kept for their second use if there is room for `count`."""

    def __init__(self, question: Question, data: TrainingData, count: int) -> None:
        self._question, self._data = question, data
        self._score = score_of(question.study, question.skill, folds=2)
        needed = count * _COPIES * trees.size_in_bytes(question.study.like)
        self._has_room = needed < devices.free_memory() / 4
        self._made: dict[int, Direction] = {}

    def at(self, step: int) -> Direction:
        direction = self._made.get(step) or self._direction(step)
        if self._has_room:
            self._made[step] = direction
        return direction

    @functools.cached_property
    def _sample(self) -> Score:
        """Minus the loss of some of the data, whose folds serve as batches."""
        order = np.random.default_rng(0).permutation(len(self._data))
        drawn = self._data.blocks(1, set(order[: 4 * _SAMPLED].tolist()).__contains__)
        # Some of those that are drawn may have had no loss, or even all.
        places = [place for place, _ in drawn] or [next(self._data.blocks(1))[0]]
        split = self._data.take(order[np.isin(order, places)][:_SAMPLED]).split
        skill = Skill(self._data.name, split, options=np.full(split.weights.shape, SHARED))
        return score_of(self._question.study, skill)

    def _estimated_moment(self, trained: Trained) -> Tree:
        total = jax.tree.map(jnp.zeros_like, trained.params)
        for fold in range(len(self._sample.folds)):
            total = _with_square(total, _gradient(self._sample, trained, range(fold, fold + 1)))
        return total

    def _direction(self, step: int) -> Direction:
        question, folds = self._question, len(self._score.folds)
        load = functools.partial(trained_at, question.study.model, question.trajectory)
        trained = load(step)
        adam = trained.adam
        if step == 0:  # it has no moments, and the next checkpoint's are of the steps from there
            adam = load(question.subject.steps[1]).adam
        params, fixed = jax.device_put((trained.params, trained.fixed))
        trained = Trained(params, fixed, trained.assemble, trained.running)
        moment = adam.second_moment if adam else self._estimated_moment(trained)
        halves = (_gradient(self._score, trained, range(first, folds, 2)) for first in (0, 1))
        along, half, yardstick = _preconditioned(*halves, moment)
        require(
            np.isfinite(yardstick),
            f"The gradient of {question.subject.name} is not finite at step {step}, so no example "
            "can be scored for it. Leave out the skill's examples whose loss is undefined.",
        )
        return Direction(trained, along, half if folds > 1 else None, float(yardstick), bool(adam))
