"""Where each axis of a model's values comes from, found by following its jaxpr.

A source is an axis of an argument. A value's axis may come from several: `x + positions` joins an
input's axis with a weight's, and a reshape lays sources side by side. So each is kept with its span
of strides. In [H * K], the source K spans 1 to K and H spans K to H * K, and a reshape back to
[H, K] parts them again.

A stack makes an axis that no argument has. It is known by what its parts differ in: the entries of
the data that they were made from, as time steps do, or their weights, as layers do.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_jax import trees
from trace_jax.tracing import equations
from trace_jax.trees import Tree

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
ANY_ENTRY = -1  # one whose index is computed
Shape = tuple[int, ...]


class Source(NamedTuple):
    kind: str  # `weight`, `input`, or that of one of the three below
    leaf: str = ""
    axis: int = 0


GRID = Source("grid")  # places that a convolution slides along, or that the data choose
STEP, DEPTH = Source("step"), Source("depth")  # of a stack

Axis = frozenset[tuple[Source, float, float]]
_BLANK: Axis = frozenset()


def sources(*axes: Axis) -> frozenset[Source]:
    return frozenset(source for axis in axes for source, _, _ in axis)


def is_of_weights(axis: Axis) -> bool:
    """Whether it has sources, and the data are not among them."""
    return bool(axis) and all(x.kind == "weight" or x == DEPTH for x in sources(axis))


def _whole(found: Iterable[Source], size: int) -> Axis:
    return frozenset((source, 1, size) for source in found) if size > 1 else _BLANK


@dataclasses.dataclass(frozen=True)
class Value:
    shape: Shape
    axes: tuple[Axis, ...]
    is_data: bool = False  # whether it depends on the inputs
    is_chosen: bool = False  # whether it is only kernels that the inputs chose, as experts are
    weights: frozenset[str] = frozenset()  # the leaves that it depends on
    entries: frozenset[int] = frozenset()  # of the data's axes, that were taken one at a time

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


def _blank(shape: Shape) -> Value:
    return Value(shape, (_BLANK,) * len(shape))


def _made_from(values: Sequence[Value], shape: Shape, axes: Sequence[Axis]) -> Value:
    data = [value for value in values if value.is_data]
    return Value(
        shape,
        tuple(axes),
        is_data=bool(data),
        is_chosen=bool(data) and all(value.is_chosen for value in data),
        weights=frozenset[str]().union(*(value.weights for value in values)),
        entries=frozenset[int]().union(*(value.entries for value in values)),
    )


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


def _dot(
    numbers: Any, left: Value, right: Value, uses: Uses, groups: Sequence[int] = ()
) -> list[Axis]:
    """`groups` are the axes of `right` of which each row of `left` meets one entry."""
    summed, shared = numbers
    operands, kept = (left, right), list[Axis]()
    for side, own in enumerate(operands):
        other, gone = operands[1 - side], [*summed[side], *shared[side], *(groups if side else ())]
        free, meets = own.besides(gone), tuple(other.at(summed[1 - side]))
        if not own.is_data or (own.is_chosen and other.is_data):
            roles = sources(*own.at(summed[side])), sources(*free), sources(*own.at(shared[side]))
            uses.products.append(Product(*roles, meets))
        if not own.is_data and not own.weights:  # a constant resamples a grid, as `resize` does
            sizes = [size for place, size in enumerate(own.shape) if place not in gone]
            free = [_whole(sources(*meets) & {GRID}, size) for size in sizes]
        kept += free
    return [a | b for a, b in zip(left.at(shared[0]), right.at(shared[1]), strict=True)] + kept


def _convolved(params: Any, image: Value, kernel: Value, shape: Shape, uses: Uses) -> list[Axis]:
    (batch, channels, *grid), (made, *read), places = params["dimension_numbers"]
    if not kernel.is_data:
        roles = sources(*kernel.at(read)), sources(kernel.axes[made])
        uses.products.append(Product(*roles, meets=(image.axes[channels],)))
    slid = [
        _whole({GRID, *(x for x in sources(axis) if x.kind != "weight")}, shape[place])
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
    if table.is_data:
        # Data that are reordered or resampled stay what they were, unless the data choose them.
        along = sources(*table.at(numbers.start_index_map))
        along = frozenset(GRID if indices.is_data and x.kind == "input" else x for x in along)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        batched = {own: table.axes[place] for own, place in pairs}
        entries = tuple(
            axis or batched.get(place, _whole(along, indices.shape[place]))
            for place, axis in enumerate(entries)
        )
    of_row, of_index = iter(rows), iter(entries)
    return [next(of_row if i in numbers.offset_dims else of_index) for i in range(len(shape))]


def _stacked(parts: Sequence[Value]) -> Axis:
    """Blank unless the parts all differ in one way, and not in both."""
    are_steps = len({part.entries for part in parts}) == len(parts)
    are_layers = len({part.weights for part in parts}) == len(parts)
    if are_steps == are_layers or not any(part.is_data for part in parts):
        return _BLANK
    if are_steps and (len(parts) < 3 or not all(part.entries for part in parts[1:])):
        return _BLANK  # as of a state's first position, its last and its mean
    return _whole([STEP if are_steps else DEPTH], len(parts))


def _axes_of(equation: Any, operands: Sequence[Value], shape: Shape, uses: Uses) -> Sequence[Axis]:
    """Of one result. An operation that is not named here is taken to leave the axes in place."""
    name, params = equation.primitive.name, equation.params
    if not operands:
        return _blank(shape).axes
    first = operands[0]
    if name == "dot_general":
        return _dot(params["dimension_numbers"], first, operands[1], uses)
    if name == "ragged_dot_general":
        ragged = params["ragged_dot_dimension_numbers"]
        groups = ragged.rhs_group_dimensions
        made = _dot(ragged.dot_dimension_numbers, first, operands[1], uses, groups)
        return [_BLANK] * (len(shape) - len(made)) + made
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
        return [*each[: params["axis"]], _stacked(operands), *each[params["axis"] :]]
    if name == "concatenate" and shape[params["dimension"]] == len(operands):
        each, place = _joined(operands, shape), params["dimension"]
        return [*each[:place], each[place] or _stacked(operands), *each[place + 1 :]]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return first.besides(params["axes"])
    if name == "unstack":
        axes: Sequence[Axis] = first.besides([params["axis"]])
    else:
        axes = _joined(operands[::2] if name.startswith("scatter") else operands, shape)
    if name in ("unstack", "slice", "dynamic_slice", "split") and not first.is_data:
        uses.indexed |= sources(*first.axes) - sources(*axes)
    return axes


def _entries_taken(equation: Any, first: Value, result: int) -> set[int]:
    """Of the axes of `first` that come from the data, and of which this result has one entry."""
    name, params = equation.primitive.name, equation.params
    if name in ("unstack", "split"):
        is_single = name == "unstack" or params["sizes"][result] == 1
        taken = {params["axis"]: result} if is_single else {}
    elif name in ("slice", "dynamic_slice"):
        starts = params.get("start_indices", [ANY_ENTRY] * len(first.shape))
        taken = {i: starts[i] for i, size in enumerate(_shape(equation.outvars[0])) if size == 1}
    else:
        taken = {}
    return {
        int(at) for i, at in taken.items() if first.axes[i] and not is_of_weights(first.axes[i])
    }


def _result(equation: Any, operands: Sequence[Value], result: int, uses: Uses) -> Value:
    name, shape = equation.primitive.name, _shape(equation.outvars[result])
    value = _made_from(operands, shape, _axes_of(equation, operands, shape, uses))
    if not value.is_data:
        return value
    if name in _PRODUCTS:
        return dataclasses.replace(value, is_chosen=False)
    if name == "gather" and not operands[0].is_data:
        rows = value.at(equation.params["dimension_numbers"].offset_dims)
        return dataclasses.replace(value, is_chosen=sum(map(bool, rows)) > 1)
    if name in ("stack", "concatenate") and STEP in sources(*value.axes):
        return dataclasses.replace(value, entries=frozenset())  # they are an axis again
    taken = _entries_taken(equation, operands[0], result)
    return dataclasses.replace(value, entries=value.entries | taken)


def _entered(equation: Any, body: Any, operands: Sequence[Value], uses: Uses) -> list[Value]:
    """The results of an inner jaxpr. A `scan` takes a first axis off, and puts one on."""
    jaxpr, turns = equations.opened(body), set[Source]()

    def fitted(value: Value, var: Any, first: Iterable[Source] = ()) -> Value:
        shape = _shape(var)
        if len(shape) > len(value.shape):
            return _made_from([value], shape, (_whole(first, shape[0]), *value.axes))
        extra = len(value.shape) - len(shape)
        axes = _resized(value.axes[extra:], value.shape[extra:], shape)
        return _made_from([value], shape, axes)

    given = operands[len(operands) - len(jaxpr.invars) :]
    arguments = [fitted(value, var) for value, var in zip(given, jaxpr.invars, strict=True)]
    scanned = [x for x, own in zip(given, arguments, strict=True) if len(x.shape) > len(own.shape)]
    for value in scanned:
        turns |= sources(value.axes[0])
        if not value.is_data:
            uses.indexed |= sources(value.axes[0])
    if equation.primitive.name in equations.LOOPS:
        # What is carried may start as zeros, and shows what it is only after a turn.
        pairs = zip(_follow(body, arguments, Uses()), equation.outvars, strict=True)
        carried = [value for value, var in pairs if len(value.shape) == len(_shape(var))]
        for place, value in enumerate(carried, len(arguments) - len(scanned) - len(carried)):
            arguments[place] = _either([arguments[place], value])
    results = zip(_follow(body, arguments, uses), equation.outvars, strict=True)
    return [fitted(value, var, turns) for value, var in results]


def _either(values: Sequence[Value]) -> Value:
    shape = values[0].shape
    return _made_from(values, shape, _joined(values, shape))


def _follow(program: Any, arguments: Sequence[Value], uses: Uses) -> list[Value]:
    def step(equation: Any, operands: Sequence[Value]) -> list[Value]:
        if equation.primitive.name not in equations.WITH_BODIES:
            return [_result(equation, operands, i, uses) for i in range(len(equation.outvars))]
        ways = [_entered(equation, body, operands, uses) for body in equations.bodies_of(equation)]
        return [_either(results) for results in zip(*ways, strict=True)]

    return equations.run(program, arguments, step, constant=lambda x: _blank(np.shape(x)))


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
            is_data=kind == "input",
            weights=frozenset([leaf] if kind == "weight" else []),
        )
        for (kind, leaf), shape in zip(leaves, map(_shape, program.jaxpr.invars), strict=True)
    ]
    uses = Uses()
    return jax.tree.unflatten(jax.tree.structure(shapes), _follow(program, arguments, uses)), uses
