"""Catch Hessian-vector products that would be wrong without any error.

A derivative rule can hide the second derivative, which finite differences of the gradient show.
Float32 can also lose it to rounding, which only a product in float64 shows.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import devices, trees
from trace_jax.errors import TraceError, require
from trace_jax.estimators import full_precision, vectors
from trace_jax.parameters import free_part, with_free_part
from trace_jax.tracing.precision import computed_in
from trace_jax.trees import Tree

AGREES = 0.01
_STEPS = {"float32": (1e-2, 1e-3, 1e-4), "float64": (1e-5, 1e-6, 1e-7)}
_NUDGE = 0.01  # of the weights' root mean square
_RULE = (
    "This usually comes from a jax.custom_vjp or custom_jvp rule, or a fused kernel, whose "
    "backward pass cannot be differentiated. Use plain JAX operations there for measurement."
)
Sketches = tuple[np.ndarray, np.ndarray]  # of the gradient and of the product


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
            size = vectors.length(free) / trees.count(free) ** 0.5
            direction, aside = (
                vectors.scaled(jnp.where(size > 0, size, 1), vectors.random_uniform(key, free))
                for key in map(jax.random.key, range(2))
            )
            free = vectors.plus(vectors.plus(free, step, direction), nudge, aside)
            gradient = jax.grad(lambda free: loss(free, variables))
            slope, product = map(vectors.sketch, jax.jvp(gradient, (free,), (direction,)))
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
    ) -> Sketches:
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
        for step in _STEPS[dtype]:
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


def rounding_warning(gap: float) -> str:
    return (
        f"A Hessian-vector product in float32 is {gap:.0%} away from the same in float64, so "
        "curvature is unreliable. Large attention scores can do this: from_pretrained avoids them, "
        "and in your own attention, subtract each sequence's first key from all its keys."
    )


@full_precision
def check_second_derivative(loss: Callable[[Tree], jax.Array], params: Tree) -> float | None:
    """Raise unless the loss has a sound Hessian. Returns `ProductCheck.rounding`.

    Traced values cannot be checked.
    """
    first = loss(params)
    if any(isinstance(x, jax.core.Tracer) for x in (first, *jax.tree.leaves(params))):
        return None
    require(jnp.shape(first) == (), f"The loss has shape {jnp.shape(first)}; return a scalar.")
    require(np.isfinite(first), f"The loss is {first} at these parameters, so it has no curvature.")
    require(
        all(np.allclose(first, loss(params), rtol=1e-6, atol=0) for _ in range(2)),
        "The loss changes from call to call at the same parameters, so it has no one Hessian. "
        "Turn dropout off, or fix its random key and its batch.",
    )
    variables = {"params": params}
    check = ProductCheck(lambda variables: loss(variables["params"]), variables)
    check.confirm(variables)
    return check.rounding(variables)
