"""The direction along which examples are scored at one checkpoint.

A step on an example moves the trained weights by minus P times its loss's gradient, where P is the
optimiser's preconditioner. That changes the skill's score by minus the slope of the example's loss
along P g, where g is the score's gradient. So P g is the direction, and it serves every example.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import score_of
from trace_analysis.attribution.slopes import Assemble
from trace_jax import trees
from trace_jax.checkpoints.trained import Trained, trained_at
from trace_jax.errors import require
from trace_jax.trees import Tree

# Of the mean root of the second moment, added to each. A weight that no batch has moved yet has
# almost none, and Adam's step along it is bounded only because the moment rises with that step.
_DAMPING = 1.0


class Direction(NamedTuple):
    trained: Trained  # on the device
    along: Tree  # like `trained.params`
    yardstick: float  # g P g: the gain from a step on the skill's score itself
    has_moments: bool


def _pulled_back(assemble: Assemble, params: Tree, fixed: Tree, gradient: Tree) -> Tree:
    return jax.vjp(lambda p: trees.free_part(assemble(p, fixed)["params"]), params)[1](gradient)[0]


def _preconditioned(gradient: Tree, second_moment: Tree | None) -> tuple[Tree, jax.Array]:
    """P g and g P g, where P is 1 for a weight with no moment and 1/2 at the mean.

    P has no scale of its own, so neither clipping nor the correction of bias has a part in it.
    """
    along = gradient
    if second_moment is not None:
        roots = jax.tree.map(jnp.sqrt, second_moment)
        floor = _DAMPING * sum(map(jnp.sum, jax.tree.leaves(roots))) / float(trees.count(roots))
        along = jax.tree.map(lambda g, root: g / (1 + root / floor), gradient, roots)
    return along, sum(map(jnp.vdot, jax.tree.leaves(gradient), jax.tree.leaves(along)))


class Directions:
    """Compiles once for all the checkpoints of a question."""

    def __init__(self, question: Question) -> None:
        self._question, self._score = question, score_of(question.study, question.skill)
        self._assembled = jax.jit(lambda assemble, *given: assemble(*given), static_argnums=0)
        self._pulled_back = jax.jit(_pulled_back, static_argnums=0)
        self._preconditioned = jax.jit(_preconditioned)
        self._load = functools.partial(trained_at, question.study.model, question.trajectory)

    @property
    def half(self) -> Sequence[int]:
        """The folds of one half of the skill's examples. None if it has only one example."""
        return range(1, len(self._score.folds), 2)

    def at(self, step: int, folds: Sequence[int] | None = None) -> Direction:
        trained = self._load(step)
        adam, later = trained.adam, [x for x in self._question.trajectory.steps if x > step]
        if adam is None and later:  # as at step 0. The next moments are of the steps from here
            adam = self._load(later[0]).adam
        params, fixed = jax.device_put((trained.params, trained.fixed))
        gradient = self._score.gradient(self._assembled(trained.assemble, params, fixed), folds)
        gradient = self._pulled_back(trained.assemble, params, fixed, gradient)
        along, yardstick = self._preconditioned(gradient, adam and adam.second_moment)
        require(
            np.isfinite(yardstick),
            f"The gradient of {self._question.subject.name} is not finite at step {step}, so no "
            "example can be scored for it. Leave out the skill's examples whose loss is undefined.",
        )
        trained = dataclasses.replace(trained, params=params, fixed=fixed, adam=None)
        return Direction(trained, along, float(yardstick), adam is not None)
