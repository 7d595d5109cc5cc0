"""Exact curvature of a loss: Hessian-vector products, top eigenvalues, the trace, and a check.

A product can be wrong without any error. A derivative rule can hide the second derivative, which
finite differences of the gradient show. Float32 can also lose it to rounding, which only a product
in float64 shows. `ProductCheck` looks for both.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax import devices, trees
from trace_jax.errors import TraceError, require
from trace_jax.estimators import numerics
from trace_jax.estimators.lanczos import Eigenpairs, lanczos
from trace_jax.estimators.numerics import Operator, at_least_float32, full_precision
from trace_jax.estimators.sampling import Estimate, mean_and_stderr
from trace_jax.tracing.precision import computed_in, without_half_precision
from trace_jax.trees import Tree, free_part, is_free, of_free_part, with_free_part

Loss = Callable[[Tree], jax.Array]

# Unless the estimate is exact, this many draws all agree in under 1 case in 10,000.
_DRAWS_THAT_PROVE_A_TIE = 32
AGREES = 0.01  # the relative gap within which two products count as the same
_DIFFERENCE_STEPS = {"float32": (1e-2, 1e-3, 1e-4), "float64": (1e-5, 1e-6, 1e-7)}
_NUDGE = 0.01  # of the weights' root mean square
_RULE = (
    "This usually comes from a jax.custom_vjp or custom_jvp rule, or a fused kernel, whose "
    "backward pass cannot be differentiated. Use plain JAX operations there for measurement."
)


class Curvature(NamedTuple):
    gradient: Tree  # like the parameters' free part, or flat [P]
    matvec: Operator  # on vectors of that kind

    def flattened(self) -> "Curvature":
        gradient, unravel = ravel_pytree(self.gradient)
        return Curvature(gradient, lambda v: ravel_pytree(self.matvec(unravel(v)))[0])


def _gradient_and_product(loss: Loss, point: Tree, vector: Tree) -> tuple[Tree, Tree]:
    return jax.jvp(jax.grad(loss), (point,), (vector,))


def hessian_of(loss: Loss, params: Tree, *, kept: bool = True) -> Curvature:
    """With the forward and backward passes `kept` for all products, or else made for each.

    Keeping them nearly halves the cost of a product, and holds their memory meanwhile.
    """
    loss, free = of_free_part(loss, params), free_part(params)
    if kept:
        return Curvature(*jax.linearize(jax.grad(loss), free))
    return Curvature(jax.grad(loss)(free), lambda v: _gradient_and_product(loss, free, v)[1])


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

    Examples:
        >>> import jax.numpy as jnp
        >>> from trace_jax import hvp
        >>> def loss(params):
        ...     return jnp.sum(params["w"] ** 3)  # the Hessian is diag(6 w)
        >>> hvp(loss, {"w": jnp.array([1.0, 2.0])}, {"w": jnp.ones(2)})["w"].tolist()
        [6.0, 12.0]
    """
    loss, params = _checked(loss, params, check)
    vector = jax.tree.map(lambda v, p: jnp.asarray(v, p.dtype), vector, params)
    _, product = _gradient_and_product(of_free_part(loss, params), *free_part((params, vector)))
    return with_free_part(jax.tree.map(jnp.zeros_like, params), product)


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
    for anything larger that was missed, until that would have shown 999 times in 1,000. So a
    repeated eigenvalue is found as often as it occurs. That search takes more products the closer
    the next eigenvalues lie to the last one wanted.

    Args:
        loss: Maps `params` to a scalar. It must be deterministic: fix its batch, and turn dropout
            off.
        params: Where to take the Hessian: an array, or any pytree of them, as for `hvp`.
        k: How many eigenvalues, from 1 to the number of parameters P. More need more products, and
            the search keeps about 2 k vectors of size P, and at least k + 10, beside those that it
            returns.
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

    Examples:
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
        gradient, matvec = hessian_of(loss, params).flattened()
        return lanczos(
            matvec, gradient, k=k, key=key, tolerance=tolerance, max_iterations=max_iterations
        )

    return jax.jit(solve)(params)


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

    Examples:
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
        gradient, matvec = hessian_of(loss, params).flattened()
        return _hutchinson(matvec, gradient, key, samples)

    return jax.jit(solve)(params)


