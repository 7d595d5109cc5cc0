"""How a model lays out its arrays: which axis is which, in its hidden states and in its weights.

Signals read a state in float32, with examples first and features last, and a weight as matrices.

An axis is never known by its length, since the number of layers or of channels may equal that of
the examples or of the positions. The axis of examples is the one that grows when the batch does.
Positions come from an axis of the inputs, and features from an axis of the weights.
"""

import collections
import dataclasses
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.batches.layout import Batch
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.tracing.axes import (
    ANY_ENTRY,
    DEPTH,
    GRID,
    Axis,
    Source,
    Uses,
    Value,
    follow_axes,
    is_of_weights,
    sources,
)
from trace_jax.tracing.precision import in_float32, uses_half_precision

_WIDENED = (
    "The model computes in half precision. It is measured in float32, so its own rounding is in "
    "none of these values."
)
_VECTORS = ("bias", "scale")  # these may have several axes, one for the heads


class _Order(NamedTuple):
    """A state's axes as stacked layers, examples, any positions, and features."""

    axes: tuple[int, ...]
    layers: int = 0  # how many are of stacked layers
    is_merged: bool = False  # examples and positions share the first axis

    @property
    def is_plain(self) -> bool:
        return self == _Order(tuple(range(len(self.axes))))


def _places(axis: Axis) -> frozenset[Source]:
    """Its sources in the data."""
    return frozenset(x for x in sources(axis) if x.kind == "input" or x == GRID)


class _Evidence(NamedTuple):
    """What is known of the inputs' axes."""

    summed: frozenset[frozenset[Source]]  # the `_places` of each axis that weights sum over
    channels: frozenset[Source]  # the last axes of inputs of floats, where weights sum over them
    sequences: Mapping[Source, int]  # the length of each axis that could be one of time
    mixed: frozenset[Source]  # the axes of weights that take such an axis's place, as in a mixer
    positions: frozenset[Source]
    length: int  # of the positions that have a target or a mask, or else 0

    def leaning(self, axis: Axis) -> int:
        """1 for features, -1 for positions, and 0 for an axis that is like both or neither."""
        places = _places(axis)
        weighted = places in self.summed or any(x.kind == "weight" for x in sources(axis))
        is_place = bool(places - self.channels)
        if weighted == is_place:
            return 0
        return 1 if weighted else -1


def _evidence(uses: Uses, inputs: Any, length: int) -> _Evidence:
    def is_one_thing(axis: Axis) -> bool:
        """Positions that are flattened together with features tell nothing."""
        whole = 1, max(high for _, _, high in axis)
        return all((low, high) == whole for x, low, high in axis if x.kind == "weight")

    met = [
        (_places(axis), product.kept)
        for product in uses.products
        for axis in product.meets
        if (product.summed or product.kept) and _places(axis) and is_one_thing(axis)
    ]
    summed = frozenset(places for places, _ in met)
    leaves = trees.named_leaves(inputs).items()
    floats = {leaf for leaf, x in leaves if x.dtype.kind not in "biu"}
    positions = {Source("input", leaf, 1) for leaf, x in leaves if x.shape[1:2] == (length,)}
    last = {Source("input", leaf, x.ndim - 1) for leaf, x in leaves if leaf in floats}
    sequences = {
        Source("input", leaf, 1): x.shape[1]
        for leaf, x in leaves
        if x.ndim >= (3 if leaf in floats else 2)  # the last axis of floats has features
    }
    channels = frozenset(x for x in last - positions if frozenset([x]) in summed)
    mixed = frozenset(x for places, kept in met if places <= sequences.keys() for x in kept)
    return _Evidence(summed, channels, sequences, mixed, frozenset(positions), length)


def resized(tree: Any, examples: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((examples, *x.shape[1:]), x.dtype), tree)


def _measuring(model: Model) -> Any:
    def apply(variables: Variables, inputs: Any) -> Any:
        outputs, hidden = model.apply(variables, inputs, None)
        return outputs, OrderedDict(hidden)

    return apply


def _features(state: Value, axes: Sequence[int], evidence: _Evidence) -> int | None:
    """Which of `axes` holds them. The last, unless another is surely the one, or may be."""
    leanings = {axis: evidence.leaning(state.axes[axis]) for axis in axes if state.shape[axis] > 1}
    last, most = axes[-1], max(leanings.values(), default=-1)
    if len(axes) == 1 or (most < 0 and last not in leanings):
        return last
    likeliest = [axis for axis, leaning in leanings.items() if leaning == most >= 0]
    if last in likeliest:
        return last
    # An image's sides may take something from the weights too, as in a pixel shuffle.
    sides = [axis for axis in axes if GRID in sources(state.axes[axis])]
    is_place = leanings.get(last, -1) < 0 or (last in sides and len(sides) > 1 and most > 0)
    return likeliest[0] if len(likeliest) == 1 and is_place else None


