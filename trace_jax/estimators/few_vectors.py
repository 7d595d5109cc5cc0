"""Extreme eigenvalues by the Lanczos recurrence alone, with its three vectors and no basis.

Without a basis to orthogonalise against, rounding brings each eigenvalue that has converged back as
a ghost: a further Ritz value that drifts towards it and ends as a copy. The start vector has almost
no part along a drifting ghost (Cullum and Willoughby 1985). A copy is known by its vector, which
points the same way as the original's: a short sketch of each step's vector is kept to show that.

One start shows only one direction of a repeated eigenvalue. So the search is made again from
another start, and where that finds a new direction, the later ranks are unknown.

Eigenvectors are rebuilt a few at a time, by running the same recurrence again and summing its
vectors. Each is shown to the caller and then dropped.

Shapes: K eigenvalues, M steps of the recurrence, H eigenvectors held at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax.errors import require
from trace_jax.estimators import lanczos, numerics
from trace_jax.estimators.lanczos import Eigenpairs
from trace_jax.estimators.numerics import SKETCH, Operator, full_precision
from trace_jax.trees import Tree

# The start has a standard normal part along a true eigenvector, so 1 in 1,250 has less than this.
_GHOST_PART = 1e-3
_PARALLEL = 0.3  # a squared cosine of two sketches, well beyond what orthogonal vectors reach
_NEAR = 0.05  # a copy lies within this share of the original's value
_NEW_DIRECTION = 0.05  # of a unit eigenvector: more than rounding turns it
_NEGLIGIBLE = 1e-3  # of a unit eigenvector, left in the steps that are not run again


class _Tridiagonal(NamedTuple):
    """The operator in the recurrence's vectors. Step 0 only makes the start, and is no row."""

    diagonal: jax.Array  # [M + 1]
    couplings: jax.Array  # [M + 1], the length of what each step left over
    steps: jax.Array
    sketches: jax.Array  # [M + 1, SKETCH], of each step's vector


class _Spectrum(NamedTuple):
    values: jax.Array  # [K]
    residuals: jax.Array  # [K]
    coordinates: jax.Array  # [K, M + 1], of each eigenvector in the recurrence's vectors
    directions: jax.Array  # [K, SKETCH], its sketch
    done: jax.Array


class _Pass(NamedTuple):
    vector: Tree
    previous: Tree
    held: Tree  # [H, ...]
    matrix: _Tridiagonal
    spectrum: _Spectrum
    ended: jax.Array


def _spectrum(matrix: _Tridiagonal, k: int, tolerance: float) -> _Spectrum:
    """The K largest distinct Ritz values that are no ghosts, and whether all have converged."""
    index, eps = jnp.arange(len(matrix.diagonal)), jnp.finfo(matrix.diagonal.dtype).eps
    active, last = (index >= 1) & (index < matrix.steps), matrix.steps - 1
    rows = lanczos.tridiagonal(matrix.diagonal, matrix.couplings)
    values, columns = lanczos.ritz_pairs(rows, active)
    sizes, sketches = jnp.abs(values), columns.T @ matrix.sketches
    # Copies mix, so that one Ritz vector is long and others cancel. Only a long one is of use.
    lengths = jnp.maximum(jnp.linalg.norm(sketches, axis=1), eps)
    residuals = matrix.couplings[last] * jnp.abs(columns[last]) / jnp.minimum(lengths, 1)
    whole = lengths > 0.5
    converged = whole & (residuals <= lanczos.allowed_residuals(values, tolerance))

    # In these tables, row i is a value that might be a copy of the better one in column j.
    directions = sketches / lengths[:, None]
    near = jnp.abs(values[:, None] - values) <= _NEAR * sizes + 64 * eps * sizes.max()
    quality = jnp.argsort(jnp.argsort(residuals))
    parallel = (directions @ directions.T) ** 2 > _PARALLEL
    copy = jnp.any(converged & (quality < quality[:, None]) & near & parallel, axis=1)
    # The start is A z, so this is the part of z along each Ritz vector, times its value.
    drifting = ~converged & (jnp.abs(columns[1]) * matrix.couplings[0] <= _GHOST_PART * sizes)
    distinct = whole & ~copy & ~drifting
    top = jnp.argsort(jnp.where(distinct, -sizes, jnp.inf))[:k]
    return _Spectrum(
        jnp.where(distinct[top], values[top], jnp.nan),
        jnp.where(distinct[top], residuals[top], jnp.nan),
        (columns.T * (distinct / lengths)[:, None])[top],
        (directions * distinct[:, None])[top],
        jnp.all(distinct[top] & converged[top]),
    )


def _displaced(found: _Spectrum, again: _Spectrum, tolerance: float) -> jax.Array:
    """[K]: whether each value is smaller than an eigenvalue that was missed, as `again` shows."""
    known, residuals = found.directions, jnp.fmax(found.residuals, again.residuals)
    gram = known @ known.T + jnp.diag(jnp.isnan(found.values))
    inside = jnp.linalg.solve(gram, known @ again.directions.T).T @ known
    new, sizes = jnp.linalg.norm(again.directions - inside, axis=1), jnp.abs(again.values)
    # A vector's part along lesser eigenvectors is at most its residual over the gap to them.
    gaps = sizes - jnp.abs(jnp.nan_to_num(found.values[-1]))
    missed = (new > _NEW_DIRECTION) & (new * gaps > 3 * jnp.maximum(tolerance * sizes, residuals))
    return jnp.abs(found.values) < (1 - 2 * tolerance) * jnp.max(jnp.where(missed, sizes, 0))


