"""Where each axis of a model's values comes from, found by following its jaxpr.

A source is an axis of an argument. A value's axis may come from several: `x + positions` joins an
input's axis with a weight's, and a reshape lays sources side by side. So each is kept with its span
of strides. In [H * K], the source K spans 1 to K and H spans K to H * K, and a reshape back to
[H, K] parts them again.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from trace_jax import trees
from trace_jax.tracing import equations
from trace_jax.trees import Tree

_LOOPS = ("scan", "while")
_ENTERED = ("cond", "custom_jvp_call", "custom_vjp_call", "shard_map", *_LOOPS)
Shape = tuple[int, ...]


class Source(NamedTuple):
    kind: str  # `weight`, `input`, or `grid` for an axis that a convolution slides along
    leaf: str = ""
    axis: int = 0


Axis = frozenset[tuple[Source, float, float]]
_BLANK: Axis = frozenset()


def sources(*axes: Axis) -> frozenset[Source]:
    return frozenset(source for axis in axes for source, _, _ in axis)


def _whole(found: Iterable[Source], size: int) -> Axis:
    return frozenset((source, 1, size) for source in found) if size > 1 else _BLANK


@dataclasses.dataclass(frozen=True)
class Value:
    shape: Shape
    axes: tuple[Axis, ...]
    is_data: bool = False  # whether it depends on the inputs

    def at(self, places: Iterable[int]) -> list[Axis]:
        return [self.axes[place] for place in places]

    def besides(self, places: Sequence[int]) -> list[Axis]:
        return [axis for place, axis in enumerate(self.axes) if place not in places]


class Product(NamedTuple):
    """One use of weights as a linear map: the sources that are summed over, kept, and shared."""

    summed: frozenset[Source]
    kept: frozenset[Source]
    shared: frozenset[Source] = frozenset()  # with the other operand, as stacked experts are
    meets: tuple[Axis, ...] = ()  # the other operand's axes that are summed over


@dataclasses.dataclass
class Uses:
    """How the weights are used."""

    products: list[Product] = dataclasses.field(default_factory=list)
    indexed: set[Source] = dataclasses.field(default_factory=set)  # taken one entry at a time


def _shape(var: Any) -> Shape:
    return getattr(var.aval, "shape", ())


def _blank(shape: Shape, is_data: bool = False) -> Value:
    return Value(shape, (_BLANK,) * len(shape), is_data)


def _resized(axes: Sequence[Axis], old: Sequence[int], new: Sequence[int]) -> list[Axis]:
    sized = zip(axes, old, new, strict=True)
    return [axis if before == now else _whole(sources(axis), now) for axis, before, now in sized]


def _joined(values: Sequence[Value], shape: Shape) -> tuple[Axis, ...]:
    """Axis by axis, of the values that have as many as `shape`."""
    alike = [_resized(x.axes, x.shape, shape) for x in values if len(x.shape) == len(shape)]
    return tuple(_BLANK.union(*(axes[place] for axes in alike)) for place in range(len(shape)))


def _reshaped(value: Value, shape: Shape) -> list[Axis]:
    spans = [
        (source, low * stride, high * stride)
        for place, axis in enumerate(value.axes)
        for stride in [math.prod(value.shape[place + 1 :])]
        for source, low, high in axis
    ]

    def between(start: int, stop: int) -> Axis:
        cut = ((source, max(low, start), min(high, stop)) for source, low, high in spans)
        return frozenset((x, low / start, high / start) for x, low, high in cut if low < high)

    return [between(math.prod(shape[i + 1 :]), math.prod(shape[i:])) for i in range(len(shape))]


def _dot(params: Any, left: Value, right: Value, uses: Uses) -> list[Axis]:
    summed, shared = params["dimension_numbers"]
    operands, kept = (left, right), list[Axis]()
    for side, own in enumerate(operands):
        free = own.besides([*summed[side], *shared[side]])
        kept += free
        if not own.is_data:
            roles = sources(*own.at(summed[side])), sources(*free), sources(*own.at(shared[side]))
            uses.products.append(Product(*roles, tuple(operands[1 - side].at(summed[1 - side]))))
    return [a | b for a, b in zip(left.at(shared[0]), right.at(shared[1]), strict=True)] + kept


def _convolved(params: Any, image: Value, kernel: Value, shape: Shape, uses: Uses) -> list[Axis]:
    (batch, channels, *grid), (made, *read), places = params["dimension_numbers"]
    if not kernel.is_data:
        roles = sources(*kernel.at(read)), sources(kernel.axes[made])
        uses.products.append(Product(*roles, meets=(image.axes[channels],)))
    slid = [
        _whole({Source("grid"), *(x for x in sources(axis) if x.kind != "weight")}, shape[place])
        for axis, place in zip(image.at(grid), places[2:], strict=True)
    ]
    found = dict(zip(places, [image.axes[batch], kernel.axes[made], *slid], strict=True))
    return [found[place] for place in range(len(shape))]


def _gathered(params: Any, table: Value, indices: Value, shape: Shape, uses: Uses) -> list[Axis]:
    numbers = params["dimension_numbers"]
    picked = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    sliced = Value(table.shape, tuple(_resized(table.axes, table.shape, params["slice_sizes"])))
    rows, entries = sliced.besides(picked), indices.axes[:-1]
    if not table.is_data and math.prod(indices.shape[:-1]) == 1 and not indices.is_data:
        uses.indexed |= sources(*table.at(picked))
    elif not table.is_data and sum(map(bool, rows)) == 1:
        # Rows of several axes may be vectors, or kernels that each example chooses among.
        uses.products.append(Product(sources(*table.at(picked)), sources(*rows)))
    of_row, of_index = iter(rows), iter(entries)
    return [next(of_row if i in numbers.offset_dims else of_index) for i in range(len(shape))]


def _axes_of(equation: Any, operands: Sequence[Value], shape: Shape, uses: Uses) -> Sequence[Axis]:
    """Of one result. An operation that is not named here is taken to leave the axes in place."""
    name, params = equation.primitive.name, equation.params
    if not operands:
        return _blank(shape).axes
    first = operands[0]
    if name == "dot_general":
        return _dot(params, first, operands[1], uses)
    if name == "conv_general_dilated":
        return _convolved(params, first, operands[1], shape, uses)
    if name == "gather":
        return _gathered(params, first, operands[1], shape, uses)
    if name == "transpose":
        return first.at(params["permutation"])
    if name in ("reshape", "squeeze"):
        order = (name == "reshape" and params["dimensions"]) or range(len(first.shape))
        return _reshaped(Value(tuple(first.shape[i] for i in order), tuple(first.at(order))), shape)
    if name == "broadcast_in_dim":
        found = dict(zip(params["broadcast_dimensions"], first.axes, strict=True))
        return [found.get(place, _BLANK) for place in range(len(shape))]
    if name == "stack":
        each = _joined(operands, first.shape)
        return [*each[: params["axis"]], _BLANK, *each[params["axis"] :]]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return first.besides(params["axes"])
    if name == "unstack":
        axes: Sequence[Axis] = first.besides([params["axis"]])
    else:
        axes = _joined(operands[::2] if name.startswith("scatter") else operands, shape)
    if name in ("unstack", "slice", "dynamic_slice", "split") and not first.is_data:
        uses.indexed |= sources(*first.axes) - sources(*axes)
    return axes


def _entered(equation: Any, body: Any, operands: Sequence[Value], uses: Uses) -> list[Value]:
    """The results of an inner jaxpr. A `scan` takes a first axis off, and puts one on."""
    jaxpr, turns = equations.opened(body), set[Source]()

    def fitted(value: Value, var: Any, first: Iterable[Source] = ()) -> Value:
        shape = _shape(var)
        if len(shape) > len(value.shape):
            return Value(shape, (_whole(first, shape[0]), *value.axes), value.is_data)
        extra = len(value.shape) - len(shape)
        axes = _resized(value.axes[extra:], value.shape[extra:], shape)
        return Value(shape, tuple(axes), value.is_data)

    given = operands[len(operands) - len(jaxpr.invars) :]
    arguments = [fitted(value, var) for value, var in zip(given, jaxpr.invars, strict=True)]
    scanned = [x for x, own in zip(given, arguments, strict=True) if len(x.shape) > len(own.shape)]
    for value in scanned:
        turns |= sources(value.axes[0])
        if not value.is_data:
            uses.indexed |= sources(value.axes[0])
    if equation.primitive.name in _LOOPS:
        # What is carried may start as zeros, and shows what it is only after a turn.
        pairs = zip(_follow(body, arguments, Uses()), equation.outvars, strict=True)
        carried = [value for value, var in pairs if len(value.shape) == len(_shape(var))]
        for place, value in enumerate(carried, len(arguments) - len(scanned) - len(carried)):
            arguments[place] = _either([arguments[place], value])
    results = zip(_follow(body, arguments, uses), equation.outvars, strict=True)
    return [fitted(value, var, turns) for value, var in results]


def _either(values: Sequence[Value]) -> Value:
    shape = values[0].shape
    return Value(shape, _joined(values, shape), any(value.is_data for value in values))


def _step(equation: Any, operands: Sequence[Value], uses: Uses) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if name in (*equations.CALLS, *equations.REMATERIALISED, *_ENTERED):
        bodies = params.get("branches") or [params.get("body_jaxpr") or equations.body_of(equation)]
        results = [_entered(equation, body, operands, uses) for body in bodies]
        return [_either(ways) for ways in zip(*results, strict=True)]
    is_data = any(operand.is_data for operand in operands)
    return [
        Value(shape, tuple(_axes_of(equation, operands, shape, uses)), is_data)
        for shape in map(_shape, equation.outvars)
    ]


def _follow(program: Any, arguments: Sequence[Value], uses: Uses) -> list[Value]:
    jaxpr = equations.opened(program)
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Value:
        is_constant = isinstance(var, core.Literal) or var not in known
        return _blank(_shape(var)) if is_constant else known[var]

    for equation in jaxpr.eqns:
        results = _step(equation, [read(var) for var in equation.invars], uses)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def follow_axes(
    function: Callable[[Tree, Tree], Tree], weights: Tree, inputs: Tree
) -> tuple[Tree, Uses]:
    """A `Value` for each result of `function(weights, inputs)`, and how it uses the weights."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(weights, inputs)
    leaves = [
        (kind, leaf)
        for kind, tree in (("weight", weights), ("input", inputs))
        for leaf in trees.named_leaves(tree)
    ]
    arguments = [
        Value(
            shape,
            tuple(_whole([Source(kind, leaf, i)], size) for i, size in enumerate(shape)),
            kind == "input",
        )
        for (kind, leaf), shape in zip(leaves, map(_shape, program.jaxpr.invars), strict=True)
    ]
    uses = Uses()
    return jax.tree.unflatten(jax.tree.structure(shapes), _follow(program, arguments, uses)), uses
