"""The real numbers that a loss is differentiated in.

A tree of parameters may also hold masks and counters, which are fixed, and complex weights, which
are two real numbers each. Its free part has the same leaves, all of them real floats: a fixed leaf
is empty there, and a complex one has its real and imaginary parts along a new first axis.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from trace_jax.trees import Tree

T = TypeVar("T")


def _is(leaf: Any, kind: type) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), kind)


def is_free(leaf: Any) -> bool:
    return _is(leaf, jnp.inexact)


def free_part(params: Tree) -> Tree:
    def free(leaf: Any) -> Any:
        if _is(leaf, jnp.complexfloating):
            return jnp.stack([leaf.real, leaf.imag])
        return leaf if is_free(leaf) else jnp.zeros(0, jnp.float32)

    return jax.tree.map(free, params)


def with_free_part(params: Tree, free: Tree) -> Tree:
    def joined(leaf: Any, part: Any) -> Any:
        if _is(leaf, jnp.complexfloating):
            return jax.lax.complex(part[0], part[1])
        return part if is_free(leaf) else leaf

    return jax.tree.map(joined, params, free)


def of_free_part(function: Callable[..., T], params: Tree) -> Callable[..., T]:
    """`function(params, ...)` as a function of the free part, to be differentiated."""
    return lambda free, *rest: function(with_free_part(params, free), *rest)
