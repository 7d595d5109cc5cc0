"""A split: examples as arrays, with their ground truth. Shapes: N examples, T positions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trace_data.errors import DataError, require

MAX_SEQUENCE = 8192
IGNORED = -100  # the label that PyTorch leaves out of a loss
Link = tuple[np.ndarray, np.ndarray]
GROUPS = ("annotations", "target_annotations", "candidates")  # the fields that map names to ids


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Examples with a prediction at each position (weights [N, T]) or one each (weights [N]).

    N counts the examples and T the positions, of which there may be 8,192. Inputs and targets of 64
    bits are narrowed to 32, as JAX will hold them.

    Attributes:
        inputs: [N, T] token ids, [N, T, F] feature ids, or any [N, ...] that the model reads, or
            a dict or a tuple of such arrays.
        targets: What the model's criterion compares with its outputs. Its shape starts with that
            of `weights`.
        weights: Each prediction's weight in the loss; one with weight 0 is not scored. By default 1
            for each integer target, or for each example of other targets, and 0 for padding. A
            target of -100 always has weight 0. One with weight 0 may be anything, even NaN.
        annotations: For probes: by name, a label id for each input position, or -1 for none. Each
            is shaped like `weights`, and `Task.labels` names the ids.
        target_annotations: The same for each target, to break accuracy down by. Targets that
            are the next inputs have those inputs' `annotations` by default.
        candidates: By name, a set of classes for each scored prediction: [S, K], with the rows in
            the order of `targets[weights > 0]` and padded with -1. An `Event` is defined on them.
        lengths: [N], how many positions of each example are real, where the rest is padding. It is
            a short way to give `mask`, and is not kept.
        mask: [N, T], true for the real positions and false for padding, which may be on either
            side. By default it is the inputs' own `attention_mask`, if they are a dict with one.
            Where each position has a prediction, it is kept as `branches`.
        branches: Shaped like `weights`, for examples in which several continuations share a prefix,
            the trunk: 0 for the trunk, 1, 2, ... for the continuations, and -1 for padding. In
            `[0, 0, 1, 2, -1]`, the third and fourth tokens see the first two but not each other.
        exchangeable: (count, length): each example starts with `count` blocks of `length` tokens,
            whose order training shuffles afresh each time that it draws the example.
        logprobs: Each target's true log-probability, where a generator knows it.
        links: For the `heads` signal: by name, where each position ought to attend, as a pair of
            ids (wants [N, T], offers [N, T] or [N, T, F]) with -1 for none. A position is linked to
            those of its example that offer what it wants. It needs a prediction at each position.

    Raises:
        DataError: If the shapes disagree, a weight is negative or not finite, every weight is 0,
            or padding has a weight.

    Examples:
        >>> import numpy as np
        >>> from trace_data import Split
        >>> tokens = np.array([[1, 2, 3, 4], [5, 6, 7, 0]])
        >>> split = Split(tokens[:, :-1], tokens[:, 1:], lengths=np.array([3, 2]))
        >>> split.weights.tolist()
        [[1.0, 1.0, 1.0], [1.0, 1.0, 0.0]]
    """

    inputs: Any
    targets: np.ndarray
    weights: np.ndarray = None  # type: ignore[assignment]
    _: dataclasses.KW_ONLY
    annotations: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    target_annotations: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    candidates: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    lengths: dataclasses.InitVar[np.ndarray | None] = None
    branches: np.ndarray = None  # type: ignore[assignment]
    exchangeable: tuple[int, int] = (0, 0)
    logprobs: np.ndarray | None = None
    mask: np.ndarray | None = None
    links: Mapping[str, Link] = dataclasses.field(default_factory=dict)

    def __post_init__(self, lengths: np.ndarray | None) -> None:
        require(
            not isinstance(self.targets, Mapping),
            "Targets are one array. Stack several along a last axis, for the criterion to part.",
        )
        targets = _narrowed(self.targets)
        require(targets.ndim and len(targets), "A split needs at least one example.")
        inputs = _as_inputs(self.inputs, len(targets))
        weights, branches = self.weights, self.branches
        shape = targets.shape if targets.dtype.kind in "iu" else targets.shape[:1]
        shape = shape if weights is None else np.shape(weights)
        shapes = [array.shape for array in arrays_of(inputs)]
        require(
            len(shape) in (1, 2)
            and targets.shape[: len(shape)] == shape
            and any(found[: len(shape)] == shape for found in shapes)
            and all(found[:1] == shape[:1] for found in shapes),
            f"Inputs {', '.join(map(str, shapes))} and targets {targets.shape} must both start "
            f"with the weights' shape {shape}, which is [examples] or [examples, positions].",
        )
        mask = _mask_of(inputs, shape, self.mask, lengths if branches is None else None)
        if len(shape) == 2 and mask is not None:
            branches, mask = np.where(mask, 0 if branches is None else branches, -1), None
        branches = np.zeros(shape, np.int16) if branches is None else np.asarray(branches, np.int16)
        weights = np.asarray(branches >= 0 if weights is None else weights, np.float32)
        if targets.dtype.kind == "i" and targets.shape == shape:
            weights = np.where(targets == IGNORED, 0, weights)
        filled = {
            "inputs": inputs,
            "targets": targets,
            "weights": weights,
            "branches": branches,
            "mask": mask,
            "exchangeable": tuple(self.exchangeable),
            "links": {name: _link(name, pair) for name, pair in self.links.items()},
        }
        for group in GROUPS:
            filled[group] = {k: np.asarray(v, np.int32) for k, v in getattr(self, group).items()}
        for name, value in filled.items():
            object.__setattr__(self, name, value)
        self._check()

    def _check(self) -> None:
        shape = self.weights.shape
        require(
            len(shape) == 1 or shape[1] <= MAX_SEQUENCE,
            f"Sequences of {shape[-1]} positions are over the limit of {MAX_SEQUENCE}; "
            "shorten them.",
        )
        aligned = [*self.annotations.items(), *self.target_annotations.items()]
        for name, array in [*aligned, ("branches", self.branches)]:
            require(array.shape == shape, f"{name!r} has shape {array.shape}; give it {shape}.")
        require(
            np.isfinite(self.weights).all() and self.weights.min() >= 0 and self.weights.any(),
            "Weights must be finite and not negative, and at least one must be positive.",
        )
        require(not self.weights[self.branches < 0].any(), "Padding must have weight 0.")
        branches = self.branches.reshape(len(self), -1)
        require(
            not np.any((branches == 0) & (np.maximum.accumulate(branches, axis=1) > 0)),
            "In `branches`, the trunk (0) must come before the continuations. To mark padding "
            "with zeros and real positions with ones, give `mask`.",
        )
        scored = np.count_nonzero(self.weights)
        for name, sets in self.candidates.items():
            require(
                sets.ndim == 2 and len(sets) == scored,
                f"Candidate set {name!r} has shape {sets.shape}; give a row for each of the "
                f"{scored} predictions that have a weight.",
            )

    def __len__(self) -> int:
        return len(self.targets)


