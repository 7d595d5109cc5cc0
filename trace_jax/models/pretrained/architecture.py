"""What a `config.json` says about a decoder.

Each family's reader takes the options that it implements. Any option left over is refused, unless
it is known to have no bearing on the logits.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trace_jax.errors import TraceError, require
from trace_jax.models.pretrained.layers import ACTIVATIONS, Rotary

_USE_TORCH = "Wrap the PyTorch model with trace_jax.from_torch, and give that as --model."
# Bookkeeping, text generation, other heads, and ways to compute the same logits.
_WITHOUT_BEARING = re.compile(
    r"_.*|.*_token_ids?|.*_version|architectures|model_type|(torch_)?dtype|use_cache|return_dict"
    r"|output_(attentions|hidden_states|scores|past)|id2label|label2id|num_labels|problem_type"
    r"|finetuning_task|task_specific_params|tokenizer_class|summary_.*|classifier_dropout|n_ctx"
    r"|do_sample|(max|min)_(length|new_tokens)|temperature|top_[kp]|typical_p|num_beam.*|num_return_sequences"
    r"|.*_penalty|.*no_repeat_ngram_size|early_stopping|remove_invalid_values"
    r"|return_dict_in_generate|gradient_checkpointing|torchscript|use_bfloat16|tf_legacy_loss"
    r"|is_decoder|is_llama_config|pretraining_tp|chunk_size_feed_forward|reorder_and_upcast_attn"
    r"|attn_implementation|transformers\.js_config|unsloth_fixed|(begin_)?suppress_tokens"
)
_ONLY_OFF = ("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "pruned_heads")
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
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    update_dropout: float = 0.0


class _Options:
    """A config from which each option is removed as it is read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.given = config
        self.left = {name: value for name, value in config.items() if value is not None}

    def take(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.left.pop(name, default)
        require(value is not _REQUIRED, f"it lacks {name}. Restore it from a copy.")
        fits = isinstance(value, int | float if kind is float else kind)
        require(
            fits and not (kind is int and value < 1),
            f"{name} is {value!r}, where it needs a {'positive ' * (kind is int)}{kind.__name__}. "
            "Mend it.",
        )
        return kind(value)

    def only(self, name: str, implemented: Any) -> None:
        value = self.left.pop(name, implemented)
        require(value == implemented, f"{name} = {value!r} is not implemented. {_USE_TORCH}")


def _rotary(options: _Options, head_width: int, share: float | None = None) -> Rotary:
    """Version 5 of transformers gathers in `rope_parameters` what version 4 wrote apart.

    `share` is the default part of a head that turns, in a family that lets it vary.
    """
    base = options.take("rope_theta" if share is None else "rotary_emb_base", float, 10_000)
    gathered = options.take("rope_parameters", dict, {})
    rope = _Options(options.take("rope_scaling", dict, {}) or gathered)
    base = rope.take("rope_theta", float, base)
    if share is not None:
        share = rope.take("partial_rotary_factor", float, options.take("rotary_pct", float, share))
    # Some versions write these again under names that others do not read, so they must agree.
    options.only("rope_theta", base)
    for holder in (options, rope):
        holder.only("partial_rotary_factor", share or 1)
    width = int(head_width * (share or 1))
    require(width % 2 == 0, f"its rotary part has the odd width {width}. {_USE_TORCH}")
    kind = rope.take("rope_type", str, rope.take("type", str, "default"))
    require(
        kind in ("default", "linear", "llama3"),
        f"rope_type = {kind!r} is not implemented. {_USE_TORCH}",
    )
    rotary = Rotary(base, width, 1.0 if kind == "default" else rope.take("factor", float))
    if kind == "llama3":
        context = rope.take("original_max_position_embeddings", int)
        turns = (rope.take(f"{end}_freq_factor", float) for end in ("low", "high"))
        rotary = rotary._replace(blend=tuple(count / context for count in turns))
    options.left |= {f"rope_parameters.{name}": value for name, value in rope.left.items()}
    return rotary


def _gpt2(options: _Options) -> dict[str, Any]:
    width, heads = options.take("n_embd", int), options.take("n_head", int)
    return {
        "layers": options.take("n_layer", int),
        "width": width,
        "heads": heads,
        "key_heads": heads,
        "head_width": width // heads,
        "ffn": options.take("n_inner", int, 4 * width),
        "context": options.take("n_positions", int, 1024),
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
    options.only("rope_interleaved", False)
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
    options.only("use_mrope", False)
    options.only("layer_types", ["full_attention"] * found["layers"])
    for unused in ("sliding_window", "max_window_layers"):
        options.left.pop(unused, None)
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
    family, options = config.get("model_type"), _Options(config)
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
    unread = [
        name
        for name, value in options.left.items()
        if name not in ignored and not _WITHOUT_BEARING.fullmatch(name)
        if value or name not in _ONLY_OFF
    ]
    require(
        not unread,
        f"{', '.join(f'{name} = {options.left[name]!r:.60}' for name in unread)} is not "
        f"implemented. {_USE_TORCH} If it has no bearing on the logits, give "
        f"--ignore_options={','.join(unread)}.",
    )
    return found


def architecture_of(
    config: Mapping[str, Any], ignored: Collection[str], where: str
) -> Architecture:
    try:
        return _read(config, ignored)
    except TraceError as error:
        raise TraceError(f"The config.json of {where}: {error}") from None
