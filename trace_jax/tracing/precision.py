"""A function in a wider floating type than it was written for.

Widening its arguments is not enough: a module with `dtype=bfloat16` rounds them again at once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.tracing import equations
from trace_jax.tracing.equations import Values

_TYPE_OPTIONS = ("dtype", "new_dtype", "preferred_element_type")
# Operations that depend on a type's bits, or that hand it to code outside JAX, keep their types.
_OPAQUE = ("bitcast", "nextafter", "callback", "ffi", "pallas", "attention", "shard_map", "solve")


class _Widening(NamedTuple):
    least: Any  # the narrowest floating type to be left
    x64: bool  # whether the function was traced with 64-bit types on

    def dtype(self, dtype: Any) -> Any:
        inexact = dtype is not None and jax.dtypes.issubdtype(dtype, jnp.inexact)
        if not inexact or jnp.finfo(dtype).bits >= jnp.finfo(self.least).bits:
            return dtype
        is_complex = jax.dtypes.issubdtype(dtype, jnp.complexfloating)
        return np.dtype(np.complex128 if is_complex else self.least)

    def value(self, value: Any) -> Any:
        dtype = jax.typeof(value).dtype
        if not jax.dtypes.issubdtype(dtype, jnp.inexact):
            return value
        return jax.lax.convert_element_type(value, self.dtype(dtype))

    def changes(self, equation: Any) -> bool:
        inside = equations.nested([equation])
        dtypes = {getattr(v.aval, "dtype", None) for e in inside for v in (*e.invars, *e.outvars)}
        return any(self.dtype(dtype) != dtype for dtype in dtypes - {None})

    def run(self, program: Any, arguments: Values) -> Values:
        return [self.value(result) for result in equations.run(program, arguments, self.step)]

    def traced(self, function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
        with jax.enable_x64(self.x64):
            program, shapes = jax.make_jaxpr(function, return_shape=True)(*like)
        structure = jax.tree.structure(shapes)
        return lambda *args: jax.tree.unflatten(structure, self.run(program, jax.tree.leaves(args)))

    def option(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple) and value and equations.is_jaxpr(value[0]):
            return tuple(self.option(name, branch) for branch in value)
        if not equations.is_jaxpr(value):
            return self.dtype(value) if name in _TYPE_OPTIONS else value
        avals = [var.aval for var in equations.opened(value).invars]
        like = [jax.ShapeDtypeStruct(aval.shape, self.dtype(aval.dtype)) for aval in avals]
        program = jax.make_jaxpr(functools.partial(self.run, value))(like)
        return program if hasattr(value, "consts") else program.jaxpr

    def with_rule(self, equation: Any, operands: Values) -> Values:
        """A custom derivative is traced when it is needed, in the old types, and widened too."""
        like = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
        primal = functools.partial(self.run, equations.body_of(equation))
        original = functools.partial(equations.bind, equation)

        def forward(at: Values, along: Values) -> Any:
            return jax.jvp(lambda xs: list(original(xs)), (at,), (along,))

        def backward(at: Values, cotangents: Values) -> Any:
            return jax.vjp(lambda xs: list(original(xs)), at)[1](cotangents)

        if equation.primitive.name == equations.CUSTOM_JVP:
            tangents = list(map(equations.tangent_like, equation.invars))
            pushed = jax.custom_jvp(primal)
            pushed.defjvp(lambda at, along: self.traced(forward, like, tangents)(at, along))
            return pushed(list(operands))
        cotangents = list(map(equations.tangent_like, equation.outvars))
        pulled = jax.custom_vjp(primal)
        pulled.defvjp(
            lambda at: (primal(at), at),
            lambda at, back: self.traced(backward, like, cotangents)(at, back),
        )
        return pulled(list(operands))

    def step(self, equation: Any, operands: Values) -> Values:
        name = equation.primitive.name
        if not self.changes(equation):
            return equations.bind(equation, operands)
        if any(word in name for word in _OPAQUE):
            narrow = [
                jax.lax.convert_element_type(operand, var.aval.dtype)
                for operand, var in zip(operands, equation.invars, strict=True)
            ]
            return equations.bind(equation, narrow)
        operands = [self.value(operand) for operand in operands]
        if name in equations.REPLACEABLE:
            body = equations.body_of(equation)
            return equations.with_body(equation, operands, lambda x: (self.run(body, x), None))[0]
        if name in (equations.CUSTOM_JVP, equations.CUSTOM_VJP):
            return self.with_rule(equation, operands)
        options = {key: self.option(key, value) for key, value in equation.params.items()}
        return equations.bind(equation, operands, **options)


def _widening(dtype: Any) -> _Widening:
    return _Widening(dtype, jax.dtypes.canonicalize_dtype(float).itemsize == 8)


def computed_in(dtype: Any, function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """`function` as traced on `like`, with each narrower floating type replaced by `dtype`."""
    return _widening(dtype).traced(function, *like)


def uses_half_precision(function: Callable[..., Any], *like: Any) -> bool:
    return any(map(_widening(jnp.float32).changes, jax.make_jaxpr(function)(*like).jaxpr.eqns))


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: computed_in(jnp.float32, function, *args)(*args)


def without_half_precision(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    try:
        narrow = uses_half_precision(lambda *args: function(*args), *like)
    except jax.errors.ConcretizationTypeError:  # it branches on values, so it has no one jaxpr
        return function
    return in_float32(function) if narrow else function
