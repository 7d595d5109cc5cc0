"""Qwen3-MoE: Qwen3, with a mixture of experts in every layer."""

import dataclasses

from trace_jax.models.decoder import Decoder, Names
from trace_jax.models.experts import ROUTER
from trace_jax.models.families import Config, _positions, llama, olmoe, qwen2, qwen3


def read(config: Config) -> Decoder:
    config = config.with_defaults(**qwen2.DEFAULTS, num_key_value_heads=4)
    # Layers are stacked, so none can have a plain feed-forward block.
    config.only("decoder_sparse_step", 1)
    config.only("mlp_only_layers", [])
    config = config.changed(intermediate_size=config.take("moe_intermediate_size", int, 768))
    slides = config.take("use_sliding_window", bool, False)
    plain = qwen3.decoder(config, _positions.window_in_every_layer(config) if slides else None)
    experts = olmoe.experts(config, plain.feed_forward, usual=128)
    modules = llama.NORMED_ATTENTION | experts.modules() | ROUTER | llama.NORMS
    return dataclasses.replace(plain, feed_forward=experts, names=Names(modules))
