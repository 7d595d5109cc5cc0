"""A `Model` from a Hugging Face folder or hub model: a `Decoder`, its identity and state dict."""

import dataclasses
import functools
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax import trees
from trace_jax.batches.layout import Batch, Packed, one_to_a_row
from trace_jax.checkpoints.discover import TRAINER_STATE
from trace_jax.checkpoints.huggingface import configs_in, located, required_config
from trace_jax.checkpoints.optimisers import is_misplaced
from trace_jax.checkpoints.trajectory import last_sound, open_checkpoints
from trace_jax.errors import require
from trace_jax.models.decoder import Decoder, Holds
from trace_jax.models.families import architecture_of
from trace_jax.models.layers import token_losses
from trace_jax.models.model import Model, PackedModel, PyTorchModel, StateDict, Variables
from trace_jax.models.parts import Shape, slice_named
from trace_jax.models.profile import NEXT_TOKEN, Profile, introduction

# Stored results are keyed by an identity, so never change how one is written. These settings come
# first, and then the others by name, less any that has its usual value.
_SIZES = ("vocabulary", "layers", "width", "heads", "key_heads", "head_width", "ffn", "context")
_FIRST = ("family", *_SIZES, "activation", "epsilon", "tied", "initial_deviation")
_DROPOUTS = ("embedding_dropout", "attention_dropout", "update_dropout")
_USUAL = {"biased": ("qkv", "out", "ffn"), **dict.fromkeys(_DROPOUTS, 0)}  # for the rest, None
# They describe the training alone, so checkpoints may differ in them.
_OF_TRAINING = ("initial_deviation", "padding", *_DROPOUTS)
_TRAINERS_FILES = (TRAINER_STATE, "training_args.bin")
# Masks and rotary rates, which older versions of transformers saved.
_BUFFERS = r".*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(PackedModel, PyTorchModel):
    architecture: Decoder

    def check_tokens(self, ids: np.ndarray, longest: int) -> list[str]:
        """Refuse ids or lengths that it cannot read. Returns any caveat."""
        arch = self.architecture
        require(
            ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < arch.vocabulary,
            f"The data has token ids from {ids.min()} to {ids.max()}, and the model reads 0 to "
            f"{arch.vocabulary - 1}. Use the tokenizer that it was trained with.",
        )
        fact = f"Sequences have up to {longest:,} tokens, and the model is for {arch.context:,}."
        require(
            longest <= arch.context or arch.attention.rotary, f"{fact} Shorten them (--window)."
        )
        return [fact] if longest > arch.context else []


def from_pretrained(
    source: str | Path,
    *,
    revision: str = "",
    fresh: bool = False,
    ignore_options: Sequence[str] = (),
) -> Model:
    """A Hugging Face language model, such as GPT-2, Pythia or Llama, from its `config.json`.

    It is our own decoder in JAX, and needs no PyTorch. `apply(variables, ids, None)` takes token
    ids [B, T], and gives logits [B, T, V] with the hidden states `embedding`, `layer_0` and so on.
    `open_checkpoints(folder, model=model)` loads its variables.

    Args:
        source: a model's folder, a folder of checkpoints such as a Trainer's, or a hub model as
            `ORG/NAME` or `hf://ORG/NAME`.
        revision: of a hub model. By default `main`.
        fresh: whether `init` draws new weights, to train from scratch. By default it gives those
            of `source`, or of the last checkpoint there.
        ignore_options: names in the config that are refused as not implemented, and that you know
            to have no bearing on the logits.

    Example:
        >>> import json, pathlib, jax, numpy as np, trace_jax
        >>> config = dict(model_type="gpt2", vocab_size=50, n_embd=8, n_head=2, n_layer=2)
        >>> _ = pathlib.Path("config.json").write_text(json.dumps(config))
        >>> model = trace_jax.from_pretrained(".", fresh=True)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0))
        >>> logits, hidden = jax.eval_shape(model.apply, variables, np.ones((1, 3), int), None)
        >>> logits.shape, list(hidden)
        ((1, 3, 50), ['embedding', 'layer_0', 'layer_1'])
    """
    require(not isinstance(ignore_options, str), "Give ignore_options as a list of names.")
    source = located(source)
    config, where = required_config(source, revision)
    arch = architecture_of(config, ignore_options, where)
    if isinstance(source, Path) and arch.padding is not None:
        arch = dataclasses.replace(
            arch, padding_in_doubt=_is_padding_in_doubt(source, arch.padding)
        )
    model = model_of(arch, tuple(ignore_options))
    if fresh:
        return model

    def saved(key: jax.Array) -> Variables:
        revisions = [f"{revision}=0"] if revision else []
        return last_sound(open_checkpoints(source, model=model, revisions=revisions))

    return dataclasses.replace(model, init=saved, starts_saved=True)


