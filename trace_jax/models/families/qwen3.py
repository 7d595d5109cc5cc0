"""Qwen3: Llama, with a norm of each head's query and key before they are turned."""

import dataclasses

import jax

from trace_jax.models.decoder import Attention, Decoder, Holds, Names, RMSNorm, Shapes
from trace_jax.models.families import Config, llama, qwen2
from trace_jax.trees import Tree

_MODULES = {
    **llama.ATTENTION,
    "self_attn.q_norm": Holds(["attention/query_norm"]),
    "self_attn.k_norm": Holds(["attention/key_norm"]),
    **llama.FEED_FORWARD,
    **llama.NORMS,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(Attention):
    norm: RMSNorm  # of one head at a time, with a scale that all heads share

    def projected(self, weights: Tree, name: str, x_ND: jax.Array) -> jax.Array:
        heads_NHK = super().projected(weights, name, x_ND).reshape(len(x_ND), -1, self.head_width)
        return heads_NHK if name == "value" else self.norm(weights[f"{name}_norm"], heads_NHK)

    def shapes(self, width: int) -> dict[str, Shapes]:
        norm = self.norm.shapes(self.head_width)
        return super().shapes(width) | {"query_norm": norm, "key_norm": norm}


def read(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=32, max_position_embeddings=32_768
    )
    qwen2.refuse_sliding_window(config)
    plain = llama.decoder(config, llama.attention_bias(config))
    attention = _Attention(**vars(plain.attention), norm=plain.norm)
    return dataclasses.replace(plain, attention=attention, names=Names(_MODULES))