def _is_depth(state: Value, axis: int, evidence: _Evidence) -> bool | None:
    """Whether an axis before the examples holds layers, and not time. None if it may be either."""
    alike = {x for x, length in evidence.sequences.items() if length == state.shape[axis]}
    if found := sources(state.axes[axis]):
        return is_of_weights(state.axes[axis]) and not (alike and found <= evidence.mixed)
    # A loop that only counts its turns leaves no source.
    if not alike or alike & sources(*state.axes) or state.shape[axis] == 1:
        return True
    if ANY_ENTRY in state.entries or len(state.entries) == state.shape[axis]:
        return False
    return True if len(state.shape) > 3 else None


def _positions(state: Value, examples: int, evidence: _Evidence) -> int | None:
    """The axis that has one entry for each of the inputs' positions."""
    others = [axis for axis in range(len(state.shape)) if axis != examples]
    fitting = [axis for axis in others if state.shape[axis] == evidence.length]
    fitting = [axis for axis in fitting if sources(state.axes[axis]) != {DEPTH}]
    followed = [axis for axis in others if sources(state.axes[axis]) & evidence.positions]
    if followed:
        return next((axis for axis in followed if axis in fitting), None)
    # The trail is lost where positions are handled one by one, and stacked again.
    usual = [
        axis for axis in (examples + 1, examples - 1) if axis in fitting and axis != others[-1]
    ]
    last = evidence.leaning(state.axes[-1])
    return next((axis for axis in usual if evidence.leaning(state.axes[axis]) <= last), None)


def _order(
    name: str, state: Value, grown: tuple[int, ...], real: tuple[int, ...], evidence: _Evidence
) -> _Order:
    """`real` is (examples,) or (examples, positions). `grown` is the shape for one more example."""
    shape = state.shape
    about = f"The hidden state {name!r} has shape {shape} for a batch of shape {real}"
    unlike = (
        f"{about}. It needs that batch's axes and then its features; choose another, or reshape it."
    )
    require(len(grown) == len(shape) and np.count_nonzero(np.subtract(grown, shape)) == 1, unlike)
    examples = int(np.flatnonzero(np.subtract(grown, shape))[0])
    if len(real) == len(shape) == 2 and examples == 0 and shape[0] == math.prod(real):
        # The positions of one example must lie together.
        require(all(low == 1 for x, low, _ in state.axes[0] if x in evidence.positions), unlike)
        return _Order((0, 1), is_merged=True)
    require(shape[examples] == real[0] and examples < len(shape) - 1, unlike)
    front = [examples]
    if evidence.length and len(shape) > 2:
        position = _positions(state, examples, evidence)
        front += [] if position is None else [position]
    require(len(front) >= len(real), unlike)
    # A recurrent cell is scanned over positions, as stacked layers are over depth.
    before = {a: _is_depth(state, a, evidence) for a in range(examples) if a not in front}
    require(
        None not in before.values(),
        f"{about}, and the way it is computed does not show whether its first axis has layers or "
        "positions. Return each layer as a state of its own, or put the examples before the "
        "positions.",
    )
    layers = [axis for axis, is_depth in before.items() if is_depth]
    rest = [axis for axis in range(len(shape)) if axis not in (*layers, *front)]
    require(rest and rest[-1] > examples, unlike)
    features = _features(state, rest, evidence)
    require(
        features is not None,
        f"{about}, and the way it is computed does not show which axis has its features. Choose "
        "another state, or reshape this one to [examples, features].",
    )
    between = [axis for axis in rest if axis != features]
    require(
        len(front) > 1 or not any(sources(state.axes[a]) & evidence.positions for a in between),
        f"{about}. It lacks the mask's {evidence.length} positions, so its padding cannot be left "
        "out. Choose another state, or pool this one over its real positions.",
    )
    return _Order((*layers, *front, *between, features or 0), len(layers))


