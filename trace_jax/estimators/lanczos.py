"""Extreme eigenpairs of a symmetric operator by thick-restart Lanczos.

The basis holds a fixed number of vectors, each made orthogonal to all before it. When it is full it
shrinks to the best Ritz vectors and goes on, so memory does not grow with the iterations. A Krylov
sequence sees only one direction of a repeated eigenvalue, so the result is then checked: a fresh
sequence, orthogonal to it, must find nothing larger.

A Ritz pair is an eigenpair of the operator restricted to the basis, and estimates a true one. Rows
of the basis are locked if they hold the result being checked, and active if they belong to the
current search. A sequence has closed when the operator maps its vectors into their own span.

Shapes: P parameters, K eigenpairs, B basis vectors.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trace_jax.errors import require
from trace_jax.estimators import Matvec, full_precision, in_any_member, replace_if, unit_of

# A missed copy of a large eigenvalue grows by a factor of 3 or more with each product, so this many
# lift it out of a random start in millions of dimensions.
_CHECK_PRODUCTS = 8


class Eigenpairs(NamedTuple):
    """Signed `values` [K] by falling magnitude. Each is within its residual of an eigenvalue."""

    values: jax.Array
    residuals: jax.Array  # [K], the norm of A v - value * v
    converged: jax.Array  # a scalar: all K met the tolerance within the allowed products
    vectors: jax.Array  # [K, P]
    products: jax.Array


class _Krylov(NamedTuple):
    basis: jax.Array  # [B + 1, P]: locked rows, active rows, then the next vector at row `size`
    projected: jax.Array  # [B, B], the operator in the active rows
    size: jax.Array
    coupling: jax.Array  # how strongly the last active row feeds the next vector
    products: jax.Array
    done: jax.Array
    unit: jax.Array  # what the operator is divided by, so that squares neither overflow nor vanish


class _Sweep(NamedTuple):
    """Gram-Schmidt so far. A sweep that removes most of a vector leaves it inexact."""

    rest: jax.Array
    parts: jax.Array
    inexact: jax.Array
    sweeps: jax.Array


def _orthogonalised(basis: jax.Array, rows: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`w` less its parts along the first `rows` rows, and those parts. Repeats if much was lost."""
    used = jnp.arange(len(basis)) < rows

    def sweep(last: _Sweep) -> _Sweep:
        found = jnp.where(used, basis @ last.rest, 0)
        rest = last.rest - found @ basis
        return _Sweep(rest, last.parts + found, found @ found > rest @ rest, last.sweeps + 1)

    start = _Sweep(w, jnp.zeros(len(basis), w.dtype), jnp.array(True), jnp.array(0))
    end = jax.lax.while_loop(lambda last: last.inexact & (last.sweeps < 3), sweep, start)
    return end.rest, end.parts


def _unit(w: jax.Array) -> jax.Array:
    norm = jnp.linalg.norm(w)
    return w / jnp.where(norm > 0, norm, 1)


def _fresh(basis: jax.Array, rows: jax.Array, key: jax.Array) -> jax.Array:
    noise = jax.random.uniform(key, basis.shape[1:], basis.dtype, -1, 1)
    rest, _ = _orthogonalised(basis, rows, noise)
    return _unit(rest)


def _extend(matvec: Matvec, state: _Krylov, key: jax.Array) -> _Krylov:
    """One product. If the sequence has closed on itself, go on from a random direction."""
    basis, row = state.basis, state.size
    vector, previous = basis[row], jnp.maximum(row - 1, 0)
    w = matvec(vector)
    unit = jax.lax.cond(state.products == 0, lambda: unit_of(w), lambda: state.unit)
    w = w / unit
    scale, diagonal = jnp.linalg.norm(w), vector @ w
    # Taking the two known terms out first leaves so little that one sweep is nearly always enough.
    w = w - diagonal * vector - state.coupling * basis[previous]
    w, parts = _orthogonalised(basis, row + 1, w)
    parts = parts.at[row].add(diagonal).at[previous].add(state.coupling)[:-1]
    norm = jnp.linalg.norm(w)
    closed = norm <= 8 * jnp.finfo(w.dtype).eps * scale
    following = replace_if(
        closed,
        w / jnp.where(closed, 1, norm),
        lambda: _fresh(basis, row + 1, jax.random.fold_in(key, state.products)),
    )
    return state._replace(
        basis=basis.at[row + 1].set(following, mode="drop"),
        projected=state.projected.at[row].set(parts).at[:, row].set(parts),
        size=row + 1,
        coupling=jnp.where(closed, 0, norm),
        products=state.products + 1,
        unit=unit,
    )