def arrays_of(inputs: Any) -> list[np.ndarray]:
    """Of inputs that are one array, or a dict or a tuple of them, however nested."""
    if isinstance(inputs, Mapping):
        inputs = tuple(inputs[name] for name in sorted(inputs))
    if isinstance(inputs, tuple):
        return [array for part in inputs for array in arrays_of(part)]
    return [inputs]


def _as_inputs(inputs: Any, examples: int) -> Any:
    """A tuple with an entry for each example, as `zip` makes, is one array."""
    if isinstance(inputs, Mapping):
        require(all(isinstance(name, str) for name in inputs), "Name the inputs with strings.")
        return {name: _as_inputs(inputs[name], examples) for name in sorted(inputs)}
    if isinstance(inputs, tuple) and (
        len(inputs) != examples or len({getattr(part, "shape", ()) for part in inputs}) > 1
    ):
        parts = [_as_inputs(part, examples) for part in inputs]
        return type(inputs)(*parts) if hasattr(inputs, "_fields") else tuple(parts)
    return _narrowed(inputs)


def _narrowed(array: Any) -> np.ndarray:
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


def _mask_of(inputs: Any, shape: tuple[int, ...], mask: Any, lengths: Any) -> np.ndarray | None:
    """[N, T], from whichever way it was given. `shape` is that of the weights."""
    grids = {array.shape[:2] for array in arrays_of(inputs) if array.ndim > 1}
    grids = {shape} if len(shape) == 2 else grids
    if lengths is not None:
        require(mask is None, "Give `lengths` or `mask`, not both.")
        require(
            len(grids) == 1 and np.shape(lengths) == shape[:1] and np.min(lengths) >= 1,
            "lengths needs inputs with one number of positions, and one positive number for each "
            "example.",
        )
        return np.arange(grids.pop()[1]) < np.asarray(lengths)[:, None]
    if mask is None:
        mask = _own_mask(inputs)
        return mask.astype(bool) if mask is not None and mask.shape in grids else None
    require(
        np.shape(mask) in grids and np.isin(mask, (0, 1)).all(),
        f"mask has shape {np.shape(mask)}. Give it the inputs' [examples, positions], with 1 for a "
        "real position and 0 for padding.",
    )
    return np.asarray(mask, bool)