def reads(source: str | Path, revision: str = "", ignore_options: Sequence[str] = ()) -> Profile:
    """The `profile` of the model that `from_pretrained` would give, without building it."""
    config, where = required_config(located(source), revision)
    return _profile(architecture_of(config, ignore_options, where))


def _profile(arch: Decoder) -> Profile:
    sizes = f"{arch.layers} layers of width {arch.width:,} and {arch.heads} heads"
    return Profile(
        NEXT_TOKEN, arch.context, f"{introduction(arch.family, NEXT_TOKEN, ())}, with {sizes}."
    )


def _is_padding_in_doubt(folder: Path, padding: int | None) -> bool:
    """Whether the module that was trained may have had another `padding_idx` than the config has.

    A module takes it from its config when it is built. A Trainer then writes the tokenizer's pad
    token into that config, and a tokenizer that has none is usually given its end or start token.
    """
    configs = configs_in(folder)
    (first, config), (_, last) = configs[0], configs[-1]
    if config.get("pad_token_id") != last.get("pad_token_id"):
        return True
    borrowed = [x for end in ("bos", "eos") for x in np.ravel(config.get(f"{end}_token_id", []))]
    return padding in borrowed and any((first / name).exists() for name in _TRAINERS_FILES)


def model_of(arch: Decoder, ignored: Sequence[str] = ()) -> PretrainedModel:
    """With weights that are drawn afresh."""
    return PretrainedModel(
        functools.partial(_apply, arch),
        functools.partial(_fresh_variables, arch),
        causal=True,
        identity=_identity(arch),
        groups=arch.groups(),
        scorer=functools.partial(_loss_sum, arch),
        state_dict=_state_dict(arch, ignored),
        profile=_profile(arch),
        architecture=arch,
    )


def token_ids(inputs: Any) -> Any:
    """Of an array of them, or of a tokenizer's dict."""
    if not isinstance(inputs, Mapping):
        return inputs
    require(
        inputs.keys() - {"attention_mask"} == {"input_ids"},
        f"The inputs hold {', '.join(inputs)}. This model reads only input_ids and attention_mask.",
    )
    return inputs["input_ids"]


def _packed(inputs: Any) -> Packed:
    if isinstance(inputs, Packed):
        return inputs._replace(tokens=token_ids(inputs.tokens))
    packed = one_to_a_row(jnp.asarray(token_ids(inputs)))
    if not isinstance(inputs, Mapping) or "attention_mask" not in inputs:
        return packed
    real = jnp.asarray(inputs["attention_mask"]) > 0
    return packed._replace(positions=(real.cumsum(1) - 1).clip(0), segments=jnp.where(real, 0, -1))


def _head(variables: Variables) -> jax.Array:
    params = variables["params"]
    return params["head"] if "head" in params else params["embedding"]["tokens"]


