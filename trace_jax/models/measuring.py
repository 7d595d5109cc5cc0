"""A model as the signals read it: in float32, with the examples first in every hidden state.

An axis is never known by its length, since the number of layers may equal that of the examples. The
axis of examples is the one that grows when the batch does.
"""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.batches.packing import Batch
from trace_jax.errors import require
from trace_jax.models.model import Model, Variables
from trace_jax.tracing.precision import in_float32, uses_half_precision

_WIDENED = (
    "The model computes in half precision. It is measured in float32, so its own rounding is in "
    "none of these values."
)


class _Axes(NamedTuple):
    """Where a hidden state has its examples, and what comes before them."""

    examples: int = 0
    kind: str = "layers"  # or `positions`, or `merged` for examples and positions in one axis


def resized(tree: Any, examples: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((examples, *x.shape[1:]), x.dtype), tree)


def _measuring(model: Model) -> Any:
    def apply(variables: Variables, inputs: Any) -> Any:
        outputs, hidden = model.apply(variables, inputs, None)
        return outputs, OrderedDict(hidden)

    return apply


def _axes(
    name: str, shape: tuple[int, ...], grown: tuple[int, ...], real: tuple[int, ...]
) -> _Axes:
    """`real` is (examples,) or (examples, positions). `grown` is for one more example."""
    growth = np.subtract(grown, shape) if len(grown) == len(shape) else np.zeros(0)
    places, found = np.flatnonzero(growth).tolist(), None
    if len(places) == 1:
        (axis,) = places
        if shape[axis : axis + len(real)] == real and len(shape) > axis + len(real):
            found = _Axes(axis)
        elif axis == 1 and shape[1::-1] == real and len(shape) > 2:
            found = _Axes(axis, "positions")
        elif axis == 0 and len(real) == len(shape) == 2 and shape[0] == math.prod(real):
            found = _Axes(axis, "merged")
    require(
        found,
        f"The hidden state {name!r} has shape {shape} for a batch of shape {real}. It needs the "
        "axes of that batch and then its features; choose another, or reshape it.",
    )
    return found or _Axes()


def _arranged(
    hidden: Mapping[str, jax.Array], axes: Mapping[str, _Axes], examples: int
) -> OrderedDict[str, jax.Array]:
    """Layers that are stacked, as by a `scan`, become `name/0`, `name/1` and so on."""
    states: OrderedDict[str, jax.Array] = OrderedDict()
    for name, state in hidden.items():
        if axes[name].kind == "positions":
            states[name] = jnp.swapaxes(state, 0, 1)
        elif axes[name].kind == "merged":
            states[name] = state.reshape(examples, -1, state.shape[-1])
        else:
            for index in np.ndindex(state.shape[: axes[name].examples]):
                states["/".join([name, *map(str, index)])] = state[index] if index else state
    return states


def _sequence_lengths(inputs: Any, params: Any) -> set[int]:
    """Of the inputs that are sequences, less any that could be a number of stacked layers."""
    sequences = (
        x for x in jax.tree.leaves(inputs) if x.ndim > 2 or (x.ndim == 2 and x.dtype.kind in "biu")
    )
    # Stacking adds an axis to a layer's matrices.
    stacks = {leaf.shape[0] for leaf in jax.tree.leaves(params) if jnp.ndim(leaf) > 2}
    return {x.shape[1] for x in sequences} - stacks


def for_measuring(model: Model, variables: Variables, batch: Batch) -> tuple[Model, list[str]]:
    """The model itself if it needs no change, and any caveat. Its training is never changed."""
    apply, real = _measuring(model), batch.real.shape
    hidden, grown = (
        jax.eval_shape(apply, variables, resized(batch.inputs, size))[1]
        for size in (real[0], real[0] + 1)
    )
    axes = {name: _axes(name, hidden[name].shape, grown[name].shape, real) for name in hidden}
    # A recurrent cell is scanned over positions, as stacked layers are over depth.
    lengths = _sequence_lengths(batch.inputs, variables["params"])
    for name, state in hidden.items():
        if (
            len(real) == 1
            and axes[name] == _Axes(1)
            and state.shape[0] in lengths
            and state.ndim == 3
        ):
            axes[name] = _Axes(1, "positions")
    narrow = uses_half_precision(apply, variables, batch.inputs)
    if not narrow and set(axes.values()) <= {_Axes()}:
        return model, []

    def changed(variables: Variables, inputs: Any, key: jax.Array | None = None) -> Any:
        if key is not None:
            return model.apply(variables, inputs, key)
        outputs, states = (in_float32(apply) if narrow else apply)(variables, inputs)
        return outputs, _arranged(states, axes, len(jax.tree.leaves(inputs)[0]))

    return dataclasses.replace(model, apply=changed), [_WIDENED] * narrow
