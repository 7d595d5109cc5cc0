"""Gemma: Llama, with a scaled embedding and norms whose scales are held less 1."""

import dataclasses

import jax
import jax.numpy as jnp

from trace_jax.batches.layout import Packed
from trace_jax.models.decoder import Decoder, RMSNorm, Window
from trace_jax.models.families import Config, llama
from trace_jax.models.parts import Shape
from trace_jax.trees import Tree

TANH_GELU = "gelu_pytorch_tanh"


class _Norm(RMSNorm):
    def __call__(self, weights: Tree, x: jax.Array) -> jax.Array:
        return super().__call__({"scale": 1 + weights["scale"]}, x)


class GemmaDecoder(Decoder):
    def embedded(self, tables: Tree, inputs: Packed, key: jax.Array | None) -> jax.Array:
        return super().embedded(tables, inputs, key) * self.width**0.5

    def drawn(self, leaf: str, shape: Shape, key: jax.Array) -> jax.Array:
        drawn = super().drawn(leaf, shape, key)
        return jnp.zeros_like(drawn) if leaf.endswith("scale") else drawn


def decoder(config: Config, activation: str, window: Window | None = None) -> Decoder:
    """What every generation shares."""
    config.only("use_bidirectional_attention", False)
    config = config.changed(hidden_act=activation).with_defaults(
        head_dim=256, max_position_embeddings=8192, pad_token_id=0, tie_word_embeddings=True
    )
    plain = llama.decoder(config, llama.attention_bias(config), window=window)
    return dataclasses.replace(GemmaDecoder(**vars(plain)), norm=_Norm(plain.norm.epsilon))


def read(config: Config) -> Decoder:
    named = config.take("hidden_act", str, TANH_GELU)
    activation = TANH_GELU if named == "gelu" else named  # the published configs misname it
    config.only("hidden_activation", activation)  # which some versions read in its place
    return decoder(config.with_defaults(num_key_value_heads=16), activation)
