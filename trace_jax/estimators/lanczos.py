"""The Lanczos recurrence, and from it a symmetric operator's top eigenpairs and whole spectrum.

`lanczos_step` makes a sequence of orthonormal vectors in which the operator is a small tridiagonal
matrix. The eigenpairs of that matrix, called Ritz pairs, estimate the operator's. A sequence has
closed when the operator maps its vectors into their own span, and its Ritz pairs are then exact.

Rounding soon spoils the orthogonality. `lanczos` keeps the vectors as a basis, and restores it.
`quadrature` does not need it. `few_vectors.py` finds top eigenpairs where no basis fits in memory.

Shapes: P parameters, K eigenpairs, B basis vectors, Z probes, M nodes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trace_jax import trees
from trace_jax.errors import require
from trace_jax.estimators import numerics
from trace_jax.estimators.numerics import Operator, full_precision, unit_of
from trace_jax.estimators.sampling import Estimate, jackknife_error
from trace_jax.trees import Tree

# The chance that a check overlooks a larger eigenvalue. A random start's part along any one
# direction is under this / sqrt(P) less often than this.
_MISS_CHANCE = 1e-3
_TILES, _LEAST_TILE = 256, 2**13  # of the basis at a restart, and the columns in one


class Step(NamedTuple):
    """A v = (the last step's coupling) * previous + diagonal * v + coupling * following."""

    following: Tree  # a unit vector, or 0 if nothing was left
    diagonal: jax.Array
    coupling: jax.Array
    rounding: jax.Array  # one rounding error of A v


def lanczos_step(
    operator: Operator, vector: Tree, previous: Tree, coupling: Any, *, orthogonal: Any = True
) -> Step:
    """One product. Unless `orthogonal`, the following vector keeps its part along `vector`."""
    rest = numerics.plus(operator(vector), -coupling, previous)
    diagonal = jnp.where(orthogonal, numerics.dot(vector, rest), 0)
    rest = numerics.plus(rest, -diagonal, vector)
    length, limits = numerics.length(rest), jnp.finfo(diagonal.dtype)
    # The reciprocal of so long a vector is flushed to 0, which would pass for a closed sequence.
    length = jnp.where(length > 1 / limits.tiny, jnp.nan, length)
    following = numerics.scaled(jnp.where(length > 0, 1 / length, 0), rest)
    whole = numerics.norm(jnp.stack([coupling, diagonal, length]))
    return Step(following, diagonal, length, limits.eps * whole)


def tridiagonal(diagonal: jax.Array, couplings: jax.Array) -> jax.Array:
    """From each step's two numbers. The last coupling leads out of the matrix."""
    return jnp.diag(diagonal) + jnp.diag(couplings[:-1], 1) + jnp.diag(couplings[:-1], -1)


def ritz_pairs(matrix: jax.Array, active: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues and eigenvectors (in columns) of the `active` rows, and then zeros."""
    matrix = jnp.where(active & active[:, None], matrix, 0)
    unit = unit_of(matrix)
    # Idle rows get a value beyond the spectrum, so that they sort last and mix with nothing.
    beyond = 1 + jnp.abs(matrix / unit).sum(1).max()
    values, columns = jnp.linalg.eigh(matrix / unit + jnp.diag(jnp.where(active, 0, beyond)))
    real = jnp.arange(len(active)) < active.sum()
    return jnp.where(real, values * unit, 0), jnp.where(real & active[:, None], columns, 0)


def allowed_residuals(values: jax.Array, tolerance: float, largest: Any = 0) -> jax.Array:
    """Rounding scales with the largest eigenvalue, so one of 0 could meet no relative tolerance."""
    sizes = jnp.abs(values)
    return jnp.maximum(tolerance * sizes, jnp.finfo(sizes.dtype).eps * sizes.max().clip(largest))


class Eigenpairs(NamedTuple):
    """Signed `values` [K] by falling magnitude. Each is within its residual of an eigenvalue."""

    values: jax.Array
    residuals: jax.Array  # [K], the norm of A v - value * v
    converged: jax.Array  # a scalar: all K met the tolerance within the allowed products
    vectors: jax.Array  # [K, P]
    products: jax.Array


class _Hidden(NamedTuple):
    """What a sequence shows of an eigenvector that it may have missed, for a value of each sign.

    The recurrence fixes the ratios of that vector's parts along the rows: they are the Lanczos
    polynomials at its eigenvalue. Their squares sum to at most 1, which bounds its part along the
    start (the Christoffel function). The bound holds for all values further from the Ritz values.
    """

    parts: jax.Array  # [2, B + 1], if its part along the start were `most`
    most: jax.Array  # [2]


class _Search(NamedTuple):
    """Rows of the basis are locked if they hold the result being checked, and otherwise active."""

    basis: jax.Array  # [B + 1, P]: locked rows, active rows, then the next vector at row `size`
    projected: jax.Array  # [B, B], the operator in the active rows
    size: jax.Array
    coupling: jax.Array  # how strongly the last active row feeds the next vector
    products: jax.Array
    done: jax.Array
    hidden: _Hidden
    # The Ritz pairs after the last product, by falling magnitude.
    values: jax.Array  # [B]
    residuals: jax.Array  # [B]
    coordinates: jax.Array  # [B, B], a row for each


class _Found(NamedTuple):
    """What the searches so far have found. The first K rows of `basis` are the vectors."""

    basis: jax.Array
    values: jax.Array
    residuals: jax.Array
    products: jax.Array
    searches: jax.Array
    unchecked: jax.Array  # the last search changed the result, so another must check it
    done: jax.Array  # the last search ended before it ran out of products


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


def _fresh(basis: jax.Array, rows: jax.Array, key: jax.Array) -> jax.Array:
    """A random unit vector, orthogonal to the first `rows` rows."""
    noise = jax.random.uniform(key, basis.shape[1:], basis.dtype, -1, 1)
    rest, _ = _orthogonalised(basis, rows, noise)
    length = jnp.linalg.norm(rest)
    return rest / jnp.where(length > 0, length, 1)


def _narrowed(hidden: _Hidden, row: jax.Array, image: jax.Array, coupling: jax.Array) -> _Hidden:
    """By A basis[row] = image @ basis + coupling * basis[row + 1], in units of the hidden value."""
    following = (
        jnp.array([1, -1], image.dtype) * hidden.parts[:, row] - hidden.parts[:, :-1] @ image
    )
    parts = (coupling * hidden.parts).at[:, row + 1].set(following)
    lengths = jnp.linalg.norm(parts, axis=1)
    lengths = jnp.where(lengths > 0, lengths, 1)
    return _Hidden(parts / lengths[:, None], hidden.most * coupling / lengths)


def _extended(
    matvec: Operator, state: _Search, locked: jax.Array, sought: jax.Array, key: jax.Array
) -> _Search:
    """By one product. If the sequence has closed, it goes on from a random direction."""
    basis, row, before = state.basis, state.size, jnp.maximum(state.size - 1, 0)
    step = lanczos_step(matvec, basis[row], basis[before], state.coupling)
    # The step leaves so little along the basis that one sweep is nearly always enough.
    rest, parts = _orthogonalised(basis, row + 1, step.following)
    parts = (step.coupling * parts).at[row].add(step.diagonal).at[before].add(state.coupling)[:-1]
    left = jnp.linalg.norm(rest)
    closed = step.coupling * left <= 8 * step.rounding
    following = numerics.replace_if(
        closed,
        rest / jnp.where(closed, 1, left),
        lambda: _fresh(basis, row + 1, jax.random.fold_in(key, state.products)),
    )
    coupling = jnp.where(closed, 0, step.coupling * left)
    projected = state.projected.at[row].set(parts).at[:, row].set(parts)
    index = jnp.arange(len(projected))
    values, columns = ritz_pairs(projected, (index >= locked) & (index <= row))
    residuals = jnp.where(index <= row - locked, coupling * jnp.abs(columns[row]), jnp.inf)
    order = jnp.argsort(-jnp.abs(values))
    return state._replace(
        basis=basis.at[row + 1].set(following, mode="drop"),
        projected=projected,
        size=row + 1,
        coupling=coupling,
        products=state.products + 1,
        hidden=_narrowed(state.hidden, row, parts / sought, coupling / sought),
        values=values[order],
        residuals=residuals[order],
        coordinates=columns.T[order],
    )


def _in_place(of_rows: Callable[[jax.Array], jax.Array], basis: jax.Array) -> jax.Array:
    """`of_rows(basis)`, a tile of columns at a time, so that the basis is not held twice."""
    width = min(basis.shape[1], max(_LEAST_TILE, basis.shape[1] // _TILES))
    tiles, rest = divmod(basis.shape[1], width)

    def turned(basis: jax.Array, first: Any, count: int) -> jax.Array:
        tile = of_rows(jax.lax.dynamic_slice_in_dim(basis, first, count, 1))
        return jax.lax.dynamic_update_slice_in_dim(basis, tile, first, 1)

    basis = jax.lax.fori_loop(0, tiles, lambda at, x: turned(x, at * width, width), basis)
    return turned(basis, tiles * width, rest) if rest else basis


def _restarted(state: _Search, locked: jax.Array, keep: jax.Array) -> _Search:
    """Replace the active rows by the `keep` best Ritz vectors, with the next vector after them."""
    index, size = jnp.arange(len(state.basis)), jnp.minimum(locked + keep, state.size)
    kept = (index >= locked) & (index < size)
    rotation = jnp.where(kept[:, None], jnp.roll(jnp.pad(state.coordinates, (0, 1)), locked, 0), 0)
    rotation = (rotation + jnp.diag(index < locked)).at[size, state.size].set(1)
    return state._replace(
        basis=_in_place(lambda tile: rotation @ tile, state.basis),
        projected=jnp.diag(jnp.where(kept[:-1], jnp.roll(state.values, locked), 0)),
        size=size,
        coupling=jnp.zeros_like(state.coupling),
        hidden=state.hidden._replace(parts=state.hidden.parts @ rotation.T),
    )


def _search(
    matvec: Operator, found: _Found, key: jax.Array, tolerance: float, max_iterations: int
) -> _Found:
    """The first search finds K pairs. Later ones lock those and look for one that is larger.

    A sequence misses copies of a value, and can miss any value that its start has little part
    along. So a check goes on until its own start proves to have almost none beyond the bar.
    """
    k, size, dtype = len(found.values), len(found.basis) - 1, found.basis.dtype
    first, known = found.searches == 0, jnp.abs(found.values)
    locked, wanted = jnp.where(first, 0, k), jnp.where(first, k, 1)
    # What a value must exceed to displace the least of those known, beyond tolerance and rounding.
    bar = known[-1] * (1 + tolerance) + 8 * jnp.finfo(dtype).eps * known[0]
    sought = jnp.where(bar > 0, bar, jnp.inf)  # nothing, in the first search or if all is zero
    unlikely = _MISS_CHANCE / found.basis.shape[1] ** 0.5

    def going(state: _Search) -> jax.Array:
        return ~state.done & (state.products < max_iterations)

    def growing(state: _Search) -> jax.Array:
        return going(state) & (state.size < size)

    def grow(state: _Search) -> _Search:
        new = _extended(matvec, state, locked, sought, key)
        met = new.residuals <= allowed_residuals(new.values, tolerance, known[0])
        settled = jnp.all(met | (jnp.arange(size) >= wanted))
        # A lesser value can settle before a larger one shows, so that does not end a check.
        nothing_larger = ~first & (jnp.abs(new.values[0]) <= bar)
        done = jnp.where(nothing_larger, new.hidden.most.max() <= unlikely, settled)
        new = new._replace(done=done | ~jnp.isfinite(new.coupling))
        # Under `vmap`, members that have stopped are held back. Their basis need not be, since a
        # step only writes a row beyond those in use.
        held = jax.tree.map(functools.partial(jnp.where, growing(state)), new[1:], state[1:])
        return _Search(new.basis, *held)

    def cycle(state: _Search) -> _Search:
        state = jax.lax.while_loop(lambda s: numerics.in_any_member(growing(s)), grow, state)
        return _restarted(state, locked, keep=wanted + (size - locked - wanted) // 3)

    vector = _fresh(found.basis, locked, jax.random.fold_in(key, max_iterations + found.searches))
    zeros = jnp.zeros((size, size), dtype)
    start = _Search(
        basis=found.basis.at[locked].set(vector),
        projected=zeros,
        size=locked,
        coupling=zeros[0, 0],
        products=found.products,
        done=jnp.array(False),
        hidden=_Hidden(jnp.zeros((2, size + 1), dtype).at[:, locked].set(1), jnp.ones(2, dtype)),
        values=zeros[0],
        residuals=zeros[0] + jnp.inf,
        coordinates=zeros,
    )
    end = jax.lax.while_loop(going, cycle, start)
    larger = ~first & (jnp.abs(end.values[0]) > bar)
    values, residuals = (
        jnp.where(first, new[: k + 1], jnp.append(old, new[0])[:size])
        for old, new in ((found.values, end.values), (found.residuals, end.residuals))
    )
    order = jnp.argsort(jnp.where(larger, -jnp.abs(values), jnp.arange(len(values))))[:k]
    basis = _in_place(lambda tile: tile.at[:k].set(tile[order]), end.basis)
    searches = found.searches + 1
    return _Found(
        basis, values[order], residuals[order], end.products, searches, first | larger, end.done
    )


def basis_rows(k: int, basis_size: int | None) -> int:
    """More would save a tenth of the products on a crowded spectrum, and few on a trained one."""
    return max(basis_size or max(2 * k + 2, k + 9), k + 3)


@full_precision
def lanczos(
    matvec: Operator,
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

    When the basis is full it shrinks to the best Ritz vectors and goes on (a thick restart), so
    memory does not grow with the products. One sequence sees only one direction of a repeated
    eigenvalue, so with `check_repeats` a fresh one, orthogonal to the result, must find no more.
    It runs until a missed value would have shown 999 times in 1,000: longer if the next are close.

    It stops when every residual is below `tolerance` times its eigenvalue, or below the rounding
    of the largest if that is more. A larger `basis_size` needs fewer products, and memory for that
    many vectors. `like` is best the gradient, whose size shows whether products underflow.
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
        _Found(jnp.zeros((size + 1, dimension), dtype), none, none, zero, zero, true, true),
    )
    values = jnp.where(jnp.isfinite(found.residuals), found.values, jnp.nan)
    # This near the least float, terms of a product are flushed to zero before they are summed.
    largest, limits = jnp.maximum(jnp.abs(values[0]), jnp.abs(like).max()), jnp.finfo(dtype)
    underflows = (largest > 0) & (largest < limits.tiny / limits.eps * dimension**0.5)
    converged = found.done & ~unfinished(found) & jnp.all(jnp.isfinite(values)) & ~underflows
    return Eigenpairs(values, found.residuals, converged, found.basis[:k], found.products)


def effective_rank(values: jax.Array) -> jax.Array:
    """exp of the entropy of the magnitudes' shares (Roy and Vetterli); NaN if all are zero."""
    shares = jnp.abs(values) / jnp.abs(values).sum()
    return jnp.exp(jax.scipy.special.entr(shares).sum())


class Quadrature(NamedTuple):
    nodes: jax.Array  # [Z, M]
    weights: jax.Array  # [Z, M], each row sums to 1
    dimension: int
    radau: tuple[jax.Array, jax.Array]  # nodes and weights


def _probe(key: jax.Array, like: Tree) -> Tree:
    if isinstance(like, jax.Array):
        return jax.random.rademacher(key, like.shape, like.dtype) / like.size**0.5
    return numerics.scaled(trees.count(like) ** -0.5, numerics.random_signs(key, like))


def _pinned(diagonal: jax.Array, links: jax.Array) -> jax.Array:
    """The diagonal, with the last entry that gives the tridiagonal matrix an eigenvalue of 0."""
    unit = unit_of(jnp.concatenate([diagonal, links]))

    def eliminate(removed: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        entry, link = row
        return jnp.where(link > 0, link**2 / (entry - removed), 0), None

    last, _ = jax.lax.scan(eliminate, 0 * unit, (diagonal[:-1] / unit, links / unit))
    # It is huge where the other rows have that eigenvalue already, and would swamp their digits.
    return diagonal.at[-1].set(unit * last.clip(-100, 100))


@full_precision
def quadrature(
    matvec: Operator, like: Tree, *, key: jax.Array, probes: int, steps: int
) -> Quadrature:
    """The whole spectrum as weighted nodes, by stochastic Lanczos quadrature, in three vectors.

    A probe z of random signs and m steps give an m-point Gauss rule for z' f(A) z / P, which is
    exact for polynomials below degree 2m. The many eigenvalues near zero share a few heavy nodes,
    whose places swing from one m to the next, so the rules of the last quarter of the steps are
    averaged. No number of probes shows how the eigenvalues lie about those nodes. A Gauss-Radau
    rule, which has a node at zero, gives another answer that fits the same products.
    """

    def advance(carry: Any, _: None) -> Any:
        vector, previous, coupling = carry
        step = lanczos_step(matvec, vector, previous, coupling)
        closed = step.coupling <= 32 * step.rounding
        return (step.following, vector, step.coupling), (step.diagonal, step.coupling, closed)

    def rule(key: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        probe, zero = _probe(key, like), jnp.zeros((), numerics.dtype_of(like))
        _, (diagonal, couplings, closed) = jax.lax.scan(advance, (probe, probe, zero), length=steps)
        # Once the sequence closes the rule is exact, and the remaining nodes get no weight.
        couplings = jnp.where(jnp.cumsum(closed) > 0, 0, couplings)

        def gauss(diagonal: jax.Array, order: Any) -> tuple[jax.Array, jax.Array]:
            nodes, columns = ritz_pairs(tridiagonal(diagonal, couplings), jnp.arange(steps) < order)
            return nodes, columns[0] ** 2

        orders = steps - jnp.arange(1 + steps // 4)
        nodes, weights = jax.lax.map(functools.partial(gauss, diagonal), orders)
        radau = gauss(_pinned(diagonal, couplings[:-1]), steps)
        return nodes.reshape(-1), weights.reshape(-1) / len(orders), radau

    nodes, weights, radau = jax.lax.map(rule, jax.random.split(key, probes))
    return Quadrature(nodes, weights, trees.count(like), radau)


def histogram(rule: Quadrature, edges: jax.Array) -> jax.Array:
    """[Z, len(edges) + 1]: the share of eigenvalues below, between and above `edges`."""
    bins = jax.nn.one_hot(jnp.searchsorted(edges, rule.nodes), len(edges) + 1)
    return jnp.einsum("zm,zmb->zb", rule.weights, bins)


def spectrum_summary(rule: Quadrature) -> tuple[Estimate, Estimate]:
    """The effective rank of all eigenvalues, and the negative ones' share of the magnitude."""

    def moments_of(nodes: jax.Array, weights: jax.Array) -> jax.Array:
        size = jnp.abs(nodes) / unit_of(rule.nodes)
        terms = jnp.stack([size, jax.scipy.special.xlogy(size, size), size * (nodes < 0)])
        return jnp.sum(terms * weights, axis=-1)  # [3, Z]

    moments, pinned = moments_of(rule.nodes, rule.weights), moments_of(*rule.radau)
    left_out = (moments.sum(1, keepdims=True) - moments) / (moments.shape[1] - 1)

    def rank(means: jax.Array) -> jax.Array:
        magnitude, magnitude_log_magnitude, _ = means
        return rule.dimension * magnitude * jnp.exp(-magnitude_log_magnitude / magnitude)

    def negative_share(means: jax.Array) -> jax.Array:
        magnitude, _, negative_magnitude = means
        return negative_magnitude / magnitude

    def estimate(formula: Callable[[jax.Array], jax.Array]) -> Estimate:
        """Its error joins that over the probes with half the gap to the Gauss-Radau rule."""
        value = formula(moments.mean(1))
        unresolved = (value - formula(pinned.mean(1))) / 2
        return Estimate(value, jnp.hypot(jackknife_error(formula(left_out)), unresolved))

    return estimate(rank), estimate(negative_share)
