"""What the curvature signals share: their rows, their operator and the spectrum's summary.

Shapes: F folds, K eigenvalues, S random vectors, G sums of the diagonal, of which the first is all.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from trace_analysis.signals.built_in import undefined_if
from trace_analysis.signals.signal import Reading
from trace_analysis.signals.study import Study, folds_of, sample_of
from trace_jax import Batch, Model, trees
from trace_jax.estimators import numerics, operators
from trace_jax.estimators.few_vectors import few_vector_lanczos
from trace_jax.estimators.hessian import Curvature, exact_diagonal
from trace_jax.estimators.lanczos import Eigenpairs, effective_rank, lanczos
from trace_jax.estimators.numerics import Operator, unit_of
from trace_jax.estimators.operators import (
    OPERATORS,
    along_vectors,
    by_rank,
    curvature,
    curvature_influences,
)
from trace_jax.estimators.sampling import (
    PARTS,
    Estimate,
    Sampled,
    from_influences,
    mean_and_influences,
    mean_and_stderr,
    over_folds,
)
from trace_jax.models.model import Variables, cross_entropy
from trace_jax.settings import Settings, setting
from trace_jax.trees import Tree, free_part

_FOLDS_WITHOUT_BASIS = 8
NO_SPECTRUM = (
    "the spectrum is zero or not finite, or an eigenvalue is repeated, which only a basis can count"
)


@dataclasses.dataclass(frozen=True)
class OperatorSettings(Settings):
    examples: int = setting(128, "Examples whose mean loss is differentiated.", least=1)
    operator: str = setting("hessian", "The matrix to measure.", choices=OPERATORS)
    chunk_tokens: int = setting(
        4096, "Tokens held at once. More is faster, in more memory.", least=1
    )


@dataclasses.dataclass(frozen=True)
class LanczosSettings(OperatorSettings):
    k: int = setting(10, "Eigenvalues of largest magnitude to find.", least=1)
    tolerance: float = setting(
        1e-3, "Residual at which one counts as found, relative to it.", above=0
    )
    max_iterations: int = setting(300, "Products allowed.", least=1)
    basis_size: int = setting(0, "Lanczos vectors kept; 0 is 2k + 2, and at least k + 9.", least=0)
    few_vectors: int = setting(
        0,
        "Above 0, no basis is kept, and eigenvectors are rebuilt this many at a time. It is chosen "
        "for you where the basis does not fit.",
        least=0,
    )


class Rows(NamedTuple):
    """The same examples twice: as one stack of batches, and in folds for the error."""

    batches: Batch
    folds: Batch


def rows_of(
    study: Study, settings: OperatorSettings, split: str = "train", folds: int = PARTS
) -> Rows:
    # Each fold's products go through all the parameters, however few its tokens.
    folds = min(folds, _FOLDS_WITHOUT_BASIS) if getattr(settings, "few_vectors", 0) else folds
    asked = split, settings.examples, settings.chunk_tokens
    return Rows(sample_of(study, *asked).batches, folds_of(study, *asked, folds)[0])


def prepare(study: Study, settings: OperatorSettings) -> tuple[Rows, OperatorSettings]:
    return rows_of(study, settings), settings


def curvature_of(
    model: Model, variables: Variables, settings: OperatorSettings, *, flat: bool = True
) -> Callable[[Batch], Curvature]:
    return lambda batches: curvature(model, variables, batches, settings.operator, flat=flat)


def with_both_errors(estimate: Estimate, influences: jax.Array) -> Sampled:
    """Its error is that of the random vectors and that of the examples together."""
    sampled = from_influences(estimate.value, influences)
    return sampled._replace(stderr=jnp.hypot(sampled.stderr, estimate.stderr))


def _goal(settings: LanczosSettings, like: Tree) -> dict[str, Any]:
    k = min(settings.k, trees.count(like))
    return {"k": k, "tolerance": settings.tolerance, "max_iterations": settings.max_iterations}


def eigenpairs(
    matvec: Operator, like: jax.Array, settings: LanczosSettings, key: jax.Array
) -> Eigenpairs:
    return lanczos(matvec, like, key=key, basis_size=settings.basis_size, **_goal(settings, like))


def few_vector_eigenpairs(
    operator: Operator,
    like: Tree,
    visit: Callable[[Tree], Any],
    settings: LanczosSettings,
    key: jax.Array,
    ranked: bool = True,
) -> tuple[Eigenpairs, Any]:
    goal = _goal(settings, like) | {"check_repeats": ranked}
    return few_vector_lanczos(operator, like, visit, key=key, held=settings.few_vectors, **goal)


Search = Callable[[Tree, Any], tuple[Eigenpairs, jax.Array]]


def scaled_search(
    model: Model,
    variables: Variables,
    rows: Rows,
    settings: LanczosSettings,
    key: jax.Array,
    *,
    ranked: bool = False,
) -> Search:
    """`search(S, shift)` gives the top of S H S + shift, less the shift, and its influences [F, K].

    S is diagonal, given as a tree that broadcasts against the parameters. `ranked` says that each
    value's rank is read, so that a repeated one must not be missed.
    """
    flat, free = not settings.few_vectors, free_part(variables["params"])
    of_batches = curvature_of(model, variables, settings, flat=flat)
    gradient, matvec = of_batches(rows.batches)

    def search(scale: Tree, shift: Any) -> tuple[Eigenpairs, jax.Array]:
        if flat:
            whole = jax.tree.map(lambda s, x: jnp.broadcast_to(s, x.shape), scale, free)
            scale = ravel_pytree(whole)[0]

        def operator(v: Tree) -> Tree:
            return numerics.plus(numerics.times(scale, matvec(numerics.times(scale, v))), shift, v)

        def pulls_on(vector: Tree) -> jax.Array:
            v = numerics.times(scale, vector)
            return over_folds(lambda fold: numerics.dot(v, of_batches(fold).matvec(v)), rows.folds)

        if flat:
            top = eigenpairs(operator, gradient, settings, key)
            pulls = along_vectors(of_batches, rows.folds, scale * top.vectors)
        else:
            top, by_vector = few_vector_eigenpairs(operator, free, pulls_on, settings, key, ranked)
            pulls = by_vector.T
        top = top._replace(values=top.values - shift, vectors=top.values[:0])
        return top, by_rank(top.values, pulls)

    return search


def unconverged(converged: jax.Array) -> dict[str, jax.Array]:
    return {"unconverged: raise max_iterations": ~converged}


def unless_saturated(
    readings: list[Reading], model: Model, variables: Variables, batches: Batch
) -> list[Reading]:
    """The readings, undefined if the softmax on `batches` has too few digits left for curvature."""
    totals, weights = jax.lax.map(lambda batch: model.loss(variables, batch), batches)
    is_tiny = totals.sum() / weights.sum() < 8 * jnp.finfo(totals.dtype).eps
    why = "the loss is so near 0 that rounding makes the right class's probability 1"
    return list(undefined_if(is_tiny & (model.criterion is cross_entropy), why, readings))


def ranks(count: int) -> tuple[str, ...]:
    return tuple(str(rank) for rank in range(1, count + 1))


def spectrum_readings(top: Eigenpairs, influences: jax.Array, split: str) -> list[Reading]:
    """`influences` [F, K] are the folds' on the eigenvalues. A residual is the solver's doubt."""
    where: dict[str, Any] = {
        "split": split,
        "flags": unconverged(top.converged),
        "undefined": NO_SPECTRUM,
    }
    formulas: dict[str, Any] = {
        "top_sum": jnp.sum,
        "effective_rank": effective_rank,
        "score": lambda values: values.sum() / jnp.sqrt(effective_rank(values)),
    }
    labels, ranked = ranks(len(top.values)), by_rank(top.values, influences)
    unit = unit_of(top.values)  # slopes are taken at a scale whose square cannot vanish
    drowned = jnp.abs(top.values) < 100 * jnp.finfo(top.values.dtype).eps * jnp.abs(top.values[0])
    flags = where["flags"] | {"so far below the largest that rounding has changed it": drowned}
    found = from_influences(top.values, ranked)
    readings = [Reading("eigenvalue", *found, labels=labels, **where | {"flags": flags})]
    for name, formula in formulas.items():
        value, slopes = formula(top.values), jax.grad(formula)(top.values / unit)
        slopes = slopes / unit if name == "effective_rank" else slopes
        # The entropy has no slope at an eigenvalue of 0.
        found = from_influences(value, influences @ jnp.where(top.values != 0, slopes, 0))
        readings.append(Reading(name, *found, **where))
    return [*readings, Reading("residual", top.residuals, labels=labels, **where)]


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
    rows: Rows
    like: Tree
    sums: Callable[[Tree], jax.Array]  # a diagonal, like the parameters, to [G]
    samples: int
    settings: LanczosSettings


def _with_basis(problem: _Problem, lanczos_key: jax.Array, trace_key: jax.Array) -> Summary:
    gradient, matvec = problem.curvature_of(problem.rows.batches)
    top = eigenpairs(matvec, gradient, problem.settings, lanczos_key)

    def sums(flat: jax.Array) -> jax.Array:
        return problem.sums(operators.as_tree(flat, problem.like))

    how: dict[str, Any] = {"key": trace_key, "samples": problem.samples, "reduce": sums}
    pulls = curvature_influences(problem.curvature_of, problem.rows.folds, gradient, top, **how)
    traces = pulls.diagonal
    if gradient.size <= problem.samples:
        traces = Estimate(sums(exact_diagonal(matvec, gradient)), jnp.zeros_like(traces.stderr))
    length = numerics.norm(gradient)
    cosines = top.vectors @ gradient / length
    shares = cosines**2
    moved = 2 * (cosines * pulls.along - shares * pulls.gradient_norm[:, None]) / length
    return Summary(
        top,
        pulls.values,
        with_both_errors(traces, pulls.sums),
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
    top, (pulls, cosines, luck) = few_vector_eigenpairs(
        matvec, like, visit, problem.settings, numerics.after(draws, lanczos_key)
    )
    # Taking out each draw's luck along the eigenvectors removes most of the variance, and no mean.
    values, known_pulls, luck = map(jnp.nan_to_num, (top.values, pulls, luck))
    draws -= jnp.einsum("k,ksg->sg", values, luck)
    trace_pulls = trace_pulls.mean(1) - known_pulls.T @ luck.mean(1)
    return Summary(
        top,
        pulls.T,
        with_both_errors(mean_and_stderr(draws), trace_pulls),
        from_influences(length, mean_and_influences(stretch, folds)[1]),
        (cosines[0] ** 2,),
        (jnp.sum(cosines**2),),
    )


def summarise(
    model: Model,
    variables: Variables,
    rows: Rows,
    settings: LanczosSettings,
    key: jax.Array,
    samples: int,
    groups: Mapping[str, operators.Groups],
) -> Summary:
    def sums(diagonal: Tree) -> jax.Array:
        whole = jnp.stack([leaf.sum() for leaf in jax.tree.leaves(diagonal)]).sum(keepdims=True)
        return jnp.concatenate([whole, *(group.sums(diagonal) for group in groups.values())])

    of_batch = curvature_of(model, variables, settings, flat=not settings.few_vectors)
    problem = _Problem(of_batch, rows, free_part(variables["params"]), sums, samples, settings)
    return (_without_basis if settings.few_vectors else _with_basis)(
        problem, *jax.random.split(key)
    )
