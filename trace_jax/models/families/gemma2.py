"""Gemma 2: Gemma, with norms after the branches too, soft caps, and a window in half the layers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trace_jax.models.decoder import Attention, Decoder, Holds, Layer, Names, Window
from trace_jax.models.families import Config, _positions, gemma, llama
from trace_jax.trees import Tree

NORMS = {
    "input_layernorm": Holds(["attention_norm"]),
    "post_attention_layernorm": Holds(["attention_out_norm"]),
    "pre_feedforward_layernorm": Holds(["feed_forward_norm"]),
    "post_feedforward_layernorm": Holds(["feed_forward_out_norm"]),
}


def _capped(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class CappedAttention(Attention):
    scaled_width: float  # scores are divided by its root, and not by that of `head_width`
    cap: float | None

    def scaled(self, queries: jax.Array, layer: Layer) -> jax.Array:
        return queries * self.scaled_width**-0.5

    def scores(self, queries_RLGQK: jax.Array, keys_RLGK: jax.Array, layer: Layer) -> jax.Array:
        if not self.cap:
            return super().scores(queries_RLGQK, keys_RLGK, layer)
        return _capped(jnp.einsum("rigqk,rjgk->rgqij", queries_RLGQK, keys_RLGK), self.cap)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"scaled_width": self.scaled_width, "score_cap": self.cap}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Decoder(gemma.GemmaDecoder):
    cap: float | None

    def normed_branch(self, name: str, weights: Tree, x_ND: jax.Array, layer: Layer) -> jax.Array:
        change = super().normed_branch(name, weights, x_ND, layer)
        return self.norm(weights[f"{name}_out_norm"], change)

    def capped(self, products: jax.Array) -> jax.Array:
        return _capped(products, self.cap)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"logit_cap": self.cap}


def decoder(config: Config, window: Window | None) -> Decoder:
    """What Gemma 3 shares with it."""
    config = config.with_defaults(num_key_value_heads=4)
    plain = gemma.decoder(config, config.take("hidden_activation", str, gemma.TANH_GELU), window)
    return dataclasses.replace(
        _Decoder(**vars(plain), cap=config.limit("final_logit_softcapping")),
        attention=CappedAttention(
            **vars(plain.attention),
            scaled_width=config.limit("query_pre_attn_scalar") or 256.0,
            cap=config.limit("attn_logit_softcapping"),
        ),
        names=Names(llama.ATTENTION | llama.FEED_FORWARD | NORMS),
    )


def read(config: Config) -> Decoder:
    config = config.with_defaults(
        sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return decoder(config, _positions.window(config, lambda depth: depth % 2 == 0))