def _arranged(
    hidden: Mapping[str, jax.Array], orders: Mapping[str, _Order], examples: int
) -> OrderedDict[str, jax.Array]:
    """Layers that are stacked, as by a `scan`, become `name/0`, `name/1` and so on."""
    states: OrderedDict[str, jax.Array] = OrderedDict()
    for name, order in orders.items():
        state = jnp.transpose(hidden[name], order.axes)
        if order.is_merged:
            state = state.reshape(examples, -1, state.shape[-1])
        for index in np.ndindex(state.shape[: order.layers]):
            states["/".join([name, *map(str, index)])] = state[index] if index else state
    return states


def for_measuring(
    model: Model, variables: Variables, batch: Batch, padded_to: int = 0
) -> tuple[Model, list[str]]:
    """The model itself if it needs no change, and any caveat. Its training is never changed.

    `padded_to` is the length of examples that have padding and one target each.
    """
    apply, real = _measuring(model), batch.real.shape
    (_, hidden), uses = follow_axes(apply, variables, batch.inputs)
    _, grown = jax.eval_shape(apply, variables, resized(batch.inputs, real[0] + 1))
    evidence = _evidence(uses, batch.inputs, real[1] if len(real) == 2 else padded_to)
    orders = {n: _order(n, state, grown[n].shape, real, evidence) for n, state in hidden.items()}
    narrow = uses_half_precision(apply, variables, batch.inputs)
    if not narrow and all(order.is_plain for order in orders.values()):
        return model, []

    def changed(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        if key is not None:
            return model.apply(variables, inputs, key)
        outputs, states = (in_float32(apply) if narrow else apply)(variables, inputs)
        return outputs, _arranged(states, orders, len(jax.tree.leaves(inputs)[0]))

    return dataclasses.replace(model, apply=changed), [_WIDENED] if narrow else []


class Kernel(NamedTuple):
    """An array's axes. It holds a matrix for each index of those that are on neither side."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


NO_MATRIX = Kernel((), ())


def _by_leaf(found: Iterable[Source]) -> dict[str, set[int]]:
    axes = collections.defaultdict(set)
    for source in found:
        if source.kind == "weight":
            axes[source.leaf].add(source.axis)
    return axes


def kernels_of(model: Model, like: Variables, inputs: Any) -> dict[str, Kernel | None]:
    """By leaf of the parameters. None where no use tells its sides, or two uses disagree."""
    _, uses = follow_axes(lambda variables, x: model.apply(variables, x, None)[0], like, inputs)
    seen, indexed = collections.defaultdict(set), _by_leaf(uses.indexed)
    one_sided = collections.defaultdict(list)
    for product in uses.products:
        summed, kept, shared = map(_by_leaf, (product.summed, product.kept, product.shared))
        both = summed.keys() & kept.keys()
        for leaf in summed.keys() ^ kept.keys():
            one_sided[leaf].append(summed[leaf] | kept[leaf] | shared[leaf])
        for leaf in both:
            if not summed[leaf] & kept[leaf] and not shared[leaf] & (summed[leaf] | kept[leaf]):
                # A matrix has the singular values of its transpose, as which it may be used too.
                sides = sorted(tuple(sorted(side[leaf])) for side in (summed, kept))
                seen[leaf].add(Kernel(*sides))

    def kernel(leaf: str, shape: tuple[int, ...]) -> Kernel | None:
        if len(seen[leaf]) == 1:
            return next(iter(seen[leaf]))
        own = [axis for axis, size in enumerate(shape) if size > 1 and axis not in indexed[leaf]]
        # An axis of length 1 has no source, so a product with one output shows only its inputs.
        is_vector = 1 in shape and any(side.issuperset(own) for side in one_sided[leaf])
        is_vector |= trees.name_parts(leaf)[-1].endswith(_VECTORS)
        if len(own) < 2 or (is_vector and not seen[leaf]):
            return NO_MATRIX
        return Kernel((own[0],), (own[1],)) if len(own) == 2 else None

    leaves = trees.named_leaves({"params": like["params"]})
    names = trees.named_leaves(like["params"])
    return {
        name: kernel(leaf, np.shape(leaves[leaf])) for name, leaf in zip(names, leaves, strict=True)
    }


def matrices_of(array: np.ndarray, kernel: Kernel) -> np.ndarray:
    """[count, rows, columns], of the array or of a slice that keeps its axes. Vectors give none."""
    rows, columns = (math.prod(array.shape[axis] for axis in side) for side in kernel)
    if min(rows, columns) < 2:
        return np.zeros((0, 1, 1))
    sides = [*kernel.rows, *kernel.columns]
    return np.moveaxis(array, sides, range(-len(sides), 0)).reshape(-1, rows, columns)
