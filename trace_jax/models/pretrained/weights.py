"""Where each of the decoder's weights is in a family's PyTorch state dict.

Our kernels all end in the width D. Those of attention are [layer, head, feature, D], and those of
the feed-forward block [layer, unit, D], so a head or a unit is a slice of leading axes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from trace_jax import trees
from trace_jax.checkpoints.evidence import is_misplaced
from trace_jax.models.groups import Groups
from trace_jax.models.model import Variables
from trace_jax.models.pretrained.architecture import Architecture
from trace_jax.models.state_dict import StateDict

_QKV = "attention/query attention/key attention/value"
# PyTorch's modules of one layer, in the order of its `named_parameters`, with ours in each.
_SPLIT_ATTENTION = {
    "self_attn.q_proj": "attention/query",
    "self_attn.k_proj": "attention/key",
    "self_attn.v_proj": "attention/value",
    "self_attn.o_proj": "attention/out",
}
_GATED = {f"mlp.{name}_proj": f"feed_forward/{name}" for name in ("gate", "up", "down")}
_LLAMA = {
    **_SPLIT_ATTENTION,
    **_GATED,
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "feed_forward_norm",
}
_OLMO2 = {
    **_SPLIT_ATTENTION,
    "self_attn.q_norm": "attention/query_norm",
    "self_attn.k_norm": "attention/key_norm",
    **_GATED,
    "post_attention_layernorm": "attention_norm",
    "post_feedforward_layernorm": "feed_forward_norm",
}
_GPT2 = {
    "ln_1": "attention_norm",
    "attn.c_attn": _QKV,
    "attn.c_proj": "attention/out",
    "ln_2": "feed_forward_norm",
    "mlp.c_fc": "feed_forward/up",
    "mlp.c_proj": "feed_forward/down",
}
_NEOX = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "feed_forward_norm",
    "attention.query_key_value": _QKV,
    "attention.dense": "attention/out",
    "mlp.dense_h_to_4h": "feed_forward/up",
    "mlp.dense_4h_to_h": "feed_forward/down",
}
# Masks and rotary rates, which older versions of transformers saved.
_BUFFERS = r".*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq"


class _Names(NamedTuple):
    modules: Mapping[str, str]
    body: str = "model"
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"


_NAMES = {
    "gpt2": _Names(_GPT2, "transformer", "wte", "h", "ln_f"),
    "gpt_neox": _Names(_NEOX, "gpt_neox", "embed_in", "layers", "final_layer_norm", "embed_out"),
    "llama": _Names(_LLAMA),
    "qwen2": _Names(_LLAMA),
    "olmo2": _Names(_OLMO2),
}
Shape = tuple[int, ...]


def _modules(arch: Architecture) -> dict[str, dict[str, Shape]]:
    """The shapes in one layer."""
    width, head_width = arch.width, arch.head_width
    norm: dict[str, Shape] = {"scale": (width,)} | ({} if arch.rms else {"bias": (width,)})

    def dense(kind: str, inner: Shape, bias: Shape | None = None) -> dict[str, Shape]:
        return {"kernel": (*inner, width)} | (
            {"bias": bias or inner} if kind in arch.biased else {}
        )

    return {
        "attention/query": dense("qkv", (arch.heads, head_width)),
        "attention/key": dense("qkv", (arch.key_heads, head_width)),
        "attention/value": dense("qkv", (arch.key_heads, head_width)),
        "attention/out": dense("out", (arch.heads, head_width), (width,)),
        "attention/query_norm": {"scale": (arch.heads * head_width,)},
        "attention/key_norm": {"scale": (arch.key_heads * head_width,)},
        "feed_forward/gate": dense("ffn", (arch.ffn,)),
        "feed_forward/up": dense("ffn", (arch.ffn,)),
        "feed_forward/down": dense("ffn", (arch.ffn,), (width,)),
        "attention_norm": norm,
        "feed_forward_norm": norm,
    }


class _Tensor(NamedTuple):
    """One of PyTorch's, and those of our leaves that it holds, or holds one layer of."""

    name: str
    shape: Shape
    leaves: tuple[str, ...]
    own_shape: Shape  # of each leaf, or of its one layer
    layer: int | None = None
    transposed: bool = False


