"""A jaxpr is JAX's record of a function: a list of equations, each applying one operation.

Some equations hold a jaxpr of their own, such as the body of a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

Values = Sequence[Any]
Step = Callable[[Any, Values], Values]  # an equation and its operands, to its results
Body = Callable[[Values], tuple[Values, Any]]  # operands to results, and anything kept besides

CALLS = ("jit", "closed_call")
REMATERIALISED = ("remat2", "checkpoint", "remat")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.ClosedJaxpr | core.Jaxpr)


def opened(program: Any) -> Any:
    """Without its constants."""
    return getattr(program, "jaxpr", program)


def body_of(equation: Any) -> Any:
    return next(value for value in equation.params.values() if is_jaxpr(value))


def nested(equations: Sequence[Any]) -> Iterator[Any]:
    """The equations, and all those inside them."""
    for equation in equations:
        yield equation
        for option in equation.params.values():
            for inner in filter(is_jaxpr, option if isinstance(option, tuple) else [option]):
                yield from nested(opened(inner).eqns)


def bind(equation: Any, operands: Values, **changes: Any) -> Values:
    """Apply the equation's operation, perhaps with some of its options changed."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return results if primitive.multiple_results else [results]


def run(program: Any, arguments: Values, step: Step) -> list[Any]:
    jaxpr, values = opened(program), [*getattr(program, "consts", ()), *arguments]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        results = step(equation, [read(var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def rescan(
    equation: Any, operands: Values, body: Callable[..., tuple[Values, Any]], *stacks: Any
) -> tuple[Values, Any]:
    """A `scan` equation with another body, which also gets its turn's slice of each of `stacks`.

    What the body keeps is stacked over the turns.
    """

    # JAX's versions record the roles differently, but only a scanned value has one more axis.
    def unscanned(outer: Values, inner: Values) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    jaxpr = opened(body_of(equation))
    carried, whole = (
        unscanned(equation.outvars, jaxpr.outvars),
        unscanned(equation.invars, jaxpr.invars),
    )
    constants, start = operands[: whole - carried], operands[whole - carried : whole]

    def turn(carry: Values, sliced: tuple[Values, Values]) -> Any:
        results, kept = body([*constants, *carry, *sliced[0]], *sliced[1])
        return list(results[:carried]), (results[carried:], kept)

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    scanned = list(operands[whole:]), stacks
    end, (stacked, kept) = jax.lax.scan(turn, list(start), scanned, **options)
    return [*end, *stacked], kept


def rematerialise(equation: Any, operands: Values, body: Body) -> tuple[Values, Any]:
    return jax.checkpoint(body, policy=equation.params["policy"])(operands)
