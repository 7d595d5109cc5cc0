"""Where a built-in model's weights are in PyTorch's state dict, and the way there and back."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.optimisers import agreement, is_misplaced
from trace_jax.models.decoder import Decoder, Holds
from trace_jax.models.encoder import Encoder
from trace_jax.models.experts import with_joined_experts
from trace_jax.models.model import StateDict, Variables
from trace_jax.models.parts import Shape, slice_named

# Masks, rotary rates and positions, which older versions of transformers saved.
BUFFERS = r".*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq|.*embeddings\.position_ids"


class Piece(NamedTuple):
    """One of our leaves, or the entry of its leading axes that one tensor holds."""

    leaf: str
    leaf_shape: Shape
    entry: tuple[int | slice, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.leaf_shape[len(self.entry) :]


class Tensor(NamedTuple):
    """One of PyTorch's. In each of its `rows`, a like share of each of its pieces is joined."""

    name: str
    shape: Shape
    pieces: Sequence[Piece]
    rows: int = 1
    transposed: bool = False

    def taken(self, leaves: Mapping[str, Any]) -> Any:
        """From our parameters by path, which are NumPy's arrays or JAX's."""
        parts = [leaves[x.leaf][x.entry].reshape(self.rows, -1) for x in self.pieces]
        joined = parts[0].__array_namespace__().concatenate(parts, axis=1)
        if self.transposed and len(self.shape) > 1:
            return joined.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        return joined.reshape(self.shape)

    def split(self, array: Any, width: Shape = ()) -> list[tuple[Piece, Any]]:
        """The other way. One of LoRA's factors has its rank as a `width`, in place of D."""
        array = array.mT if self.transposed and array.ndim > 1 else array
        shapes = [(*x.shape[:-1], *width) if width else x.shape for x in self.pieces]
        ends = np.cumsum([math.prod(shape) // self.rows for shape in shapes])
        parts = array.__array_namespace__().split(array.reshape(self.rows, -1), ends[:-1], axis=1)
        return [(x, part.reshape(y)) for x, part, y in zip(self.pieces, parts, shapes, strict=True)]


def _layer_tensors(arch: Decoder, layer: int, module: str, holds: Holds) -> Iterator[Tensor]:
    ours = [(x.leaf, arch.shapes(x.leaf), x.selection) for x in map(slice_named, holds.modules)]
    for leaf in ours[0][1]:
        pieces = [
            Piece(f"layers/{path}/{leaf}", (arch.layers, *shapes[leaf]), (layer, *index))
            for path, shapes, index in ours
        ]
        size = sum(math.prod(piece.shape) for piece in pieces)
        shape = (size // arch.width, arch.width) if leaf == "kernel" else (size,)
        yield Tensor(
            f"{arch.names.body}.{arch.names.layers}.{layer}.{module}.{_their_leaf(leaf)}",
            shape[::-1] if holds.transposed else shape,
            pieces,
            arch.attention.key_heads if holds.interleaved else 1,
            holds.transposed,
        )


def _their_leaf(leaf: str) -> str:
    return "bias" if leaf == "bias" else "weight"


def whole_tensor(name: str, leaf: str, shape: Shape) -> Tensor:
    return Tensor(name, shape, [Piece(leaf, shape)])


def _outer_tensors(arch: Decoder) -> tuple[list[Tensor], list[Tensor]]:
    """Those before the layers, and those after."""
    if isinstance(arch, Encoder):
        before, after = (
            [whole_tensor(name, leaf, arch.outer_shape(leaf)) for name, leaf in side.items()]
            for side in (arch.outside.before, arch.outside.after)
        )
        return before, after
    names, table = arch.names, (arch.vocabulary, arch.width)
    before = [whole_tensor(f"{names.body}.{names.embedding}.weight", "embedding/tokens", table)]
    if names.positions:
        name, positions = f"{names.body}.{names.positions}.weight", (arch.context, arch.width)
        before.append(whole_tensor(name, "embedding/positions", positions))
    after = [
        whole_tensor(
            f"{names.body}.{names.final_norm}.{_their_leaf(leaf)}", f"final_norm/{leaf}", shape
        )
        for leaf, shape in arch.shapes("final_norm").items()
    ]
    if not arch.tied:
        after.append(whole_tensor(f"{names.head}.weight", "head", table))
    return before, after


def tensors_of(arch: Decoder) -> Iterator[Tensor]:
    """In the order of PyTorch's `named_parameters`."""
    before, after = _outer_tensors(arch)
    yield from before
    for layer in range(arch.layers):
        for module, holds in arch.names.modules.items():
            yield from _layer_tensors(arch, layer, module, holds)
    yield from after


def _shapes(arch: Decoder) -> dict[str, Shape]:
    return {piece.leaf: piece.leaf_shape for tensor in tensors_of(arch) for piece in tensor.pieces}


def _as_variables(leaves: Mapping[str, object]) -> Variables:
    return {"params": trees.nested({tuple(name.split("/")): x for name, x in leaves.items()})}


def fresh_variables(arch: Decoder, key: jax.Array) -> Variables:
    shapes = _shapes(arch)
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    return _as_variables({leaf: arch.drawn(leaf, shapes[leaf], keys[leaf]) for leaf in shapes})


def _aligned_empty(shape: Shape) -> np.ndarray:
    """On a CPU, JAX uses an array in place if it starts at a multiple of 64 bytes."""
    room = np.empty(np.prod(shape) + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


def _assembled(arch: Decoder, saved: Mapping[str, np.ndarray]) -> Variables:
    leaves = {name: _aligned_empty(shape) for name, shape in _shapes(arch).items()}
    for tensor in tensors_of(arch):
        for piece, part in tensor.split(saved[tensor.name]):
            leaves[piece.leaf][piece.entry] = part
    return _as_variables(leaves)


def _taken_apart(arch: Decoder, variables: Variables) -> dict[str, np.ndarray]:
    leaves = trees.named_leaves(jax.device_get(variables["params"]))
    return {tensor.name: tensor.taken(leaves) for tensor in tensors_of(arch)}


def _has_mixed_layers(arch: Decoder, variables: Variables, gradient: Variables) -> bool:
    """Whether some layer's weights fit another layer's gradient far better than their own.

    Doubling a value's feature and halving the output weights that read it changes no loss. So for
    each feature, the weights times their gradient have one sum on both sides, as they do for each
    gated unit. An average of recent gradients nearly keeps that balance, and another layer's does
    not.
    """
    weights, slopes = (tree["params"]["layers"] for tree in (variables, gradient))

    def sums(block: str, name: str) -> np.ndarray:
        """[layer of the weights, layer of the gradient, the kernel's other axes but D]."""
        own, slope = weights[block][name], slopes[block][name]
        found = np.einsum("a...d,b...d->ab...", own["kernel"], slope["kernel"]).astype(float)
        is_read = "bias" in own and name in ("value", "up")
        return found + own["bias"][:, None] * slope["bias"] if is_read else found

    def scores(read: np.ndarray, written: np.ndarray) -> np.ndarray:
        return agreement(*(x.reshape(arch.layers, arch.layers, -1) for x in (read, written)))

    values = sums("attention", "value")
    outputs = (
        sums("attention", "out").reshape(*values.shape[:3], -1, arch.attention.head_width).sum(3)
    )
    found = [scores(values, outputs)]
    if "gate" in weights["feed_forward"]:
        found.append(scores(sums("feed_forward", "up"), sums("feed_forward", "down")))
    return is_misplaced(found)


def old_spellings(names: Iterable[str]) -> dict[str, str]:
    """Checkpoints that came from TensorFlow call a norm's scale gamma, and its bias beta."""
    return {
        name.removesuffix(new) + old: name
        for name in names
        for new, old in (("weight", "gamma"), ("bias", "beta"))
        if name.endswith(f"LayerNorm.{new}")
    }


def state_dict_of(arch: Decoder, check_config: Callable[[Any, str], None]) -> StateDict:
    names, parameters = arch.names, {tensor.name: tensor.shape for tensor in tensors_of(arch)}
    if isinstance(arch, Encoder):
        aliases = {**arch.outside.aliases, **old_spellings(parameters)}
        ignored = f"{BUFFERS}|{arch.outside.unread}"
    else:
        head = f"{names.body}.{names.embedding}" if arch.tied else names.head
        aliases = {f"{name}.weight": f"{head}.weight" for name in {names.head, "lm_head"} - {head}}
        ignored = BUFFERS
    shapes = {name: jax.ShapeDtypeStruct(x, np.float32) for name, x in _shapes(arch).items()}
    apart = StateDict(
        parameters=parameters,
        like=_as_variables(shapes),
        assemble=functools.partial(_assembled, arch),
        take_apart=functools.partial(_taken_apart, arch),
        aliases=aliases,
        body=names.body,
        ignored=ignored,
        check_config=check_config,
        has_mixed_layers=functools.partial(_has_mixed_layers, arch),
    )
    return with_joined_experts(apart)
