"""A split's inputs: one array, or a dict or a tuple of them, each with a row for every example."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trace_data.errors import DataError, require


def narrowed(array: Any) -> np.ndarray:
    """In at most 32 bits, as JAX will hold it."""
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise DataError(
            "The examples differ in shape. Pad them to one length, and give `lengths` or `mask`. "
            "Several inputs go in a dict or a tuple, each with a row for every example."
        ) from error
    if array.dtype.name == "bfloat16":  # NumPy can neither compare nor save it
        return array.astype(np.float32)
    require(
        array.dtype.kind in "biuf", f"Arrays of {array.dtype} cannot be trained on; give numbers."
    )
    return array.astype(f"{array.dtype.kind}4") if array.dtype.itemsize > 4 else array


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {name: map_inputs(function, inputs[name]) for name in sorted(inputs)}
    if isinstance(inputs, tuple):
        return _like(inputs, [map_inputs(function, part) for part in inputs])
    return function(inputs)


def _like(original: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(original)(*parts) if hasattr(original, "_fields") else tuple(parts)


def arrays_of(inputs: Any) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    map_inputs(arrays.append, inputs)
    return arrays


def as_inputs(inputs: Any, examples: int) -> Any:
    """A tuple with an entry for each example, as `zip` makes, is one array."""
    if isinstance(inputs, Mapping):
        require(all(isinstance(name, str) for name in inputs), "Name the inputs with strings.")
        return {name: as_inputs(inputs[name], examples) for name in sorted(inputs)}
    if isinstance(inputs, tuple) and (
        len(inputs) != examples or len({getattr(part, "shape", ()) for part in inputs}) > 1
    ):
        return _like(inputs, [as_inputs(part, examples) for part in inputs])
    return narrowed(inputs)


def own_mask(inputs: Any) -> np.ndarray | None:
    """The `attention_mask` of a tokenizer's output. Beside a decoder's inputs, it is another's."""
    if not isinstance(inputs, Mapping) or any(name.startswith("decoder") for name in inputs):
        return None
    mask = inputs.get("attention_mask")
    if not isinstance(mask, np.ndarray) or mask.ndim < 2 or set(mask.shape[1:-1]) - {1}:
        return None
    mask = mask.reshape(len(mask), -1)
    if np.all((mask == 0) | (mask <= -1e4)):  # one that is added to the attention scores
        return mask == 0
    return mask if np.isin(mask, (0, 1)).all() else None
