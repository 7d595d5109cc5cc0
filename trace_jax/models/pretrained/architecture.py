"""What a `config.json` says about a decoder.

Each family's reader takes the options that it implements, and refuses any other that transformers
reads to make the logits. A key that transformers does not read changes nothing, there or here.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trace_jax.errors import TraceError, require
from trace_jax.models.pretrained.layers import ACTIVATIONS, Rotary

_USE_TORCH = "Wrap the PyTorch model with trace_jax.from_torch, and give that as --model."
# In every family, these change the model unless they are empty.
_ONLY_OFF = (
    "add_cross_attention",
    "auto_map",  # the model's own code
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "transformers_weights",
)
_REQUIRED = object()


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    layers: int
    width: int
    heads: int
    key_heads: int  # fewer than `heads` where several queries share a key and a value
    head_width: int
    ffn: int
    context: int  # the positions that it was made for
    activation: str
    epsilon: float
    tied: bool  # the head is the token embedding
    initial_deviation: float
    rotary: Rotary | None = None  # without it, positions are learned
    rms: bool = False  # norms neither centre nor shift
    gated: bool = False
    biased: tuple[str, ...] = ("qkv", "out", "ffn")
    parallel: bool = False  # attention and feed-forward read the same state
    norms_updates: bool = False  # norms follow each branch, and apply to queries and keys
    scaled: bool = True  # scores are divided by the root of `head_width`
    scaled_by_depth: bool = False
    padding: int | None = None  # the token whose embedding has no gradient where it is looked up
    padding_in_doubt: bool = False  # the module that was trained may have been built without it
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    update_dropout: float = 0.0


class _Options:
    """A config, less the options that the user says to ignore."""

    def __init__(self, config: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
        self.given, self.ignored = config, ignored

    def take(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = default if self.given.get(name) is None else self.given[name]
        require(value is not _REQUIRED, f"it lacks {name}. Restore it from a copy.")
        fits = isinstance(value, int | float if kind is float else kind)
        require(
            fits and not (kind is int and value < 1),
            f"{name} is {value!r}, where it needs a {'positive ' * (kind is int)}{kind.__name__}. "
            "Mend it.",
        )
        return kind(value)

    def only(self, name: str, implemented: Any) -> None:
        value = self.given.get(name)
        require(
            value is None or name in self.ignored or (value or None) == (implemented or None),
            f"{name} = {value!r:.60} is not implemented. {_USE_TORCH} If it has no bearing on the "
            f"logits, give --ignore_options={name}.",
        )


def _rotary(options: _Options, head_width: int, share: float | None = None) -> Rotary:
    """Version 5 of transformers gathers in `rope_parameters` what version 4 wrote apart.

    `share` is the default part of a head that turns, in a family that lets it vary.
    """
    base = options.take("rope_theta" if share is None else "rotary_emb_base", float, 10_000)
    gathered = options.take("rope_parameters", dict, {})
    rope = _Options(options.take("rope_scaling", dict, {}) or gathered, options.ignored)
    base = rope.take("rope_theta", float, base)
    if share is None:
        share = 1.0
    else:
        share = rope.take("partial_rotary_factor", float, options.take("rotary_pct", float, share))
    require(0 <= share <= 1, f"its rotary part is {share} of a head. Give 0 to 1.")
    # Some versions write these again under names that others do not read, so they must agree.
    options.only("rope_theta", base)
    for holder in (options, rope):
        holder.only("partial_rotary_factor", share)
    width = int(head_width * share)
    require(width % 2 == 0, f"its rotary part has the odd width {width}. {_USE_TORCH}")
    kind = rope.take("rope_type", str, rope.take("type", str, "default"))
    require(
        kind in ("default", "linear", "llama3"),
        f"rope_type = {kind!r} is not implemented. {_USE_TORCH}",
    )
    rotary = Rotary(base, width, 1.0 if kind == "default" else rope.take("factor", float))
    if kind == "llama3":
        context = rope.take("original_max_position_embeddings", int)
        options.only("original_max_position_embeddings", context)
        turns = (rope.take(f"{end}_freq_factor", float) for end in ("low", "high"))
        rotary = rotary._replace(blend=tuple(count / context for count in turns))
    for name, value in rope.given.items():
        require(
            not isinstance(value, dict | list) or f"rope_parameters.{name}" in options.ignored,
            f"rope_parameters.{name} makes positions differ by layer or by axis, which is not "
            f"implemented. {_USE_TORCH}",
        )
    return rotary


def _gpt2(options: _Options) -> dict[str, Any]:
    width, heads = options.take("n_embd", int), options.take("n_head", int)
    layers, context = options.take("n_layer", int), options.take("n_positions", int, 1024)
    # transformers takes these names for the same four.
    options.only("hidden_size", width)
    options.only("num_attention_heads", heads)
    options.only("num_hidden_layers", layers)
    options.only("max_position_embeddings", context)
    return {
        "layers": layers,
        "width": width,
        "heads": heads,
        "key_heads": heads,
        "head_width": width // heads,
        "ffn": options.take("n_inner", int, 4 * width),
        "context": context,
        "activation": options.take("activation_function", str, "gelu_new"),
        "epsilon": options.take("layer_norm_epsilon", float, 1e-5),
        "tied": options.take("tie_word_embeddings", bool, True),
        "scaled": options.take("scale_attn_weights", bool, True),
        "scaled_by_depth": options.take("scale_attn_by_inverse_layer_idx", bool, False),
        "embedding_dropout": options.take("embd_pdrop", float, 0.1),
        "attention_dropout": options.take("attn_pdrop", float, 0.1),
        "update_dropout": options.take("resid_pdrop", float, 0.1),
    }


def _sizes(options: _Options, activation: str) -> dict[str, Any]:
    """Under the names that every family after GPT-2 uses."""
    width, heads = options.take("hidden_size", int), options.take("num_attention_heads", int)
    return {
        "layers": options.take("num_hidden_layers", int),
        "width": width,
        "heads": heads,
        "key_heads": heads,
        "head_width": width // heads,
        "ffn": options.take("intermediate_size", int),
        "context": options.take("max_position_embeddings", int, 2048),
        "activation": options.take("hidden_act", str, activation),
        "tied": options.take("tie_word_embeddings", bool, False),
        "attention_dropout": options.take("attention_dropout", float, 0),
    }


def _gpt_neox(options: _Options) -> dict[str, Any]:
    sizes, dropout = _sizes(options, "gelu"), options.take("hidden_dropout", float, 0)
    options.only("head_dim", sizes["head_width"])
    return sizes | {
        "epsilon": options.take("layer_norm_eps", float, 1e-5),
        "rotary": _rotary(options, sizes["head_width"], share=0.25),
        "parallel": options.take("use_parallel_residual", bool, True),
        "biased": ("qkv", "out") * options.take("attention_bias", bool, True) + ("ffn",),
        "embedding_dropout": dropout,
        "update_dropout": dropout,
    }


def _gated(options: _Options, epsilon: float, padding: int | None = None) -> dict[str, Any]:
    sizes = _sizes(options, "silu")
    head_width = options.take("head_dim", int, sizes["head_width"])
    padding = options.given.get("pad_token_id", padding)
    require(isinstance(padding, int | None), f"pad_token_id is {padding!r}. Give one id, or null.")
    return sizes | {
        "padding": padding,
        "key_heads": options.take("num_key_value_heads", int, sizes["heads"]),
        "head_width": head_width,
        "epsilon": options.take("rms_norm_eps", float, epsilon),
        "rotary": _rotary(options, head_width),
        "rms": True,
        "gated": True,
    }


def _llama(options: _Options) -> dict[str, Any]:
    biased = ("qkv", "out") * options.take("attention_bias", bool, False)
    biased += ("ffn",) * options.take("mlp_bias", bool, False)
    return _gated(options, 1e-6) | {"biased": biased}


def _qwen2(options: _Options) -> dict[str, Any]:
    found = _gated(options, 1e-6)
    options.only("use_sliding_window", False)
    options.only("layer_types", ["full_attention"] * found["layers"])
    return found | {"biased": ("qkv",)}


def _olmo2(options: _Options) -> dict[str, Any]:
    biased = ("qkv", "out") * options.take("attention_bias", bool, False)
    return _gated(options, 1e-5, padding=1) | {"biased": biased, "norms_updates": True}


FAMILIES: dict[str, Callable[[_Options], dict[str, Any]]] = {
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "qwen2": _qwen2,
    "olmo2": _olmo2,
}


def _read(config: Mapping[str, Any], ignored: Collection[str]) -> Architecture:
    family, options = config.get("model_type"), _Options(config, ignored)
    require(
        isinstance(family, str) and family in FAMILIES,
        f"its model_type is {family!r}, and only {', '.join(FAMILIES)} are built in. {_USE_TORCH}",
    )
    found = Architecture(
        family=str(family),
        vocabulary=options.take("vocab_size", int),
        initial_deviation=options.take("initializer_range", float, 0.02),
        **FAMILIES[str(family)](options),
    )
    require(
        found.activation in ACTIVATIONS,
        f"the activation {found.activation!r} is not implemented. {_USE_TORCH}",
    )
    require(
        found.heads % found.key_heads == 0,
        f"its {found.heads} heads cannot share {found.key_heads} keys equally. Mend it.",
    )
    options.only("is_causal", True)
    for name in _ONLY_OFF:
        options.only(name, False)
    return found


def architecture_of(
    config: Mapping[str, Any], ignored: Collection[str], where: str
) -> Architecture:
    try:
        return _read(config, ignored)
    except TraceError as error:
        raise TraceError(f"The config.json of {where}: {error}") from None