def _own_mask(inputs: Any) -> np.ndarray | None:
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


def _link(name: str, pair: Any) -> Link:
    """`heads` holds it against the split, which a program may cut and leave its links."""
    ids = [np.asarray(part) for part in pair] if isinstance(pair, tuple | list) else []
    require(
        len(ids) == 2
        and ids[0].shape == ids[1].shape[:2]
        and all(part.dtype.kind in "iu" and part.ndim in (2, 3) for part in ids),
        f"The link {name!r} must be a pair of integer arrays, (wants, offers), that both start "
        "with [examples, positions].",
    )
    return ids[0].astype(np.int32), ids[1].astype(np.int32).reshape(*ids[0].shape, -1)


def mapped(function: Callable[..., Any], *inputs: Any) -> Any:
    """`function` of each array of inputs that are one array, or a dict or a tuple of them."""
    first = inputs[0]
    if isinstance(first, Mapping):
        return {name: mapped(function, *(x[name] for x in inputs)) for name in first}
    if isinstance(first, tuple):
        parts = [mapped(function, *part) for part in zip(*inputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(*inputs)


def real_positions(split: Split) -> np.ndarray:
    """[N, T], or [N] where an example has no positions that are marked."""
    return split.branches >= 0 if split.mask is None else split.mask


def joined_rows(parts: Sequence[tuple[Split, np.ndarray]], *, trim: bool) -> Split:
    """The given rows of several splits as one, with only what a model reads and is scored on.

    With `trim`, they may differ in their number of positions, and get as many as the longest needs.
    """
    width = max(int(extents(split)[rows].max()) for split, rows in parts) if trim else 0

    def joined(arrays: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
        pieces = []
        for array, (split, rows) in zip(arrays, parts, strict=True):
            piece, real = array[rows], real_positions(split)
            if trim and real.ndim == 2 and array.shape[:2] == real.shape:
                piece = piece[:, :width]
                room = [(0, 0), (0, width - piece.shape[1]), *[(0, 0)] * (piece.ndim - 2)]
                piece = np.pad(piece, room, constant_values=fill)
            pieces.append(piece)
        return np.concatenate(pieces)

    splits = [split for split, _ in parts]
    masks = [split.mask for split in splits if split.mask is not None]
    return Split(
        mapped(lambda *arrays: joined(arrays), *(split.inputs for split in splits)),
        joined([split.targets for split in splits]),
        joined([split.weights for split in splits]),
        branches=joined([split.branches for split in splits], -1),
        mask=joined(masks) if masks else None,
    )


def extents(split: Split) -> np.ndarray:
    """[N]: how many positions each example takes, up to its last real one."""
    real = real_positions(split).reshape(len(split), -1)
    return real.shape[1] - real[:, ::-1].argmax(1)
