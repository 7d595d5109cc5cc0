"""Whether two JAX functions compute the same thing, told from a record that a file can hold.

A function here returns named parts, such as outputs and a gradient. Each part gets a hash of the
operations and constants that lead to it, so names, comments and unused code do not count. A new
JAX may spell the same function differently, so each part also gets a sample: a few numbers that
sum up its value on made-up weights.
"""

import collections
import dataclasses
import functools
import hashlib
import importlib.metadata
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util

from trace_jax import devices, trees
from trace_jax.computation_record import MOST_LISTED, Computation
from trace_jax.estimators.numerics import full_precision
from trace_jax.models.layers import mix
from trace_jax.tracing import sites
from trace_jax.tracing.equations import is_jaxpr, opened, run
from trace_jax.trees import Tree

_LIBRARIES = ("trace-jax", "jax", "flax", "optax")
_PROJECTIONS = 4


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def library_versions() -> str:
    """Our adapters and optimiser steps are traced too, so our text counts as a version."""
    ours = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return _digest(ours, [importlib.metadata.version(name) for name in _LIBRARIES])


class _Hasher:
    """Hashes each value of a jaxpr from its operation and the hashes of its operands."""

    def __init__(self) -> None:
        self.operations: collections.Counter[str] = collections.Counter()
        self.constants: set[str] = set()

    def constant(self, value: Any) -> str:
        array = np.asarray(trees.without_keys(value))
        digest = trees.digest(array)
        self.constants.add(
            str(array.reshape(-1).tolist() if array.ndim else array)
            if array.size <= MOST_LISTED
            else f"an array {list(array.shape)} ({digest[:8]})"
        )
        return digest

    def option(self, value: Any) -> Any:
        """An operation's static argument, such as an axis or the body of a loop."""
        if is_jaxpr(value):
            inputs = opened(value).invars
            return self.results(value, [f"{n}:{var.aval}" for n, var in enumerate(inputs)])
        if isinstance(value, tuple | list):
            return [self.option(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        # A function here is a derivative rule, which shows in the gradient's own operations.
        if callable(value) or isinstance(value, linear_util.WrappedFun):
            return None
        return re.sub(r"0x[0-9a-f]+", "", repr(value))

    def results(self, program: Any, inputs: Sequence[str]) -> list[str]:
        return run(program, inputs, self.equation, self.constant)

    def equation(self, equation: Any, operands: Sequence[str]) -> Sequence[str]:
        name = equation.primitive.name
        if name == "jit":
            return self.results(equation.params["jaxpr"], operands)
        if sites.kind_of(equation):  # a mark, which computes nothing
            return operands
        self.operations[name] += 1
        options = [(k, self.option(v)) for k, v in sorted(equation.params.items())]
        step = _digest(name, operands, options)
        return [_digest(step, index) for index in range(len(equation.outvars))]


def _noise(size: int, seed: int) -> jax.Array:
    """[size] in [-1, 1), from integer arithmetic, so the same under every JAX."""
    bits = mix(jnp.arange(size, dtype=jnp.uint32) + jnp.uint32(seed))
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1


def _made_up(like: Tree) -> Tree:
    """Weights of an ordinary scale. Vectors are positive, since some are variances."""

    def leaf(name: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        noise = _noise(math.prod(shape), zlib.crc32(name.encode())).reshape(shape)
        if not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.ones(shape, dtype)
        fan_in = max(1, math.prod(shape[:-1]))
        return (noise * fan_in**-0.5 if len(shape) > 1 else 0.3 + 0.2 * noise).astype(dtype)

    leaves = trees.named_leaves(like).items()
    return trees.with_leaves(like, {name: leaf(name, x.shape, x.dtype) for name, x in leaves})


def _summary(part: Tree) -> jax.Array:
    """The root mean square, and then projections of about that size."""
    leaves = [jnp.ravel(x).real.astype(jnp.float32) for x in jax.tree.leaves(part)]
    flat = jnp.concatenate([*leaves, jnp.zeros(1)])
    along = [flat @ _noise(flat.size, 2**24 * seed) for seed in range(_PROJECTIONS)]
    return jnp.stack([jnp.linalg.norm(flat), *along]) / flat.size**0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`function(weights, data)` gives trees by name. `like` has the shapes of the weights."""

    function: Callable[[Tree, Tree], Mapping[str, Tree]]
    like: Tree
    data: Tree = None

    @functools.cached_property
    def traced(self) -> Computation:
        """Without samples, so nothing is compiled."""
        arguments = trees.shapes(self.like), self.data
        jaxpr, shapes = jax.make_jaxpr(self.function, return_shape=True)(*arguments)
        inputs = [f"{n}:{x}" for n, x in trees.named_leaves(trees.shapes(arguments)).items()]
        hasher = _Hasher()
        results = jax.tree.unflatten(jax.tree.structure(shapes), hasher.results(jaxpr, inputs))
        return Computation(
            {name: _digest(jax.tree.leaves(part)) for name, part in results.items()},
            dict(hasher.operations),
            sorted(hasher.constants),
            _digest(library_versions(), devices.platform()),
        )

    @functools.cached_property
    def sampled(self) -> Computation:
        """Without samples if they would take half the memory. Only equal hashes then match."""
        like = trees.shapes(self.like)

        @jax.jit
        @full_precision
        def sample(data: Tree) -> dict[str, jax.Array]:
            parts = self.function(_made_up(like), data)
            return {name: _summary(trees.without_keys(part)) for name, part in parts.items()}

        compiled = sample.lower(self.data).compile()
        if 2 * devices.needed_bytes(compiled) > devices.free_memory():
            return self.traced
        samples = {
            name: [x if math.isfinite(x) else None for x in numbers.tolist()]
            for name, numbers in compiled(self.data).items()
        }
        return dataclasses.replace(self.traced, samples=samples)
