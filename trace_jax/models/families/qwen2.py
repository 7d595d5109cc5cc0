"""Qwen2: Llama, with biases on the queries, keys and values alone."""

from trace_jax.models.decoder import Decoder
from trace_jax.models.families import Config, llama


def refuse_sliding_window(config: Config) -> None:
    config.only("use_sliding_window", False)
    config.only("layer_types", ["full_attention"] * config.take("num_hidden_layers", int))


def read(config: Config) -> Decoder:
    refuse_sliding_window(config)
    return llama.decoder(config, biased=("qkv",))
