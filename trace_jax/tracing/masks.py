"""Which keys each query of a model may see, as the model itself says.

Its attention cannot tell, since a sharp head gives exactly 0 to keys that it may see. So the model
is run with every matrix product replaced by ones. All of a query's scores are then equal, and its
attention is spread over just what its masks allow: causal, padding, packed segments or a window.
No weight is multiplied, so this costs little.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.tracing import equations
from trace_jax.tracing.equations import Values
from trace_jax.tracing.sites import visiting


def _without_products(program: Any, arguments: Values) -> Values:
    def step(equation: Any, operands: Values) -> Values:
        # A product that sums over nothing may be how a mask is made.
        if math.prod(equations.summed_sizes(equation)) > 1:
            return [jnp.ones(var.aval.shape, var.aval.dtype) for var in equation.outvars]
        if equation.primitive.name not in equations.REPLACEABLE:
            return equations.bind(equation, operands)
        body = equations.body_of(equation)
        return equations.with_body(equation, operands, lambda x: (_without_products(body, x), 0))[0]

    return equations.run(program, arguments, step)


def masks_in(function: Callable[[], Any], sites: int) -> list[jax.Array | None]:
    """For each of its `sites`: [R, L queries, L keys] if that is of attention, and else None."""

    def look(kind: str, value: jax.Array, given: None) -> tuple[jax.Array, jax.Array | None]:
        return value, jnp.any(value > 0, axis=1) if kind == "attention" else None

    program = jax.make_jaxpr(function)()
    return visiting(lambda: _without_products(program, []), look, [None] * sites)[1]
