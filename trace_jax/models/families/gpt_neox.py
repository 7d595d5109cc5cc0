"""GPT-NeoX (Pythia): rotary positions on a part of each head, and branches side by side."""

from typing import Any

import jax

from trace_jax.models.decoder import Attention, Decoder, FeedForward, Holds, Layer, LayerNorm, Names
from trace_jax.models.families import Config, _positions
from trace_jax.trees import Tree

_MODULES = {
    "input_layernorm": Holds(["attention_norm"]),
    "post_attention_layernorm": Holds(["feed_forward_norm"]),
    "attention.query_key_value": Holds(
        ["attention/query", "attention/key", "attention/value"], interleaved=True
    ),
    "attention.dense": Holds(["attention/out"], transposed=True),
    "mlp.dense_h_to_4h": Holds(["feed_forward/up"]),
    "mlp.dense_4h_to_h": Holds(["feed_forward/down"], transposed=True),
}
_NAMES = Names(
    _MODULES, body="gpt_neox", embedding="embed_in", final_norm="final_layer_norm", head="embed_out"
)


class _ParallelDecoder(Decoder):
    """Attention and the feed-forward block read the same state."""

    def block(self, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        attended = x_ND + self.update("attention", weights, x_ND, layer)
        return attended + self.update("feed_forward", weights, x_ND, layer)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"parallel": True}


def read(config: Config) -> Decoder:
    heads, dropout = (
        config.take("num_attention_heads", int),
        config.take("hidden_dropout", float, 0),
    )
    head_width = config.take("hidden_size", int) // heads
    config.only("head_dim", head_width)
    base = config.take("rotary_emb_base", float, 10_000)
    share = config.take("rotary_pct", float, 0.25)
    kind = _ParallelDecoder if config.take("use_parallel_residual", bool, True) else Decoder
    return kind(
        **config.common(),
        attention=Attention(
            heads=heads,
            key_heads=heads,
            head_width=head_width,
            rotary=_positions.rotary(config, head_width, base, share),
            biased=("qkv", "out") if config.take("attention_bias", bool, True) else (),
            dropout=config.take("attention_dropout", float, 0),
        ),
        feed_forward=FeedForward(
            config.take("intermediate_size", int),
            config.activation("hidden_act", "gelu"),
            biased=True,
        ),
        norm=LayerNorm(config.take("layer_norm_eps", float, 1e-5)),
        names=_NAMES,
        embedding_dropout=dropout,
        update_dropout=dropout,
    )
