"""Mistral: Llama with no biases, and a sliding window."""

from trace_jax.models.decoder import Decoder
from trace_jax.models.families import Config, _positions, llama


def read(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    # transformers loads one that has `layer_types` as Ministral, which differs in nothing else.
    window = _positions.window(config, lambda _: config.given["sliding_window"] is not None)
    return llama.decoder(config, biased=(), window=window)