def _ritz(state: _Krylov, locked: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Values [B] by falling magnitude, their residuals [B] and coordinates [B, B] (in rows)."""
    index = jnp.arange(len(state.projected))
    active = (index >= locked) & (index < state.size)
    matrix = jnp.where(active & active[:, None], state.projected, 0)
    # Idle rows get a value beyond the spectrum, so that they sort last and mix with nothing.
    beyond = 2 * jnp.linalg.norm(matrix)
    beyond = jnp.where(beyond > 0, beyond, 1)
    values, vectors = jnp.linalg.eigh(matrix + jnp.diag(jnp.where(active, 0, beyond)))
    real = index < state.size - locked
    order = jnp.argsort(jnp.where(real, -jnp.abs(values), jnp.inf))
    coordinates = jnp.where(real[:, None] & active, vectors.T[order], 0)
    residuals = state.coupling * jnp.abs(coordinates[:, state.size - 1])
    return jnp.where(real, values[order], 0), jnp.where(real, residuals, jnp.inf), coordinates


def _restarted(state: _Krylov, locked: jax.Array, keep: jax.Array) -> _Krylov:
    """Replace the active rows by the `keep` best Ritz vectors, with the next vector after them."""
    values, _, coordinates = _ritz(state, locked)
    index = jnp.arange(len(state.basis))
    size = jnp.minimum(locked + keep, state.size)
    kept = (index >= locked) & (index < size)
    rotation = jnp.where(kept[:, None], jnp.roll(jnp.pad(coordinates, (0, 1)), locked, 0), 0)
    rotation = (rotation + jnp.diag(index < locked)).at[size, state.size].set(1)
    return state._replace(
        basis=rotation @ state.basis,
        projected=jnp.diag(jnp.where(kept[:-1], jnp.roll(values, locked), 0)),
        size=size,
        coupling=jnp.zeros_like(state.coupling),
    )


class _Found(NamedTuple):
    """What the searches so far have found. The first K rows of `basis` are the vectors."""

    basis: jax.Array
    values: jax.Array
    residuals: jax.Array
    products: jax.Array
    searches: jax.Array
    unchecked: jax.Array  # the last search changed the result, so another must check it
    done: jax.Array  # the last search ended before it ran out of products
    unit: jax.Array  # of the values and residuals


class _Cycle(NamedTuple):
    """A search after a restart, with the Ritz values and residuals [B] from just before it."""

    state: _Krylov
    values: jax.Array
    residuals: jax.Array


def _search(
    matvec: Matvec, found: _Found, key: jax.Array, tolerance: float, max_iterations: int
) -> _Found:
    """The first search finds K pairs. Later ones lock those and look for one that is larger."""
    k, size, dtype = len(found.values), len(found.basis) - 1, found.basis.dtype
    first, known = found.searches == 0, jnp.abs(found.values)
    locked, wanted = jnp.where(first, 0, k), jnp.where(first, k, 1)
    # What a value must exceed to displace the least of those known, beyond tolerance and rounding.
    bar = known[-1] * (1 + tolerance) + 8 * jnp.finfo(dtype).eps * known[0]

    def going(state: _Krylov) -> jax.Array:
        return ~state.done & (state.products < max_iterations)

    def step(state: _Krylov) -> _Krylov:
        state = _extend(matvec, state, key)
        values, residuals, _ = _ritz(state, locked)
        sizes = jnp.abs(values)
        # Rounding scales with the largest eigenvalue, so one of 0 could meet no relative tolerance.
        allowed = jnp.maximum(
            tolerance * sizes, jnp.finfo(dtype).eps * jnp.maximum(sizes[0], known[0])
        )
        settled = jnp.all((residuals <= allowed) | (jnp.arange(size) >= wanted))
        checked = ~first & (state.products - found.products >= _CHECK_PRODUCTS) & (sizes[0] <= bar)
        return state._replace(done=settled | checked | ~jnp.isfinite(state.coupling))

    def growing(state: _Krylov) -> jax.Array:
        return going(state) & (state.size < size)

    def step_if_growing(state: _Krylov) -> _Krylov:
        """The basis needs no holding back: a step only writes a row beyond those in use."""
        moved = step(state)
        held = jax.tree.map(functools.partial(jnp.where, growing(state)), moved[1:], state[1:])
        return _Krylov(moved.basis, *held)

    def cycle(last: _Cycle) -> _Cycle:
        state = jax.lax.while_loop(lambda s: in_any_member(growing(s)), step_if_growing, last.state)
        values, residuals, _ = _ritz(state, locked)
        keep = wanted + (size - locked - wanted) // 3
        return _Cycle(_restarted(state, locked, keep), values, residuals)

    start = _fresh(found.basis, locked, jax.random.fold_in(key, max_iterations + found.searches))
    basis, zeros = found.basis.at[locked].set(start), jnp.zeros((size, size), dtype)
    state = _Krylov(basis, zeros, locked, zeros[0, 0], found.products, jnp.array(False), found.unit)
    state, values, residuals = jax.lax.while_loop(
        lambda last: going(last.state), cycle, _Cycle(state, zeros[0], zeros[0] + jnp.inf)
    )
    larger = ~first & (jnp.abs(values[0]) > bar)
    values, residuals = (
        jnp.where(first, new[: k + 1], jnp.append(old, new[0])[:size])
        for old, new in ((found.values, values), (found.residuals, residuals))
    )
    order = jnp.argsort(jnp.where(larger, -jnp.abs(values), jnp.arange(len(values))))[:k]
    return _Found(
        state.basis.at[:k].set(state.basis[order]),
        values[order],
        residuals[order],
        state.products,
        found.searches + 1,
        first | larger,
        state.done,
        state.unit,
    )


def basis_rows(k: int, basis_size: int | None) -> int:
    return max(basis_size or 2 * k + 8, k + 3)


@full_precision
def lanczos(
    matvec: Matvec,
    like: jax.Array,
    *,
    k: int,
    key: jax.Array,
    tolerance: float = 1e-3,
    max_iterations: int = 300,
    basis_size: int | None = None,
    check_repeats: bool = True,
) -> Eigenpairs:
    """The `k` eigenpairs of largest magnitude of `matvec`, on vectors such as `like` [P].

    It stops when every residual is below `tolerance` times its eigenvalue, or below the rounding
    of the largest if that is more. A larger `basis_size` needs fewer products, and memory for twice
    that many vectors. `like` is best the gradient, whose size shows whether products underflow.
    """
    dimension, dtype = like.size, like.dtype
    require(1 <= k <= dimension, f"k is {k}; give 1 to {dimension}, the number of parameters.")
    require(max_iterations >= 1, f"max_iterations is {max_iterations}; it must be at least 1.")
    size = min(dimension, basis_rows(k, basis_size))

    def unfinished(found: _Found) -> jax.Array:
        return found.unchecked if check_repeats and k < dimension else found.searches == 0

    none, zero, true = jnp.zeros(k, dtype), jnp.array(0), jnp.array(True)
    found = jax.lax.while_loop(
        lambda found: unfinished(found) & (found.products < max_iterations),
        lambda found: _search(matvec, found, key, tolerance, max_iterations),
        _Found(
            basis=jnp.zeros((size + 1, dimension), dtype),
            values=none,
            residuals=none,
            products=zero,
            searches=zero,
            unchecked=true,
            done=true,
            unit=jnp.ones((), dtype),
        ),
    )
    values = jnp.where(jnp.isfinite(found.residuals), found.values * found.unit, jnp.nan)
    # This near the least float, terms of a product are flushed to zero before they are summed.
    largest, limits = jnp.maximum(jnp.abs(values[0]), jnp.abs(like).max()), jnp.finfo(dtype)
    underflows = (largest > 0) & (largest < limits.tiny / limits.eps * dimension**0.5)
    converged = found.done & ~unfinished(found) & jnp.all(jnp.isfinite(values)) & ~underflows
    residuals = found.residuals * found.unit
    return Eigenpairs(values, residuals, converged, found.basis[:k], found.products)


def effective_rank(values: jax.Array) -> jax.Array:
    """exp of the entropy of the magnitudes' shares (Roy and Vetterli); NaN if all are zero."""
    shares = jnp.abs(values) / jnp.abs(values).sum()
    return jnp.exp(jax.scipy.special.entr(shares).sum())
