"""A jaxpr is JAX's record of a function: a list of equations, each applying one operation.

Some equations hold a jaxpr of their own, such as the body of a loop. JAX does not promise to keep
the names by which those are entered and run again, so they are all in this file.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

Values = Sequence[Any]
Step = Callable[[Any, Values], Values]  # an equation and its operands, to its results
Body = Callable[..., tuple[Values, Any]]  # operands to results, and anything kept besides

_CALLS = ("jit", "closed_call")
_REMATERIALISED = ("remat2", "checkpoint", "remat")
REPLACEABLE = (*_CALLS, *_REMATERIALISED, "scan")  # those that `with_body` takes
CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"
LOOPS = ("scan", "while")
WITH_BODIES = (*REPLACEABLE, *LOOPS, CUSTOM_JVP, CUSTOM_VJP, "cond", "shard_map")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.ClosedJaxpr | core.Jaxpr)


def opened(program: Any) -> Any:
    """Without its constants."""
    return getattr(program, "jaxpr", program)


def body_of(equation: Any) -> Any:
    return next(value for value in equation.params.values() if is_jaxpr(value))


def bodies_of(equation: Any) -> Sequence[Any]:
    """Each jaxpr that may give its results."""
    params = equation.params
    return params.get("branches") or [params.get("body_jaxpr") or body_of(equation)]


def turns_of(equation: Any) -> range:
    """The index of each run of its body, in the order in which they happen."""
    if equation.primitive.name != "scan":
        return range(1)
    return range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]


def mark_of(equation: Any, prefix: str) -> str:
    """What follows the prefix in the name that `checkpoint_name` gave it. Empty for any other."""
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(prefix) if name.startswith(prefix) else ""


def summed_sizes(equation: Any) -> list[int]:
    """Of the axes that a matrix product sums over. Empty for any other equation."""
    if equation.primitive.name != "dot_general":
        return []
    (axes, _), _ = equation.params["dimension_numbers"]
    return [equation.invars[0].aval.shape[axis] for axis in axes]


def tangent_like(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.to_tangent_aval().dtype)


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


def run(
    program: Any, arguments: Values, step: Step, constant: Callable[[Any], Any] = lambda x: x
) -> list[Any]:
    """Its results, with `step` in place of each equation and `constant` applied to constants."""
    jaxpr, values = opened(program), [*map(constant, getattr(program, "consts", ())), *arguments]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(var: Any) -> Any:
        return constant(var.val) if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        results = step(equation, [read(var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def with_body(equation: Any, operands: Values, body: Body, *stacks: Any) -> tuple[Values, Any]:
    """The results of a `REPLACEABLE` equation with another body, and what that body keeps.

    In a `scan` the body also gets its turn's slice of each of `stacks`, and what it keeps is
    stacked over the turns.
    """
    if equation.primitive.name in _CALLS:
        return body(operands)
    if equation.primitive.name in _REMATERIALISED:
        return jax.checkpoint(body, policy=equation.params["policy"])(operands)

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