def _advanced(operator: Operator, state: _Pass, shares: jax.Array) -> _Pass:
    """By one product. The held vectors take `shares` [H, M + 1] of each step's vector."""
    matrix, row = state.matrix, state.matrix.steps
    held = jax.tree.map(
        lambda sums, x: sums + shares[:, row].reshape(-1, *[1] * x.ndim) * x,
        state.held,
        state.vector,
    )
    coupling = jnp.where(row > 1, matrix.couplings[row - 1], 0)
    step = lanczos.lanczos_step(
        operator, state.vector, state.previous, coupling, orthogonal=row > 0
    )
    matrix = _Tridiagonal(
        matrix.diagonal.at[row].set(step.diagonal),
        matrix.couplings.at[row].set(step.coupling),
        row + 1,
        matrix.sketches.at[row].set(numerics.sketch(state.vector)),
    )
    return _Pass(step.following, state.vector, held, matrix, state.spectrum, ~(step.coupling > 0))


class _Progress(NamedTuple):
    matrix: _Tridiagonal  # of the first pass
    spectrum: _Spectrum
    displaced: jax.Array  # [K]
    products: jax.Array
    sound: jax.Array  # each rebuilt vector was as long as its sketch said
    seen: Any  # what `visit` gave, [K, ...]


@full_precision
def few_vector_lanczos(
    operator: Operator,
    like: Tree,
    visit: Callable[[Tree], Any],
    *,
    k: int,
    key: jax.Array,
    held: int,
    tolerance: float = 1e-3,
    max_iterations: int = 300,
    check_repeats: bool = True,
) -> tuple[Eigenpairs, Any]:
    """The `k` eigenvalues of largest magnitude, and `visit` of each unit eigenvector.

    Both are NaN after an eigenvalue whose repeats could not be counted. Without `check_repeats`
    they are the distinct ones.

    `held` eigenvectors are rebuilt in each further pass. That needs products that repeat to the
    bit; where they do not, what `visit` gave is replaced by NaN. The pairs hold no vectors.
    """
    require(max_iterations > k, f"max_iterations is {max_iterations}; give more than k, {k}.")
    dtype, held = numerics.dtype_of(like), min(held, k)
    passes, row = -(-k // held), jnp.zeros(max_iterations, dtype)
    empty = _Tridiagonal(row, row, jnp.array(0), jnp.zeros((max_iterations, SKETCH), dtype))
    analysed = functools.partial(_spectrum, k=k, tolerance=tolerance)

    def run_pass(number: jax.Array, progress: _Progress) -> _Progress:
        """The first finds the values and the last checks them. One compiled step rounds alike."""
        first, ranks = number == 0, (number - 1) * held + jnp.arange(held)
        checks = number > passes
        searches = first | checks
        wanted = (ranks >= 0) & (ranks < k)
        shares = jnp.where(wanted[:, None], progress.spectrum.coordinates[ranks], 0)
        tails = jnp.triu(jnp.ones((max_iterations,) * 2, dtype)) @ jnp.sum(shares**2, 0)
        limit = jnp.where(searches, max_iterations, jnp.sum(tails > _NEGLIGIBLE**2))

        def advance(state: _Pass) -> _Pass:
            state = _advanced(operator, state, shares)
            spectrum = jax.lax.cond(
                searches, lambda: analysed(state.matrix), lambda: state.spectrum
            )
            return state._replace(spectrum=spectrum, ended=state.ended | (searches & spectrum.done))

        own_key = jnp.where(checks, jax.random.fold_in(key, 1), key)
        start = numerics.random_uniform(numerics.after(number, own_key), like)
        sums = jax.tree.map(
            lambda x: jnp.zeros((held, 1), dtype).reshape(-1, *[1] * x.ndim) * x, start
        )
        end = jax.lax.while_loop(
            lambda state: ~state.ended & (state.matrix.steps < limit),
            advance,
            _Pass(start, start, sums, empty, progress.spectrum, jnp.array(False)),
        )
        matrix, spectrum = jax.tree.map(
            functools.partial(jnp.where, first),
            (end.matrix, end.spectrum),
            (progress.matrix, progress.spectrum),
        )
        moved = jnp.abs(end.matrix.couplings - matrix.couplings) > _NEGLIGIBLE * matrix.couplings
        repeated = ~jnp.any(moved & (jnp.arange(max_iterations) < end.matrix.steps))

        def show(slot: jax.Array, progress: _Progress) -> _Progress:
            vector = jax.tree.map(lambda sums: sums[slot], end.held)
            length = numerics.length(vector)
            found = visit(numerics.scaled(1 / length, vector))
            seen = jax.tree.map(
                lambda every, x: every.at[ranks[slot]].set(jnp.where(repeated, x, jnp.nan)),
                progress.seen,
                found,
            )
            sound = progress.sound & (~repeated | (length > 0.5))
            return progress._replace(seen=seen, sound=sound)

        products = progress.products + end.matrix.steps
        displaced = checks & _displaced(spectrum, end.spectrum, tolerance)
        progress = _Progress(matrix, spectrum, displaced, products, progress.sound, progress.seen)
        return jax.lax.fori_loop(0, wanted.sum(), show, progress)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(analysed, empty))
    seen = jax.tree.map(lambda x: jnp.zeros((k, *x.shape), x.dtype), jax.eval_shape(visit, like))
    start = _Progress(empty, nothing, jnp.zeros(k, bool), jnp.array(0), jnp.array(True), seen)
    end = jax.lax.fori_loop(0, passes + (2 if check_repeats and k > 1 else 1), run_pass, start)
    values, residuals, seen = jax.tree.map(
        lambda x: jnp.where(end.displaced, jnp.nan, x.T).T,
        (end.spectrum.values, end.spectrum.residuals, end.seen),
    )
    return Eigenpairs(values, residuals, end.spectrum.done & end.sound, row[:0], end.products), seen
