"""Values deep inside a model, even in the body of a `scan`, that can be reached from outside.

A site is a value that a signal may read, or put another in place of. A tag is a hidden state that
an adapter makes one more result. Each is a mark in the jaxpr, which compiles to nothing, and is
reached by running the jaxpr again. So a model needs no hooks, and may `scan` its layers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trace_jax import trees
from trace_jax.errors import require, unknown
from trace_jax.tracing import equations
from trace_jax.tracing.equations import Values

_SITE, _TAG = "trace_jax.site:", "trace_jax:"
_KINDS = ("attention", "heads", "feed_forward")
# A site's kind, its value and what was given for it, to the value that goes on and a reading.
Visit = Callable[[str, jax.Array, Any], tuple[jax.Array, Any]]


class Site(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    used: bool  # whether the model goes on with the value that `site` returned


def site(value: jax.Array, kind: str) -> jax.Array:
    """Mark a value inside your model for the `heads` signal and for clamps. It changes nothing.

    Call it once in each layer for each kind, and go on with what it returns. Layers are numbered in
    the order in which they run, also inside a `scan`.

    Args:
        value: for B examples of T positions, and H heads of K features.
        kind: `attention` for the weights after the softmax, [B, H, T queries, T keys]. `heads` for
            the heads' outputs before they are joined and projected, [B, T, H, K]. `feed_forward`
            for what that block adds to the residual stream, [B, T, features].

    Examples:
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
    return checkpoint_name(value, _SITE + kind)


def kind_of(equation: Any) -> str:
    """Empty for an equation that is no site."""
    return equations.mark_of(equation, _SITE)


def _sites_of(equation: Any) -> list[Site]:
    """Those inside it, in the order in which they run."""
    if not any(map(kind_of, equations.nested([equation]))):
        return []
    name = equation.primitive.name
    require(
        name in equations.REPLACEABLE,
        f"A site is marked inside a `{name}`, and cannot be reached there. Mark it outside.",
    )
    return _sites(equations.body_of(equation)) * len(equations.turns_of(equation))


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
    equation: Any, operands: Values, run: Callable[..., Any], given: Sequence[Any]
) -> tuple[Values, list[Any]]:
    """What is given for each turn's sites is stacked, and scanned with the rest."""
    turns = equations.turns_of(equation)
    each = len(given) // len(turns)
    stacks = [
        jax.tree.map(lambda *parts: jnp.stack(parts), *(given[t * each + place] for t in turns))
        for place in range(each)
    ]

    def body(arguments: Values, own: Sequence[Any]) -> tuple[Values, list[Any]]:
        return run(arguments, iter(own))

    results, readings = equations.with_body(equation, operands, body, stacks)
    return results, [trees.take(stack, turn) for turn in turns for stack in readings]


def _run(
    visit: Visit, rematerialise: bool, program: Any, arguments: Values, given: Iterator[Any]
) -> tuple[Values, list[Any]]:
    readings: list[Any] = []

    def step(equation: Any, operands: Values) -> Values:
        if kind := kind_of(equation):
            value, reading = visit(kind, operands[0], next(given))
            readings.append(reading)
            return [value]
        if not (own := [next(given) for _ in _sites_of(equation)]):
            return equations.bind(equation, operands)
        run = functools.partial(_run, visit, rematerialise, equations.body_of(equation))
        if equation.primitive.name == "scan":
            results, inner = _scanned(equation, operands, run, own)
        elif rematerialise:
            results, inner = equations.with_body(equation, operands, lambda x: run(x, iter(own)))
        else:
            results, inner = run(operands, iter(own))
        readings.extend(inner)
        return results

    return equations.run(program, arguments, step), readings


def visiting(
    function: Callable[[], Any], visit: Visit, given: Sequence[Any], *, rematerialise: bool = False
) -> tuple[Any, list[Any]]:
    """The function's result and each site's reading. `given` has an entry for each site.

    `rematerialise` keeps the function's own `jax.checkpoint`s, which a gradient needs to fit.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results, readings = _run(visit, rematerialise, program, [], iter(given))
    return jax.tree.unflatten(jax.tree.structure(shapes), results), readings


def tag(value: jax.Array, name: str) -> None:
    checkpoint_name(value, _TAG + name)


def _tagged(program: Any, arguments: Values) -> tuple[Values, dict[str, jax.Array]]:
    found: dict[str, jax.Array] = {}

    def step(equation: Any, operands: Values) -> Values:
        if name := equations.mark_of(equation, _TAG):
            (found[name],) = operands
            return operands
        names = (equations.mark_of(inner, _TAG) for inner in equations.nested([equation]))
        if not (name := next(filter(None, names), "")):
            return equations.bind(equation, operands)
        require(
            equation.primitive.name in equations.REPLACEABLE,
            f"The hidden state {name!r} is computed inside a `{equation.primitive.name}`, and "
            "cannot be read from there. Name a module that holds that whole operation.",
        )
        body = functools.partial(_tagged, equations.body_of(equation))
        results, inner = equations.with_body(equation, operands, body)
        found.update(inner)
        return results

    return equations.run(program, arguments, step), found


def with_tagged(function: Callable[[], Any]) -> tuple[Any, dict[str, jax.Array]]:
    """The result, and the last value under each tag. Each `scan` around one adds a first axis."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results, found = _tagged(program, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), results), found