def _apply(arch: Decoder, variables: Variables, inputs: Any, key: Any = None) -> Any:
    packed = _packed(inputs)
    read_SD, embedded, states = arch(variables["params"], packed, key)
    hidden = OrderedDict(embedding=embedded, **{f"layer_{i}": x for i, x in enumerate(states)})
    result = arch.logits(read_SD, _head(variables)), hidden
    if isinstance(inputs, Packed):
        return result
    return jax.tree.map(lambda x: x.reshape(*packed.positions.shape, -1), result)


def _loss_sum(arch: Decoder, variables: Variables, batch: Batch, key: Any) -> jax.Array:
    read_SD, *_ = arch(variables["params"], _packed(batch.inputs), key)
    targets, weights = batch.targets.reshape(-1), batch.weights.reshape(-1)
    logits = functools.partial(arch.logits, read_SD)
    losses = token_losses(logits, _head(variables), jnp.where(weights > 0, targets, 0))
    return jnp.sum(losses * weights)


def _fresh_variables(arch: Decoder, key: jax.Array) -> Variables:
    shapes = _shapes(arch)
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    return _as_variables({leaf: arch.drawn(leaf, shapes[leaf], keys[leaf]) for leaf in shapes})


def _identity(arch: Decoder) -> str:
    settings = arch.identity()
    rest = sorted(n for n, value in settings.items() if n not in _FIRST and value != _USUAL.get(n))
    written = {name: settings[name] for name in (*_FIRST, *rest)}
    return f"pretrained {written}"


def measured_alike(identity: str, other: str) -> bool:
    """Whether two identities differ only in what describes a training, as after a resume."""
    of_training = rf"(, )?'({'|'.join(_OF_TRAINING)})': [^,}}]*"
    return re.sub(of_training, "", identity) == re.sub(of_training, "", other)


def _check_same(arch: Decoder, ignored: Sequence[str], config: Any, where: str) -> None:
    own, other = arch.identity(), architecture_of(config, ignored, where).identity()
    unread = (*_OF_TRAINING, "context") if arch.attention.rotary else _OF_TRAINING
    changes = [
        f"{name} is {other.get(name, 'not set')} there and {own.get(name, 'not set')} in the model"
        for name in own | other
        if other.get(name) != own.get(name) and name not in unread
    ]
    require(
        not changes,
        f"The config.json of {where} is of another model: {'; '.join(changes)}. Replay each "
        "model's checkpoints into a folder of its own.",
    )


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


def _tensors(arch: Decoder) -> Iterator[_Tensor]:
    """In the order of PyTorch's `named_parameters`."""
    names, table = arch.names, (arch.vocabulary, arch.width)

    def whole(name: str, leaf: str, shape: Shape) -> _Tensor:
        return _Tensor(name, shape, [_Piece(leaf, shape)])

    yield whole(f"{names.body}.{names.embedding}.weight", "embedding/tokens", table)
    if names.positions:
        positions = arch.context, arch.width
        yield whole(f"{names.body}.{names.positions}.weight", "embedding/positions", positions)
    for layer in range(arch.layers):
        for module, holds in names.modules.items():
            yield from _layer_tensors(arch, layer, module, holds)
    for leaf, shape in arch.shapes("final_norm").items():
        name = f"{names.body}.{names.final_norm}.{_their_leaf(leaf)}"
        yield whole(name, f"final_norm/{leaf}", shape)
    if not arch.tied:
        yield whole(f"{names.head}.weight", "head", table)


def _shapes(arch: Decoder) -> dict[str, Shape]:
    return {piece.leaf: piece.leaf_shape for tensor in _tensors(arch) for piece in tensor.pieces}


def _as_variables(leaves: Mapping[str, object]) -> Variables:
    return {"params": trees.nested({tuple(name.split("/")): x for name, x in leaves.items()})}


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


def _state_dict(arch: Decoder, ignored: Sequence[str]) -> StateDict:
    names = arch.names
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
        check_config=functools.partial(_check_same, arch, ignored),
        has_mixed_layers=functools.partial(_has_mixed_layers, arch),
    )
