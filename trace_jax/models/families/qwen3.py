"""Qwen3: Llama, with a norm of each head's query and key before they are turned."""

import dataclasses

import jax

from trace_jax.models.decoder import Attention, Decoder, Names, RMSNorm, Shapes, Window
from trace_jax.models.families import Config, llama, qwen2
from trace_jax.trees import Tree

_MODULES = llama.NORMED_ATTENTION | llama.FEED_FORWARD | llama.NORMS


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    norm: RMSNorm  # of one head at a time, with a scale that all heads share

    def projected(self, weights: Tree, name: str, x_ND: jax.Array) -> jax.Array:
        heads_NHK = super().projected(weights, name, x_ND).reshape(len(x_ND), -1, self.head_width)
        return heads_NHK if name == "value" else self.norm(weights[f"{name}_norm"], heads_NHK)

    def shapes(self, width: int) -> dict[str, Shapes]:
        norm = self.norm.shapes(self.head_width)
        return super().shapes(width) | {"query_norm": norm, "key_norm": norm}


def decoder(config: Config, window: Window | None) -> Decoder:
    plain = llama.decoder(config, llama.attention_bias(config), window=window)
    attention = NormedAttention(**vars(plain.attention), norm=plain.norm)
    return dataclasses.replace(plain, attention=attention, names=Names(_MODULES))


def read(config: Config) -> Decoder:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128, num_key_value_heads=32)
    return decoder(config, qwen2.window(config))
