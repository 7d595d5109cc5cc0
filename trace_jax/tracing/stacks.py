"""Which of a function's arguments are stacks of layers, told from the `scan`s that slice them."""

from collections.abc import Callable
from typing import Any

import jax

from trace_jax.tracing import equations
from trace_jax.trees import Tree

_UNCHANGED = ("convert_element_type", "copy", "name", "sharding_constraint")


def _depths(program: Any) -> list[int]:
    jaxpr, found = equations.opened(program), dict[int, int]()
    for equation in reversed(jaxpr.eqns):
        name = equation.primitive.name
        if name in _UNCHANGED:
            inner = [found.get(id(equation.outvars[0]), 0)]
        elif name in (*equations.CALLS, *equations.REMATERIALISED, "scan"):
            body = equations.opened(equations.body_of(equation))
            pairs = zip(_depths(body), equation.invars, body.invars, strict=True)
            inner = [depth + outer.aval.ndim - own.aval.ndim for depth, outer, own in pairs]
        else:
            continue
        for var, depth in zip(equation.invars, inner, strict=True):
            found[id(var)] = max(depth, found.get(id(var), 0))
    return [found.get(id(var), 0) for var in jaxpr.invars]


def stacked_axes(function: Callable[[Tree], Any], like: Tree) -> Tree:
    """For each leaf, how many of its leading axes are scanned over."""
    return jax.tree.unflatten(jax.tree.structure(like), _depths(jax.make_jaxpr(function)(like)))
