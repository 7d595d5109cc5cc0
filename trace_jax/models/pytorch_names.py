"""Where a built-in model's weights are in PyTorch's state dict, and the way there and back."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.optimisers import is_misplaced
from trace_jax.models.decoder import Decoder, Holds
from trace_jax.models.encoder import Encoder
from trace_jax.models.experts import with_joined_experts
from trace_jax.models.model import StateDict, Variables
from trace_jax.models.parts import Shape, slice_named

# Masks, rotary rates and positions, which older versions of transformers saved.
BUFFERS = r".*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq|.*embeddings\.position_ids"


class _Piece(NamedTuple):
    """One of our leaves, or the entry of its leading axes that one tensor holds."""

    leaf: str
    leaf_shape: Shape
    entry: tuple[int | slice, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.leaf_shape[len(self.entry) :]


class _Tensor(NamedTuple):
    """One of PyTorch's. In each of its `rows`, a like share of each of its pieces is joined."""

    name: str
    shape: Shape
    pieces: Sequence[_Piece]
    rows: int = 1
    transposed: bool = False


def _layer_tensors(arch: Decoder, layer: int, module: str, holds: Holds) -> Iterator[_Tensor]:
    ours = [(x.leaf, arch.shapes(x.leaf), x.selection) for x in map(slice_named, holds.modules)]
    for leaf in ours[0][1]:
        pieces = [
            _Piece(f"layers/{path}/{leaf}", (arch.layers, *shapes[leaf]), (layer, *index))
            for path, shapes, index in ours
        ]
        size = sum(math.prod(piece.shape) for piece in pieces)
        shape = (size // arch.width, arch.width) if leaf == "kernel" else (size,)
        yield _Tensor(
            f"{arch.names.body}.{arch.names.layers}.{layer}.{module}.{_their_leaf(leaf)}",
            shape[::-1] if holds.transposed else shape,
            pieces,
            arch.attention.key_heads if holds.interleaved else 1,
            holds.transposed,
        )


def _their_leaf(leaf: str) -> str:
    return "bias" if leaf == "bias" else "weight"


def _whole(name: str, leaf: str, shape: Shape) -> _Tensor:
    return _Tensor(name, shape, [_Piece(leaf, shape)])


def _outer_tensors(arch: Decoder) -> tuple[list[_Tensor], list[_Tensor]]:
    """Those before the layers, and those after."""
    if isinstance(arch, Encoder):
        before, after = (
            [_whole(name, leaf, arch.outer_shape(leaf)) for name, leaf in side.items()]
            for side in (arch.outside.before, arch.outside.after)
        )
        return before, after
    names, table = arch.names, (arch.vocabulary, arch.width)
    before = [_whole(f"{names.body}.{names.embedding}.weight", "embedding/tokens", table)]
    if names.positions:
        name, positions = f"{names.body}.{names.positions}.weight", (arch.context, arch.width)
        before.append(_whole(name, "embedding/positions", positions))
    after = [
        _whole(f"{names.body}.{names.final_norm}.{_their_leaf(leaf)}", f"final_norm/{leaf}", shape)
        for leaf, shape in arch.shapes("final_norm").items()
    ]
    if not arch.tied:
        after.append(_whole(f"{names.head}.weight", "head", table))
    return before, after


def _tensors(arch: Decoder) -> Iterator[_Tensor]:
    """In the order of PyTorch's `named_parameters`."""
    before, after = _outer_tensors(arch)
    yield from before
    for layer in range(arch.layers):
        for module, holds in arch.names.modules.items():
            yield from _layer_tensors(arch, layer, module, holds)
    yield from after


def _shapes(arch: Decoder) -> dict[str, Shape]:
    return {piece.leaf: piece.leaf_shape for tensor in _tensors(arch) for piece in tensor.pieces}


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
    for tensor in _tensors(arch):
        array = saved[tensor.name].T if tensor.transposed else saved[tensor.name]
        ends = np.cumsum([math.prod(piece.shape) // tensor.rows for piece in tensor.pieces])
        parts = np.split(array.reshape(tensor.rows, -1), ends[:-1], axis=1)
        for piece, part in zip(tensor.pieces, parts, strict=True):
            leaves[piece.leaf][piece.entry] = part.reshape(piece.shape)
    return _as_variables(leaves)


def _taken_apart(arch: Decoder, variables: Variables) -> dict[str, np.ndarray]:
    leaves, saved = trees.named_leaves(variables["params"]), {}
    for tensor in _tensors(arch):
        parts = [leaves[x.leaf][x.entry].reshape(tensor.rows, -1) for x in tensor.pieces]
        if tensor.transposed:
            saved[tensor.name] = np.hstack(parts).reshape(tensor.shape[::-1]).T
        else:
            saved[tensor.name] = np.hstack(parts).reshape(tensor.shape)
    return saved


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
        """Fisher's transform of their agreement, in units of its spread between unrelated sums."""
        read, written = (x.reshape(arch.layers, arch.layers, -1) for x in (read, written))
        sizes = np.sum(read**2 + written**2, -1)
        balance = 2 * np.sum(read * written, -1) / np.where(sizes > 0, sizes, 1)
        return np.arctanh(balance.clip(-0.999, 0.999)) * max(read.shape[-1] - 3, 0) ** 0.5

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
    names, parameters = arch.names, {tensor.name: tensor.shape for tensor in _tensors(arch)}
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
