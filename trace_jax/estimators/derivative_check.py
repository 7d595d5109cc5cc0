"""Refuse a loss whose Hessian-vector products would be wrong without any error."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from trace_jax.errors import TraceError, require
from trace_jax.estimators import full_precision
from trace_jax.parameters import free_part, of_free_part
from trace_jax.tracing.precision import computed_in
from trace_jax.trees import Tree

_STEPS = {"float32": (1e-2, 1e-3, 1e-4), "float64": (1e-5, 1e-6, 1e-7)}
_AGREES = 0.01
_NUDGE = 0.01  # of the weights' root mean square
_RULE = (
    "This usually comes from a jax.custom_vjp or custom_jvp rule, or a fused kernel, whose "
    "backward pass cannot be differentiated. Use plain JAX operations there for measurement."
)


def _compare(
    loss: Callable[[Tree], jax.Array], params: Tree, dtype: str, nudge: float = 0.0
) -> tuple[float, bool]:
    """The least relative gap between H v and central differences, and whether those are sound."""
    flat, unravel = ravel_pytree(jax.tree.map(lambda leaf: np.asarray(leaf, dtype), params))
    size = float(np.sqrt(np.mean(np.asarray(flat, float) ** 2))) or 1.0
    direction, aside = size * np.random.default_rng(0).standard_normal((2, flat.size)).astype(dtype)
    flat += nudge * aside

    @jax.jit
    def gradient_and_product(at: jax.Array, along: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(jax.grad(lambda w: loss(unravel(w))), (at,), (along,))

    try:
        gradient, product = (np.asarray(x, float) for x in gradient_and_product(flat, direction))
    except (NotImplementedError, TypeError) as error:
        if not any(word in str(error).lower() for word in ("jvp", "differentiation")):
            raise
        raise TraceError(f"The loss has no second derivative in JAX ({error}). {_RULE}") from error
    gaps, sound, previous = [], False, None
    for step in _STEPS[dtype]:
        ahead, behind = (
            np.asarray(gradient_and_product(flat + sign * step * direction, direction)[0], float)
            for sign in (1, -1)
        )
        difference = (ahead - behind) / (2 * step)
        # The last term lets a loss with no curvature pass, whose differences are only rounding.
        scale = max(np.linalg.norm(difference), np.linalg.norm(product))
        scale += 1e-4 * np.linalg.norm(gradient) + float(np.finfo(dtype).tiny)
        gaps.append(float(np.linalg.norm(difference - product) / scale))
        if previous is not None:
            sound |= bool(np.linalg.norm(difference - previous) < _AGREES / 4 * scale)
        previous = difference
        if gaps[-1] < _AGREES:
            break
    return float(np.min(gaps)), sound


@full_precision
def check_second_derivative(loss: Callable[[Tree], jax.Array], params: Tree) -> bool:
    """Hold one product against finite differences, and raise if it is plainly wrong.

    Returns whether it was confirmed. Traced values cannot be checked. A loss with kinks (ReLU) is
    checked in float64, where the steps are short enough to miss them, and just beside `params`,
    which may lie exactly on one.
    """
    first = loss(params)
    if any(isinstance(x, jax.core.Tracer) for x in (first, *jax.tree.leaves(params))):
        return False
    require(jnp.shape(first) == (), f"The loss has shape {jnp.shape(first)}; return a scalar.")
    require(np.isfinite(first), f"The loss is {first} at these parameters, so it has no curvature.")
    require(
        all(np.allclose(first, loss(params), rtol=1e-6, atol=0) for _ in range(2)),
        "The loss changes from call to call at the same parameters, so it has no one Hessian. "
        "Turn dropout off, or fix its random key and its batch.",
    )
    loss, params = of_free_part(loss, params), free_part(params)
    gap, sound = _compare(loss, params, "float32")
    if not gap < _AGREES:
        in_float64 = computed_in(jnp.float64, loss, params)
        with jax.enable_x64(True):
            gap, sound = _compare(in_float64, params, "float64", _NUDGE)
    require(
        gap < _AGREES or not sound,
        f"The loss's second derivative is wrong: a Hessian-vector product is {gap:.0%} away from "
        f"finite differences of the gradient. {_RULE} Look for stop_gradient too.",
    )
    return gap < _AGREES
