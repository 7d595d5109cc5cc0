"""OLMo 2: Llama, with a norm after each branch and not before, and norms of queries and keys."""

import dataclasses
from typing import Any

import jax

from trace_jax.models.decoder import (
    Attention,
    Decoder,
    Holds,
    Layer,
    Names,
    RMSNorm,
    Shapes,
    Window,
)
from trace_jax.models.families import Config, llama
from trace_jax.trees import Tree

_MODULES = {
    **llama.NORMED_ATTENTION,
    **llama.FEED_FORWARD,
    "post_attention_layernorm": Holds(["attention_norm"]),
    "post_feedforward_layernorm": Holds(["feed_forward_norm"]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    norm: RMSNorm  # of all the heads together

    def projected(self, weights: Tree, name: str, x_ND: jax.Array) -> jax.Array:
        found = super().projected(weights, name, x_ND)
        return found if name == "value" else self.norm(weights[f"{name}_norm"], found)

    def shapes(self, width: int) -> dict[str, Shapes]:
        return super().shapes(width) | {
            "query_norm": self.norm.shapes(self.heads * self.head_width),
            "key_norm": self.norm.shapes(self.key_heads * self.head_width),
        }


class _Decoder(Decoder):
    def normed_branch(self, name: str, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        return self.norm(weights[f"{name}_norm"], self.branches[name](weights[name], x_ND, layer))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"norms_updates": True}


def read(config: Config, window: Window | None = None) -> Decoder:
    config = config.with_defaults(pad_token_id=1)
    plain = llama.decoder(config, llama.attention_bias(config), epsilon=1e-5, window=window)
    attention = NormedAttention(**vars(plain.attention), norm=plain.norm)
    return dataclasses.replace(_Decoder(**vars(plain)), attention=attention, names=Names(_MODULES))