def exact_diagonal(matvec: Operator, like: jax.Array) -> jax.Array:
    """At one product for each entry."""
    return jax.lax.map(lambda axis: axis @ matvec(axis), jnp.eye(like.size, dtype=like.dtype))


def mean_of_draws(draws: jax.Array) -> Estimate:
    """A few draws of signs can agree by luck, so the error is then NaN and not 0."""
    mean, stderr = mean_and_stderr(draws)
    tied = stderr <= 4 * jnp.finfo(draws.dtype).eps * jnp.abs(mean)
    return Estimate(mean, jnp.where(tied & (len(draws) < _DRAWS_THAT_PROVE_A_TIE), jnp.nan, stderr))


def _hutchinson(matvec: Operator, like: jax.Array, key: jax.Array, samples: int) -> Estimate:
    require(samples >= 2, f"samples is {samples}; a standard error needs at least 2.")
    if like.size <= samples:
        return Estimate(exact_diagonal(matvec, like).sum(), jnp.zeros((), like.dtype))

    def draw(key: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(key, like.shape, like.dtype)
        return jnp.sum(signs * matvec(signs))

    return mean_of_draws(jax.lax.map(draw, jax.random.split(key, samples)))


def _promoted(params: Tree) -> Tree:
    """Integers are weights, not masks or counters, if they are plain numbers or all there is."""
    mixed = any(map(is_free, jax.tree.leaves(params)))

    def promoted(leaf: Any) -> Any:
        return at_least_float32(leaf) if is_free(leaf) or type(leaf) is int or not mixed else leaf

    return jax.tree.map(promoted, params)


def _checked(loss: Loss, params: Tree, check: bool) -> tuple[Loss, Tree]:
    """Both in at least float32. With `check`, this raises unless the loss has a sound Hessian."""
    params = _promoted(params)
    loss = without_half_precision(loss, params)
    if not check:
        return loss, params
    first = loss(params)
    if any(isinstance(x, jax.core.Tracer) for x in (first, *jax.tree.leaves(params))):
        return loss, params  # there are no values to check
    require(jnp.shape(first) == (), f"The loss has shape {jnp.shape(first)}; return a scalar.")
    require(np.isfinite(first), f"The loss is {first} at these parameters, so it has no curvature.")
    require(
        all(np.allclose(first, loss(params), rtol=1e-6, atol=0) for _ in range(2)),
        "The loss changes from call to call at the same parameters, so it has no one Hessian. "
        "Turn dropout off, or fix its random key and its batch.",
    )
    variables = {"params": params}
    products = ProductCheck(lambda variables: loss(variables["params"]), variables)
    products.confirm(variables)
    if (gap := products.rounding(variables)) and gap > AGREES:
        warnings.warn(rounding_warning(gap), stacklevel=4)
    return loss, params


def rounding_warning(gap: float) -> str:
    return (
        f"A Hessian-vector product in float32 is {gap:.0%} away from the same in float64, so "
        "curvature is unreliable. Large attention scores can do this: from_pretrained avoids them, "
        "and in your own attention, subtract each sequence's first key from all its keys."
    )


def _types_for(dtype: str) -> Any:
    return jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext()


def _gap(first: np.ndarray, second: np.ndarray, gradient: np.ndarray) -> float:
    # The last terms let a loss with no curvature pass, whose products are only rounding.
    scale = max(np.linalg.norm(first), np.linalg.norm(second))
    scale += 1e-4 * np.linalg.norm(gradient) + float(np.finfo(np.float32).tiny)
    return float(np.linalg.norm(first - second) / scale)


class ProductCheck:
    """One product along a fixed random direction, compiled once for any values of the variables.

    `loss(variables)` is a scalar, and is differentiated in `variables["params"]`.
    """

    def __init__(self, loss: Callable[[Tree], jax.Array], like: Tree) -> None:
        self._loss, self._like = loss, trees.shapes(like)
        self._program = functools.cache(self._compile)

    def _at(self, free: Tree, variables: Tree) -> jax.Array:
        return self._loss({**variables, "params": with_free_part(variables["params"], free)})

    @full_precision
    def _compile(self, dtype: str, with_gradient: bool) -> Any:
        """None for float64 where that would not fit in the free memory."""
        loss, wide = self._at, dtype == "float64"
        if wide:
            loss = computed_in(
                dtype, loss, jax.eval_shape(free_part, self._like["params"]), self._like
            )

        def sketches(variables: Tree, step: jax.Array, nudge: jax.Array) -> Any:
            free = jax.tree.map(lambda x: x.astype(dtype), free_part(variables["params"]))
            size = numerics.length(free) / trees.count(free) ** 0.5
            direction, aside = (
                numerics.scaled(jnp.where(size > 0, size, 1), numerics.random_uniform(key, free))
                for key in map(jax.random.key, range(2))
            )
            free = numerics.plus(numerics.plus(free, step, direction), nudge, aside)
            both = _gradient_and_product(lambda free: loss(free, variables), free, direction)
            slope, product = map(numerics.sketch, both)
            return slope if with_gradient else (), product

        number = jax.ShapeDtypeStruct((), np.float32)
        placed = devices.placed_shapes(self._like, devices.home_of(self._like))
        try:
            with _types_for(dtype):
                compiled = jax.jit(sketches).lower(placed, number, number).compile()
        except (NotImplementedError, TypeError) as error:
            if not any(word in str(error).lower() for word in ("jvp", "differentiation")):
                raise
            raise TraceError(
                f"The loss has no second derivative in JAX ({error}). {_RULE}"
            ) from error
        return None if wide and devices.needed_bytes(compiled) > devices.free_memory() else compiled

    def _sketches(
        self,
        variables: Tree,
        dtype: str,
        step: float = 0,
        nudge: float = 0,
        with_gradient: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the gradient and the product, a `step` along the direction and a `nudge` aside."""
        program = self._program(dtype, with_gradient)
        with _types_for(dtype):
            placed = jax.device_put(variables, program.input_shardings[0][0])
            found = program(placed, np.float32(step), np.float32(nudge))
            gradient, product = (np.asarray(x, float) for x in found)
        return gradient, product

    def _differences(self, variables: Tree, dtype: str, nudge: float = 0) -> tuple[float, bool]:
        """The least gap between the product and central differences, and if those are sound."""
        gradient, product = self._sketches(variables, dtype, 0, nudge)
        gaps, sound, previous = [], False, None
        for step in _DIFFERENCE_STEPS[dtype]:
            ahead, behind = (self._sketches(variables, dtype, s, nudge)[0] for s in (step, -step))
            difference = (ahead - behind) / (2 * step)
            gaps.append(_gap(difference, product, gradient))
            sound |= previous is not None and _gap(difference, previous, gradient) < AGREES / 4
            previous = difference
            if gaps[-1] < AGREES:
                break
        return float(np.min(gaps)), sound

    def confirm(self, variables: Tree) -> bool:
        """Whether finite differences confirm the product. Raises if they show it plainly wrong.

        A loss with kinks (ReLU) is checked in float64, where the steps are short enough to miss
        them, and just beside the weights, which may lie exactly on one.
        """
        gap, sound = self._differences(variables, "float32")
        if not gap < AGREES and self._program("float64", True):
            gap, sound = self._differences(variables, "float64", _NUDGE)
        require(
            gap < AGREES or not sound,
            f"The loss's second derivative is wrong: a Hessian-vector product is {gap:.0%} away "
            f"from finite differences of the gradient. {_RULE} Look for stop_gradient too.",
        )
        return gap < AGREES

    def rounding(self, variables: Tree) -> float | None:
        """The relative gap to the product in float64, or None if there is no memory for that."""
        if all(x.dtype != np.float32 for x in jax.tree.leaves(self._like["params"]) if x.size):
            return 0.0
        # Without the gradient, which would take two more copies of the parameters.
        if not self._program("float64", False):
            return None
        gradient, product = self._sketches(variables, "float32")
        return _gap(product, self._sketches(variables, "float64", with_gradient=False)[1], gradient)