def _layer_tensors(arch: Architecture, layer: int) -> Iterator[_Tensor]:
    names, modules = _NAMES[arch.family], _modules(arch)
    for theirs, joined in names.modules.items():
        ours = joined.split()
        for leaf, own_shape in modules[ours[0]].items():
            shape: Shape = (len(ours) * int(np.prod(own_shape)),)
            transposed = False
            if leaf == "kernel":
                # A Linear holds [outputs, inputs], and GPT-2's Conv1D the reverse.
                transposed = ours[0].endswith(("out", "down")) != (arch.family == "gpt2")
                shape = (shape[0] // arch.width, arch.width)[:: -1 if transposed else 1]
            name = f"{names.body}.{names.layers}.{layer}.{theirs}"
            name += ".bias" if leaf == "bias" else ".weight"
            leaves = tuple(f"layers/{module}/{leaf}" for module in ours)
            yield _Tensor(name, shape, leaves, own_shape, layer, transposed)


def _tensors(arch: Architecture) -> Iterator[_Tensor]:
    """In the order of PyTorch's `named_parameters`."""
    names, table = _NAMES[arch.family], (arch.vocabulary, arch.width)

    def whole(name: str, leaf: str, shape: Shape) -> _Tensor:
        return _Tensor(name, shape, (leaf,), shape)

    yield whole(f"{names.body}.{names.embedding}.weight", "embedding/tokens", table)
    if arch.rotary is None:
        yield whole(f"{names.body}.wpe.weight", "embedding/positions", (arch.context, arch.width))
    for layer in range(arch.layers):
        yield from _layer_tensors(arch, layer)
    yield whole(f"{names.body}.{names.final_norm}.weight", "final_norm/scale", (arch.width,))
    if not arch.rms:
        yield whole(f"{names.body}.{names.final_norm}.bias", "final_norm/bias", (arch.width,))
    if not arch.tied:
        yield whole(f"{names.head}.weight", "head", table)


def _shapes(arch: Architecture) -> dict[str, Shape]:
    return {
        leaf: tensor.own_shape if tensor.layer is None else (arch.layers, *tensor.own_shape)
        for tensor in _tensors(arch)
        for leaf in tensor.leaves
    }


def _as_variables(leaves: Mapping[str, object]) -> Variables:
    return {"params": trees.nested({tuple(name.split("/")): x for name, x in leaves.items()})}


def _aligned_empty(shape: Shape) -> np.ndarray:
    """On a CPU, JAX uses an array in place if it starts at a multiple of 64 bytes."""
    room = np.empty(np.prod(shape) + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


def _assembled(arch: Architecture, saved: Mapping[str, np.ndarray]) -> Variables:
    leaves = {name: _aligned_empty(shape) for name, shape in _shapes(arch).items()}
    for tensor in _tensors(arch):
        array, parts = saved[tensor.name], len(tensor.leaves)
        array = array.T if tensor.transposed else array
        if arch.family == "gpt_neox":  # it keeps each head's query, key and value together
            heads, *rest = tensor.own_shape
            array = array.reshape(heads, parts, *rest).swapaxes(0, 1)
        for leaf, part in zip(tensor.leaves, array.reshape(parts, *tensor.own_shape), strict=True):
            leaves[leaf][... if tensor.layer is None else tensor.layer] = part
    return _as_variables(leaves)


def _taken_apart(arch: Architecture, variables: Variables) -> dict[str, np.ndarray]:
    leaves, saved = trees.named_leaves(variables["params"]), {}
    for tensor in _tensors(arch):
        parts = [leaves[x][... if tensor.layer is None else tensor.layer] for x in tensor.leaves]
        array = np.stack(parts, 1 if arch.family == "gpt_neox" else 0)
        transposed = tensor.transposed
        saved[tensor.name] = (
            array.reshape(tensor.shape[::-1]).T if transposed else array.reshape(tensor.shape)
        )
    return saved


def _has_mixed_layers(arch: Architecture, variables: Variables, gradient: Variables) -> bool:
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
    outputs = sums("attention", "out").reshape(*values.shape[:3], -1, arch.head_width).sum(3)
    found = [scores(values, outputs)]
    if arch.gated:
        found.append(scores(sums("feed_forward", "up"), sums("feed_forward", "down")))
    return is_misplaced(found)


def state_dict_of(arch: Architecture, check_config: Callable[..., None]) -> StateDict:
    names = _NAMES[arch.family]
    head = f"{names.body}.{names.embedding}.weight" if arch.tied else f"{names.head}.weight"
    shapes = {name: jax.ShapeDtypeStruct(x, np.float32) for name, x in _shapes(arch).items()}
    return StateDict(
        parameters={tensor.name: tensor.shape for tensor in _tensors(arch)},
        like=_as_variables(shapes),
        assemble=functools.partial(_assembled, arch),
        take_apart=functools.partial(_taken_apart, arch),
        aliases={f"{name}.weight": head for name in {names.head, "lm_head"} - {head[:-7]}},
        body=names.body,
        ignored=_BUFFERS,
        check_config=check_config,
        has_mixed_layers=functools.partial(_has_mixed_layers, arch),
    )


def fresh_variables(arch: Architecture, key: jax.Array) -> Variables:
    """As transformers draws them."""

    def leaf(name: str, shape: Shape, key: jax.Array) -> jax.Array:
        if name.endswith(("bias", "scale")):
            return jax.numpy.full(shape, name.endswith("scale"), np.float32)
        shrunk = arch.family == "gpt2" and name.endswith(("out/kernel", "down/kernel"))
        deviation = arch.initial_deviation / (2 * arch.layers) ** (shrunk / 2)
        drawn = deviation * jax.random.normal(key, shape, np.float32)
        has_padding = name == "embedding/tokens" and arch.padding is not None
        return drawn.at[arch.padding].set(0) if has_padding else drawn

    shapes = _shapes(arch)
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    return _as_variables({name: leaf(name, shape, keys[name]) for name, shape in shapes.items()})


def groups_of(arch: Architecture) -> Groups:
    """A key and a value that several heads share belong to none of them, and are a part alone."""
    head, depths = [] if arch.tied else ["head"], range(arch.layers)
    shared = () if arch.key_heads == arch.heads else ("key", "value")
    own = [name for name in ("query", "key", "value") if name not in shared]
    of_head = [*(f"layers/attention/{name}" for name in own), "layers/attention/out/kernel"]
    projections = [f"layers/attention/{name}" for name in ("query", "key", "value", "out")]
    blocks = {"attention": projections, "feed_forward": ["layers/feed_forward"]}
    return {
        "layer": {
            "embedding": ["embedding"],
            **{f"layer_{depth}": [f"layers@{depth}"] for depth in depths},
            "head": ["final_norm", *head],
        },
        "component": {
            "embedding": ["embedding"],
            **blocks,
            "norm": ["*_norm"],
            "head": head,
        },
        "block": {
            f"{kind}_{depth}": [f"{path}@{depth}" for path in paths]
            for depth in depths
            for kind, paths in blocks.items()
        },
        "head": {
            f"L{depth}H{index}": [f"{path}@{depth},{index}" for path in of_head]
            for depth in depths
            for index in range(arch.heads)
        },
        "key_value": {
            f"L{depth}KV{index}": [f"layers/attention/{name}@{depth},{index}" for name in shared]
            for depth in depths
            for index in range(arch.key_heads)
            if shared
        },
    }
