"""Values from deep inside a function, even from the body of a `scan`.

A value that is put in a Python dict there is of no use outside. A tag is part of the jaxpr, which
can be run again with the tagged values as further results.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from trace_jax.errors import require
from trace_jax.tracing import equations
from trace_jax.tracing.equations import Values

_PREFIX = "trace_jax:"


def tag(value: jax.Array, name: str) -> None:
    checkpoint_name(value, _PREFIX + name)


def _tag_of(equation: Any) -> str:
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else ""


def _run(program: Any, arguments: Values) -> tuple[Values, dict[str, jax.Array]]:
    found: dict[str, jax.Array] = {}

    def step(equation: Any, operands: Values) -> Values:
        kind = equation.primitive.name
        if name := _tag_of(equation):
            (found[name],) = operands
            return operands
        if not (names := list(filter(None, map(_tag_of, equations.nested([equation]))))):
            return equations.bind(equation, operands)
        require(
            kind in (*equations.CALLS, *equations.REMATERIALISED, "scan"),
            f"The hidden state {names[0]!r} is computed inside a `{kind}`, and cannot be read from "
            "there. Name a module that holds that whole operation.",
        )

        def body(arguments: Values) -> tuple[Values, dict[str, jax.Array]]:
            return _run(equations.body_of(equation), arguments)

        if kind in equations.CALLS:
            results, inner = body(operands)
        else:
            again = equations.rescan if kind == "scan" else equations.rematerialise
            results, inner = again(equation, operands, body)
        found.update(inner)
        return results

    return equations.run(program, arguments, step), found


def with_tagged(function: Callable[[], Any]) -> tuple[Any, dict[str, jax.Array]]:
    """The result, and the last value under each tag. Each `scan` around one adds a first axis."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results, found = _run(program, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), results), found
