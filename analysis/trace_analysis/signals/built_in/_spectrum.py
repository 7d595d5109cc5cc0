"""The top eigenvalues, the trace and the gradient, with their errors: from a basis, or without one.

Shapes: F folds, K eigenvalues, S random vectors, G sums of the diagonal, of which the first is all.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_analysis.signals.built_in import _curvature as shared
from trace_jax import Batch, Model
from trace_jax.estimators import numerics, operators
from trace_jax.estimators.hessian import hutchinson
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.operators import Curvature, curvature_influences
from trace_jax.estimators.sampling import (
    Sampled,
    from_influences,
    mean_and_influences,
    mean_and_stderr,
    over_folds,
)
from trace_jax.models.model import Variables
from trace_jax.trees import Tree, free_part


class Summary(NamedTuple):
    top: Eigenpairs
    pulls: jax.Array  # [F, K], each fold's influence on each eigenvalue
    traces: Sampled  # [G]
    gradient_norm: Sampled
    # The share of the gradient's square along the eigenvectors, and its error if that is known.
    in_top_1: tuple[jax.Array, ...]
    in_top_k: tuple[jax.Array, ...]


class _Problem(NamedTuple):
    curvature_of: Callable[[Batch], Curvature]
    rows: shared.Rows
    like: Tree
    sums: Callable[[Tree], jax.Array]  # a diagonal, like the parameters, to [G]
    samples: int
    settings: shared.LanczosSettings


def _with_basis(problem: _Problem, lanczos_key: jax.Array, trace_key: jax.Array) -> Summary:
    gradient, matvec = problem.curvature_of(problem.rows.batches)
    top = shared.eigenpairs(matvec, gradient, problem.settings, lanczos_key)
    how: dict[str, Any] = {
        "key": trace_key,
        "samples": problem.samples,
        "reduce": lambda flat: problem.sums(operators.as_tree(flat, problem.like)),
    }
    pulls = curvature_influences(problem.curvature_of, problem.rows.folds, gradient, top, **how)
    length = numerics.norm(gradient)
    cosines = top.vectors @ gradient / length
    shares = cosines**2
    moved = 2 * (cosines * pulls.along - shares * pulls.gradient_norm[:, None]) / length
    return Summary(
        top,
        pulls.values,
        shared.with_both_errors(hutchinson(matvec, gradient, known=top, **how), pulls.sums),
        from_influences(length, pulls.gradient_norm),
        from_influences(shares[0], moved[:, 0]),
        from_influences(shares.sum(), moved.sum(1)),
    )


def _without_basis(problem: _Problem, lanczos_key: jax.Array, trace_key: jax.Array) -> Summary:
    """No two eigenvectors need be at hand together, so nothing here shows how they would turn."""
    curvature_of, folds, like = problem.curvature_of, problem.rows.folds, problem.like
    gradient, matvec = curvature_of(problem.rows.batches)
    length, keys = numerics.length(gradient), jax.random.split(trace_key, problem.samples)

    def by_fold(measure: Callable[[Curvature], jax.Array]) -> jax.Array:
        return jax.lax.map(lambda fold: measure(curvature_of(fold)), folds)

    def visit(v: Tree) -> tuple[jax.Array, ...]:
        def luck(key: jax.Array) -> jax.Array:
            """How far these signs put the diagonal of v v' from the truth."""
            along = problem.sums(numerics.times(v, numerics.random_signs(key, like)))
            return along[0] * along - problem.sums(numerics.times(v, v))

        pulls = over_folds(lambda fold: numerics.dot(v, curvature_of(fold).matvec(v)), folds)
        # Making the gradient again costs less than a product, and keeping it a whole vector.
        slope = numerics.dot(v, curvature_of(numerics.after(pulls, problem.rows.batches)).gradient)
        return pulls, slope / length, jax.lax.map(luck, keys)

    def draw(key: jax.Array) -> jax.Array:
        signs = numerics.random_signs(key, like)
        return by_fold(lambda own: problem.sums(numerics.times(signs, own.matvec(signs))))

    stretch = by_fold(lambda own: numerics.dot(own.gradient, gradient) / length)
    draws, trace_pulls = mean_and_influences(
        jax.lax.map(draw, numerics.after(stretch, keys)).swapaxes(0, 1), folds
    )
    top, (pulls, cosines, luck) = shared.few_vector_eigenpairs(
        matvec, like, visit, problem.settings, numerics.after(draws, lanczos_key)
    )
    # Taking out each draw's luck along the eigenvectors removes most of the variance, and no mean.
    values, known_pulls, luck = map(jnp.nan_to_num, (top.values, pulls, luck))
    draws -= jnp.einsum("k,ksg->sg", values, luck)
    trace_pulls = trace_pulls.mean(1) - known_pulls.T @ luck.mean(1)
    return Summary(
        top,
        pulls.T,
        shared.with_both_errors(mean_and_stderr(draws), trace_pulls),
        from_influences(length, mean_and_influences(stretch, folds)[1]),
        (cosines[0] ** 2,),
        (jnp.sum(cosines**2),),
    )


def summarise(
    model: Model,
    variables: Variables,
    rows: shared.Rows,
    settings: shared.LanczosSettings,
    key: jax.Array,
    samples: int,
    groups: Mapping[str, operators.Groups],
) -> Summary:
    def sums(diagonal: Tree) -> jax.Array:
        whole = jnp.stack([leaf.sum() for leaf in jax.tree.leaves(diagonal)]).sum(keepdims=True)
        return jnp.concatenate([whole, *(group.sums(diagonal) for group in groups.values())])

    curvature_of = shared.curvature_of(model, variables, settings, flat=not settings.few_vectors)
    problem = _Problem(curvature_of, rows, free_part(variables["params"]), sums, samples, settings)
    return (_without_basis if settings.few_vectors else _with_basis)(
        problem, *jax.random.split(key)
    )
