"""Extreme eigenpairs of a symmetric operator by thick-restart Lanczos.

The basis holds a fixed number of vectors, each made orthogonal to all before it. When it is full it
shrinks to the best Ritz vectors and goes on, so memory does not grow with the iterations. A Krylov
sequence sees only one direction of a repeated eigenvalue, so the result is then checked: a fresh
sequence, orthogonal to it, must find nothing larger.

Shapes: P parameters, K eigenpairs, B basis vectors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax.errors import require
from trace_jax.estimators import Matvec, full_precision

# A missed copy of a large eigenvalue grows by a factor of 3 or more with each product, so this many
# lift it out of a random start in millions of dimensions.
_CHECK_PRODUCTS = 8
# A residual is judged against at least this share of the largest eigenvalue, where rounding ends.
_SMALL_EIGENVALUE = 1e-2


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


def _orthogonalised(basis: jax.Array, rows: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`w` less its parts along the first `rows` rows, and those parts. Repeats if much was lost."""
    used = jnp.arange(len(basis)) < rows

    def sweep(carry: Any) -> Any:
        w, parts, _, sweeps = carry
        found = jnp.where(used, basis @ w, 0)
        w = w - found @ basis
        return w, parts + found, found @ found > w @ w, sweeps + 1

    start = (w, jnp.zeros(len(basis), w.dtype), jnp.array(True), jnp.array(0))
    w, parts, _, _ = jax.lax.while_loop(lambda c: c[2] & (c[3] < 3), sweep, start)
    return w, parts


def _unit(w: jax.Array) -> jax.Array:
    norm = jnp.linalg.norm(w)
    return w / jnp.where(norm > 0, norm, 1)


def _fresh(basis: jax.Array, rows: jax.Array, key: jax.Array) -> jax.Array:
    noise = jax.random.uniform(key, basis.shape[1:], basis.dtype, -1, 1)
    return _unit(_orthogonalised(basis, rows, noise)[0])


def _extend(matvec: Matvec, state: _Krylov, key: jax.Array) -> _Krylov:
    """One product. If the sequence has closed on itself, go on from a random direction."""
    basis, row = state.basis, state.size
    vector, previous = basis[row], jnp.maximum(row - 1, 0)
    w = matvec(vector)
    scale, diagonal = jnp.linalg.norm(w), vector @ w
    # Taking the two known terms out first leaves so little that one sweep is nearly always enough.
    w = w - diagonal * vector - state.coupling * basis[previous]
    w, parts = _orthogonalised(basis, row + 1, w)
    parts = parts.at[row].add(diagonal).at[previous].add(state.coupling)[:-1]
    norm = jnp.linalg.norm(w)
    closed = norm <= 8 * jnp.finfo(w.dtype).eps * scale
    # A loop, because under vmap a cond would draw the random vector at every step.
    following, _ = jax.lax.while_loop(
        lambda carry: carry[1],
        lambda _: (_fresh(basis, row + 1, jax.random.fold_in(key, state.products)), False),
        (w / jnp.where(closed, 1, norm), closed),
    )
    return state._replace(
        basis=basis.at[row + 1].set(following),
        projected=state.projected.at[row].set(parts).at[:, row].set(parts),
        size=row + 1,
        coupling=jnp.where(closed, 0, norm),
        products=state.products + 1,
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

    It stops when every residual is below `tolerance` times its eigenvalue. A larger `basis_size`
    needs fewer products, and memory for twice that many vectors.
    """
    dimension, dtype = like.size, like.dtype
    require(1 <= k <= dimension, f"k is {k}; give 1 to {dimension}, the number of parameters.")
    require(max_iterations >= 1, f"max_iterations is {max_iterations}; it must be at least 1.")
    size = min(dimension, max(basis_size or 2 * k + 8, k + 3))
    index = jnp.arange(size)

    def small_enough(values: jax.Array, residuals: jax.Array, largest: jax.Array) -> jax.Array:
        return residuals <= tolerance * jnp.maximum(jnp.abs(values), _SMALL_EIGENVALUE * largest)

    def search(carry: Any) -> Any:
        """The first search finds `k` pairs. Later ones lock those and look for one more."""
        basis, known, known_residuals, products, searches, _, _ = carry
        first = searches == 0
        locked, wanted = jnp.where(first, 0, k), jnp.where(first, k, 1)
        bar = jnp.abs(known[-1]) * (1 + tolerance) + 8 * jnp.finfo(dtype).eps * jnp.abs(known[0])

        def going(state: _Krylov) -> jax.Array:
            return ~state.done & (state.products < max_iterations)

        def step(state: _Krylov) -> _Krylov:
            state = _extend(matvec, state, key)
            values, residuals, _ = _ritz(state, locked)
            largest = jnp.maximum(jnp.abs(values[0]), jnp.abs(known[0]))
            settled = jnp.all(small_enough(values, residuals, largest) | (index >= wanted))
            nothing_larger = (state.products - products >= _CHECK_PRODUCTS) & (
                jnp.abs(values[0]) <= bar
            )
            broken = ~jnp.isfinite(state.coupling)
            return state._replace(done=settled | (~first & nothing_larger) | broken)

        def cycle(
            carry: tuple[_Krylov, jax.Array, jax.Array],
        ) -> tuple[_Krylov, jax.Array, jax.Array]:
            state = jax.lax.while_loop(lambda s: going(s) & (s.size < size), step, carry[0])
            values, residuals, _ = _ritz(state, locked)
            return (
                _restarted(state, locked, wanted + (size - locked - wanted) // 3),
                values,
                residuals,
            )

        start = _fresh(basis, locked, jax.random.fold_in(key, max_iterations + searches))
        zeros, never = jnp.zeros((size, size), dtype), jnp.full(size, jnp.inf, dtype)
        state = _Krylov(
            basis.at[locked].set(start), zeros, locked, zeros[0, 0], products, jnp.array(False)
        )
        state, values, residuals = jax.lax.while_loop(
            lambda c: going(c[0]), cycle, (state, zeros[0], never)
        )
        larger = ~first & (jnp.abs(values[0]) > bar)
        values = jnp.where(first, values[: k + 1], jnp.append(known, values[0])[:size])
        residuals = jnp.where(
            first, residuals[: k + 1], jnp.append(known_residuals, residuals[0])[:size]
        )
        rank = jnp.where(larger, -jnp.abs(values), jnp.arange(len(values)))
        order = jnp.argsort(rank)[:k]
        basis = state.basis.at[:k].set(state.basis[order])
        unchecked = (first | larger) & check_repeats & (k < dimension)
        return (
            basis,
            values[order],
            residuals[order],
            state.products,
            searches + 1,
            unchecked,
            state.done,
        )

    none = jnp.zeros(k, dtype)
    counters = jnp.array(0), jnp.array(0), jnp.array(True), jnp.array(True)
    basis, values, residuals, products, _, unchecked, done = jax.lax.while_loop(
        lambda c: c[5] & (c[3] < max_iterations),
        search,
        (jnp.zeros((size + 1, dimension), dtype), none, none, *counters),
    )
    values = jnp.where(jnp.isfinite(residuals), values, jnp.nan)
    converged = done & ~unchecked & jnp.all(jnp.isfinite(values))
    return Eigenpairs(values, residuals, converged, basis[:k], products)


def effective_rank(values: jax.Array) -> jax.Array:
    """exp of the entropy of the magnitudes' shares (Roy and Vetterli); NaN if all are zero."""
    shares = jnp.abs(values) / jnp.abs(values).sum()
    return jnp.exp(jax.scipy.special.entr(shares).sum())
