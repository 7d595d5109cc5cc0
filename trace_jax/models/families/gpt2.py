"""GPT-2: learned positions, layer norms, and scores that may be unscaled or scaled by depth."""

import dataclasses
from typing import Any

import jax

from trace_jax.models.decoder import Attention, Decoder, FeedForward, Holds, Layer, LayerNorm, Names
from trace_jax.models.families import Config
from trace_jax.models.parts import Shape

# A Conv1D holds [inputs, outputs], which is the reverse of a Linear.
_MODULES = {
    "ln_1": Holds(["attention_norm"]),
    "attn.c_attn": Holds(["attention/query", "attention/key", "attention/value"], transposed=True),
    "attn.c_proj": Holds(["attention/out"]),
    "ln_2": Holds(["feed_forward_norm"]),
    "mlp.c_fc": Holds(["feed_forward/up"], transposed=True),
    "mlp.c_proj": Holds(["feed_forward/down"]),
}
_NAMES = Names(
    _MODULES, body="transformer", embedding="wte", positions="wpe", layers="h", final_norm="ln_f"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(Attention):
    by_width: bool  # scores are divided by the root of `head_width`
    by_depth: bool  # and by the layer's number, counted from 1

    def scaled(self, queries: jax.Array, layer: Layer) -> jax.Array:
        if self.by_width:
            queries = super().scaled(queries, layer)
        return queries / (layer.depth + 1).astype(queries.dtype) if self.by_depth else queries

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if not self.by_width:
            identity["scaled"] = False
        if self.by_depth:
            identity["scaled_by_depth"] = True
        return identity


class _Decoder(Decoder):
    def drawn(self, leaf: str, shape: Shape, key: jax.Array) -> jax.Array:
        """What writes to the residual stream starts smaller in a deeper model."""
        drawn = super().drawn(leaf, shape, key)
        writes = leaf.endswith(("out/kernel", "down/kernel"))
        return drawn / (2 * self.layers) ** 0.5 if writes else drawn


def read(config: Config) -> Decoder:
    width, heads = config.take("n_embd", int), config.take("n_head", int)
    # transformers takes the later families' names for the same four.
    sizes = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": config.take("n_layer", int),
        "max_position_embeddings": config.take("n_positions", int, 1024),
    }
    for name, size in sizes.items():
        config.only(name, size)
    tied = config.take("tie_word_embeddings", bool, True)
    return _Decoder(
        **Config({**config.given, **sizes, "tie_word_embeddings": tied}).common(),
        attention=_Attention(
            heads=heads,
            key_heads=heads,
            head_width=width // heads,
            rotary=None,
            biased=("qkv", "out"),
            dropout=config.take("attn_pdrop", float, 0.1),
            by_width=config.take("scale_attn_weights", bool, True),
            by_depth=config.take("scale_attn_by_inverse_layer_idx", bool, False),
        ),
        feed_forward=FeedForward(
            config.take("n_inner", int, 4 * width),
            config.activation("activation_function", "gelu_new"),
            biased=True,
        ),
        norm=LayerNorm(config.take("layer_norm_epsilon", float, 1e-5)),
        names=_NAMES,
        embedding_dropout=config.take("embd_pdrop", float, 0.1),
        update_dropout=config.take("resid_pdrop", float, 0.1),
    )
