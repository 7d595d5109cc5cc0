"""Exact curvature of a loss: Hessian-vector products, top eigenvalues and the trace."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from trace_jax.errors import require
from trace_jax.estimators import Estimate, Matvec, at_least_float32, full_precision, mean_and_stderr
from trace_jax.estimators.derivative_check import AGREES, check_second_derivative, rounding_warning
from trace_jax.estimators.lanczos import Eigenpairs, lanczos
from trace_jax.parameters import free_part, is_free, of_free_part, with_free_part
from trace_jax.tracing.precision import without_half_precision
from trace_jax.trees import Tree

Loss = Callable[[Tree], jax.Array]

# Unless the estimate is exact, this many draws all agree in under 1 case in 10,000.
_DRAWS_THAT_PROVE_A_TIE = 32


def _promoted(params: Tree) -> Tree:
    """Integers are weights, not masks or counters, if they are plain numbers or all there is."""
    mixed = any(map(is_free, jax.tree.leaves(params)))

    def promoted(leaf: Any) -> Any:
        return at_least_float32(leaf) if is_free(leaf) or type(leaf) is int or not mixed else leaf

    return jax.tree.map(promoted, params)


def _checked(loss: Loss, params: Tree, check: bool) -> tuple[Loss, Tree]:
    params = _promoted(params)
    loss = without_half_precision(loss, params)
    if check and (gap := check_second_derivative(loss, params)) and gap > AGREES:
        warnings.warn(rounding_warning(gap), stacklevel=4)
    return loss, params


@full_precision
def hvp(loss: Loss, params: Tree, vector: Tree, *, check: bool = True) -> Tree:
    """Multiply a vector by the Hessian of a loss, exactly and without forming the Hessian.

        H v = d/dt grad loss(params + t v) at t = 0

    This is forward-mode over reverse-mode differentiation, at the cost of a few gradients.

    Args:
        loss: Maps `params` to a scalar. It must be deterministic: fix its batch, and turn dropout
            off.
        params: Where to take the Hessian: an array, or any pytree of them. Leaves are promoted to
            at least float32, and so is any half precision within `loss`. Integer and boolean arrays
            beside the weights are held fixed. A complex weight counts as two real ones.
        vector: The direction v, with the structure and shapes of `params`.
        check: Whether to test first that `loss` is deterministic and that one product agrees with
            finite differences, which catches a `custom_vjp` rule that hides the second derivative.
            It also warns if that product is over 1% from the same in float64. That costs two
            compilations and a few products, so turn it off in a loop. Under `jit` there are no
            values to test, and it is skipped.

    Returns:
        H v, with the structure and shapes of `params`.

    Raises:
        TraceError: If `check` finds that the loss is not a finite scalar, changes from call to
            call, or has a wrong second derivative or none.

    Example:
        >>> import jax.numpy as jnp
        >>> from trace_jax import hvp
        >>> def loss(params):
        ...     return jnp.sum(params["w"] ** 3)  # the Hessian is diag(6 w)
        >>> hvp(loss, {"w": jnp.array([1.0, 2.0])}, {"w": jnp.ones(2)})["w"].tolist()
        [6.0, 12.0]
    """
    loss, params = _checked(loss, params, check)
    vector = jax.tree.map(lambda v, p: jnp.asarray(v, p.dtype), vector, params)
    gradient = jax.grad(of_free_part(loss, params))
    _, product = jax.jvp(gradient, (free_part(params),), (free_part(vector),))
    return with_free_part(jax.tree.map(jnp.zeros_like, params), product)


def linearised(loss: Loss, params: Tree) -> tuple[jax.Array, Matvec]:
    """The flat gradient and v -> H v. The forward and backward passes are made once and kept."""
    free = free_part(params)
    _, unravel = ravel_pytree(free)
    gradient, product = jax.linearize(jax.grad(of_free_part(loss, params)), free)
    return ravel_pytree(gradient)[0], lambda v: ravel_pytree(product(unravel(v)))[0]


@full_precision
def top_eigenvalues(
    loss: Loss,
    params: Tree,
    k: int = 10,
    *,
    key: jax.Array,
    tolerance: float = 1e-3,
    max_iterations: int = 300,
    check: bool = True,
) -> Eigenpairs:
    """Find the Hessian's `k` eigenvalues of largest magnitude, by thick-restart Lanczos.

    A value and its unit vector v are accepted once their residual is small:

        |H v - value * v| <= max(tolerance * |value|, eps * |largest value|),

    where eps is 1e-7 in float32, so values under about 1e-5 of the largest keep few digits. Some
    eigenvalue of H lies within that residual of the value. A search from a fresh start then looks
    for anything larger that was missed, so a repeated eigenvalue is found as often as it occurs.

    Args:
        loss: Maps `params` to a scalar. It must be deterministic: fix its batch, and turn dropout
            off.
        params: Where to take the Hessian: an array, or any pytree of them, as for `hvp`.
        k: How many eigenvalues, from 1 to the number of parameters P. More need more products, and
            the search keeps about 2 k + 8 vectors of size P, twice over at a restart.
        key: The random key for the starting vectors.
        tolerance: The relative residual to reach. A smaller one needs more products.
        max_iterations: The most Hessian-vector products to spend. It bounds the time, and if it is
            too low the result is marked as not converged.
        check: Whether to test `loss` first, as `hvp` does. That costs a compilation and a few
            products, so turn it off for a loss that has passed.

    Returns:
        A named tuple of `values` [k], signed and by falling magnitude; their `residuals` [k];
        `converged`, which is False if the products ran out or underflowed, or a value is not
        finite; `vectors` [k, P], flat in the order of `jax.flatten_util.ravel_pytree`, less the
        fixed leaves; and the number of `products`.

    Raises:
        TraceError: If `k` or `max_iterations` is out of range, or `check` refuses the loss.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from trace_jax import top_eigenvalues
        >>> def loss(w):
        ...     return 0.5 * jnp.sum(jnp.array([1.0, -5.0, 3.0, 0.5]) * w**2)
        >>> found = top_eigenvalues(loss, jnp.ones(4), k=2, key=jax.random.key(0))
        >>> [round(value, 2) for value in found.values.tolist()], bool(found.converged)
        ([-5.0, 3.0], True)
    """
    loss, params = _checked(loss, params, check)

    def solve(params: Tree) -> Eigenpairs:
        gradient, matvec = linearised(loss, params)
        return lanczos(
            matvec, gradient, k=k, key=key, tolerance=tolerance, max_iterations=max_iterations
        )

    return jax.jit(solve)(params)


def hutchinson(
    matvec: Matvec,
    like: jax.Array,
    *,
    key: jax.Array,
    samples: int,
    reduce: Callable[[jax.Array], jax.Array] = jnp.sum,
    known: Eigenpairs | None = None,
) -> Estimate:
    """`reduce` (any linear map) of the operator's diagonal, from E[z * A z] over random signs z.

    The `known` eigenpairs are summed exactly and subtracted from each draw. That removes most of
    the variance and adds no bias, even if they have not converged. With no more dimensions than
    `samples`, the diagonal is read off exactly. A few draws can agree by luck, so the error is then
    NaN and not 0.
    """
    require(samples >= 2, f"samples is {samples}; a standard error needs at least 2.")
    if like.size <= samples:
        axes = jnp.eye(like.size, dtype=like.dtype)
        exact = reduce(jax.lax.map(lambda axis: axis @ matvec(axis), axes))
        return Estimate(exact, jnp.zeros_like(exact))
    values = jnp.zeros(0, like.dtype) if known is None else jnp.nan_to_num(known.values)
    vectors = jnp.zeros((0, like.size), like.dtype) if known is None else known.vectors

    def draw(key: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(key, like.shape, like.dtype)
        return reduce(signs * (matvec(signs) - (values * (vectors @ signs)) @ vectors))

    rest = mean_and_stderr(jax.lax.map(draw, jax.random.split(key, samples)))
    tied = rest.stderr <= 4 * jnp.finfo(like.dtype).eps * jnp.abs(rest.value)
    stderr = jnp.where(tied & (samples < _DRAWS_THAT_PROVE_A_TIE), jnp.nan, rest.stderr)
    return Estimate(rest.value + reduce(values @ vectors**2), stderr)


@full_precision
def hessian_trace(
    loss: Loss, params: Tree, *, key: jax.Array, samples: int = 128, check: bool = True
) -> Estimate:
    """Estimate the trace of the Hessian, the sum of all its eigenvalues, by Hutchinson's method.

        tr(H) = E[z' H z], where each entry of z is +1 or -1 at random

    Args:
        loss: Maps `params` to a scalar. It must be deterministic: fix its batch, and turn dropout
            off.
        params: Where to take the Hessian: an array, or any pytree of them, as for `hvp`.
        key: The random key for the signs.
        samples: How many z to draw, at least 2. Each costs one Hessian-vector product, and the
            error falls as 1 / sqrt(samples). With no more parameters than this, the diagonal is
            summed exactly instead.
        check: Whether to test `loss` first, as `hvp` does. That costs a compilation and a few
            products, so turn it off for a loss that has passed.

    Returns:
        A named tuple of the unbiased `value` and its `stderr`, which is 0 where the sum is exact.
        It is NaN where fewer than 32 draws all agree, since that may be luck.

    Raises:
        TraceError: If `samples` is under 2, or `check` refuses the loss.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from trace_jax import hessian_trace
        >>> def loss(w):
        ...     return jnp.sum(w**2) + jnp.sum(w[1:] * w[:-1])  # 2 all along the diagonal
        >>> found = hessian_trace(loss, jnp.ones(500), key=jax.random.key(0))
        >>> bool(abs(found.value - 1000) < 4 * found.stderr < 20)
        True
    """
    loss, params = _checked(loss, params, check)

    def solve(params: Tree) -> Estimate:
        gradient, matvec = linearised(loss, params)
        return hutchinson(matvec, gradient, key=key, samples=samples)

    return jax.jit(solve)(params)
