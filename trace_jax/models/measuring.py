"""A model as the signals read it: in float32, with examples first and features last in each state.

An axis is never known by its length, since the number of layers or of channels may equal that of
the examples or of the positions. The axis of examples is the one that grows when the batch does.
Positions come from an axis of the inputs, and features from an axis of the weights.
"""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.batches.packing import Batch
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.tracing.axes import Axis, Source, Uses, Value, follow_axes, sources
from trace_jax.tracing.precision import in_float32, uses_half_precision

_WIDENED = (
    "The model computes in half precision. It is measured in float32, so its own rounding is in "
    "none of these values."
)


class _Order(NamedTuple):
    """A state's axes as stacked layers, examples, any positions, and features."""

    axes: tuple[int, ...]
    layers: int = 0  # how many are of stacked layers
    is_merged: bool = False  # examples and positions share the first axis

    @property
    def is_plain(self) -> bool:
        return self == _Order(tuple(range(len(self.axes))))


class _Evidence(NamedTuple):
    """What is known of the inputs' axes."""

    channels: frozenset[Source]  # those that weights sum over
    positions: frozenset[Source]
    length: int  # of the positions that have a target or a mask, or else 0

    def leaning(self, axis: Axis) -> int:
        """1 for features, -1 for positions, and 0 for an axis that is like both or neither."""
        found = sources(axis)
        weighted = any(source.kind == "weight" or source in self.channels for source in found)
        return weighted - any(source.kind != "weight" for source in found)


def _evidence(uses: Uses, inputs: Any, length: int) -> _Evidence:
    met = (sources(axis) for p in uses.products if p.summed or p.kept for axis in p.meets)
    alone = [found for found in met if len(found) == 1]  # a flattened image tells nothing
    leaves = trees.named_leaves(inputs).items()
    return _Evidence(
        frozenset(source for (source,) in alone if source.kind == "input"),
        frozenset(Source("input", leaf, 1) for leaf, x in leaves if x.shape[1:2] == (length,)),
        length,
    )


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
    return likeliest[0] if len(likeliest) == 1 and leanings.get(last, -1) < 0 else None


def _positions(state: Value, examples: int, evidence: _Evidence) -> int | None:
    """The axis that has one entry for each of the inputs' positions."""
    others = [axis for axis in range(len(state.shape)) if axis != examples]
    fitting = [axis for axis in others if state.shape[axis] == evidence.length]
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
    before = [axis for axis in range(examples) if axis not in front]
    layers = [a for a in before if all(x.kind == "weight" for x in sources(state.axes[a]))]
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

    return dataclasses.replace(model, apply=changed), [_WIDENED] * narrow
