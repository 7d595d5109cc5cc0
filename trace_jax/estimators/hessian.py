"""Exact curvature of a loss: Hessian-vector products, top eigenvalues and the trace."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from trace_jax.errors import require
from trace_jax.estimators import Estimate, Matvec, at_least_float32, full_precision, mean_and_stderr
from trace_jax.estimators.derivative_check import check_second_derivative
from trace_jax.estimators.lanczos import Eigenpairs, lanczos
from trace_jax.trees import Tree

Loss = Callable[[Tree], jax.Array]


def _checked(loss: Loss, params: Tree, check: bool) -> Tree:
    params = jax.tree.map(at_least_float32, params)
    if check:
        check_second_derivative(loss, params)
    return params


@full_precision
def hvp(loss: Loss, params: Tree, vector: Tree, *, check: bool = True) -> Tree:
    """H v = d/dt grad loss(params + t v) at t = 0, by forward over reverse differentiation.

    Outside `jit`, `check` first refuses a loss that is random or hides its second derivative.
    That costs a few gradients, so turn it off in a loop.
    """
    params = _checked(loss, params, check)
    vector = jax.tree.map(lambda v, p: jnp.asarray(v, p.dtype), vector, params)
    return jax.jvp(jax.grad(loss), (params,), (vector,))[1]


def linearised(loss: Loss, params: Tree) -> tuple[jax.Array, Matvec]:
    """The flat gradient and v -> H v. The forward and backward passes are made once and kept."""
    _, unravel = ravel_pytree(params)
    gradient, product = jax.linearize(jax.grad(loss), params)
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
    """The Hessian's `k` eigenvalues of largest magnitude, signed, with their residuals.

    `converged` is False if `max_iterations` products did not bring every residual below
    `tolerance` times its eigenvalue. Vectors are flat, in `ravel_pytree` order.
    """

    def solve(params: Tree) -> Eigenpairs:
        gradient, matvec = linearised(loss, params)
        return lanczos(
            matvec, gradient, k=k, key=key, tolerance=tolerance, max_iterations=max_iterations
        )

    return jax.jit(solve)(_checked(loss, params, check))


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
    `samples`, the diagonal is read off exactly.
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
    return Estimate(rest.value + reduce(values @ vectors**2), rest.stderr)


@full_precision
def hessian_trace(
    loss: Loss, params: Tree, *, key: jax.Array, samples: int = 128, check: bool = True
) -> Estimate:
    """The whole Hessian's trace from a fixed number of products, with its standard error."""

    def solve(params: Tree) -> Estimate:
        gradient, matvec = linearised(loss, params)
        return hutchinson(matvec, gradient, key=key, samples=samples)

    return jax.jit(solve)(_checked(loss, params, check))
