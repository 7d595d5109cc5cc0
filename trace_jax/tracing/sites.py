"""Places in a model where a signal may read a value, or put another in its place.

A site is a mark in the jaxpr, which compiles to nothing. To visit the sites, the jaxpr is run again
with a function applied at each mark. So a model needs no hooks, and may `scan` its layers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.tracing import equations
from trace_jax.tracing.equations import Values

_PREFIX = "trace_jax.site:"
_KINDS = ("attention", "heads", "feed_forward")
# A site's kind, its value and what was given for it, to the value that goes on and a reading.
Visit = Callable[[str, jax.Array, Any], tuple[jax.Array, Any]]


class Site(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    used: bool  # whether the model goes on with the value that `site` returned


def site(value: jax.Array, kind: str) -> jax.Array:
    """Mark a value inside your model for the `heads` signal. It costs nothing and changes nothing.

    Call it once in each layer for each kind, and go on with what it returns. Layers are numbered in
    the order in which they run, also inside a `scan`.

    Args:
        value: for B examples of T positions, and H heads of K features.
        kind: `attention` for the weights after the softmax, [B, H, T queries, T keys]. `heads` for
            the heads' outputs before they are joined and projected, [B, T, H, K]. `feed_forward`
            for what that block adds to the residual stream, [B, T, features].

    Example:
        >>> import jax, jax.numpy as jnp, trace_jax
        >>> def attend(q, k, v):  # each [B, T, H, K]
        ...     scores = jnp.einsum("bihk,bjhk->bhij", q, k)
        ...     shares = trace_jax.site(jax.nn.softmax(scores), "attention")
        ...     return trace_jax.site(jnp.einsum("bhij,bjhk->bihk", shares, v), "heads")
        >>> attend(*jnp.ones((3, 1, 5, 2, 4))).shape
        (1, 5, 2, 4)
    """
    if kind not in _KINDS:
        raise unknown("kind of site", str(kind), _KINDS)
    return checkpoint_name(value, _PREFIX + kind)


def kind_of(equation: Any) -> str:
    """Empty for an equation that is no site."""
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else ""


def _sites_of(equation: Any) -> list[Site]:
    """Those inside it, in the order in which they run."""
    if not any(map(kind_of, equations.nested([equation]))):
        return []
    name = equation.primitive.name
    require(
        name in (*equations.CALLS, *equations.REMATERIALISED, "scan"),
        f"A site is marked inside a `{name}`, and cannot be reached there. Mark it outside.",
    )
    return _sites(equations.body_of(equation)) * (
        equation.params["length"] if name == "scan" else 1
    )


def _sites(program: Any) -> list[Site]:
    jaxpr, found = equations.opened(program), []
    read = {id(var) for var in (*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars))}
    for equation in jaxpr.eqns:
        if kind := kind_of(equation):
            (result,) = equation.outvars
            found.append(Site(kind, equation.invars[0].aval.shape, id(result) in read))
        else:
            found += _sites_of(equation)
    return found


def sites_in(function: Callable[..., Any], *like: Any) -> list[Site]:
    """In the order in which they run."""
    return _sites(jax.make_jaxpr(function)(*like))


def _scanned(
    equation: Any, operands: Values, visit: Visit, given: Sequence[Any]
) -> tuple[Values, list[Any]]:
    """What is given for each turn's sites is stacked, and scanned with the rest."""
    turns = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
    each = len(given) // len(turns)
    stacks = [
        jax.tree.map(lambda *parts: jnp.stack(parts), *(given[t * each + place] for t in turns))
        for place in range(each)
    ]

    def body(arguments: Values, own: Sequence[Any]) -> tuple[Values, list[Any]]:
        return _run(equations.body_of(equation), arguments, visit, iter(own))

    results, readings = equations.rescan(equation, operands, body, stacks)
    return results, [trees.take(stack, turn) for turn in turns for stack in readings]


def _run(
    program: Any, arguments: Values, visit: Visit, given: Iterator[Any]
) -> tuple[Values, list[Any]]:
    readings: list[Any] = []

    def step(equation: Any, operands: Values) -> Values:
        if kind := kind_of(equation):
            value, reading = visit(kind, operands[0], next(given))
            readings.append(reading)
            return [value]
        if not (own := [next(given) for _ in _sites_of(equation)]):
            return equations.bind(equation, operands)
        if equation.primitive.name == "scan":
            results, inner = _scanned(equation, operands, visit, own)
        else:  # nothing here is differentiated, so nothing need be rematerialised
            results, inner = _run(equations.body_of(equation), operands, visit, iter(own))
        readings.extend(inner)
        return results

    return equations.run(program, arguments, step), readings


def visiting(
    function: Callable[[], Any], visit: Visit, given: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """The function's result and each site's reading. `given` has an entry for each site."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results, readings = _run(program, [], visit, iter(given))
    return jax.tree.unflatten(jax.tree.structure(shapes), results), readings
