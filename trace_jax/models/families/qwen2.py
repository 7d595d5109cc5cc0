"""Qwen2: Llama, with biases on the queries, keys and values alone, and perhaps a window."""

from typing import Any

from trace_jax.errors import require
from trace_jax.models.decoder import Decoder, Window
from trace_jax.models.families import Config, _positions, llama

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


class _WithNoContextGiven(Decoder):
    def identity(self) -> dict[str, Any]:
        """Stored results of such a model are keyed by Llama's context."""
        return super().identity() | {"context": 2048}


def window(config: Config) -> Window | None:
    """The first `max_window_layers` have none."""
    is_used = config.take("use_sliding_window", bool, False)
    has_one = is_used and config.given["sliding_window"] is not None
    found = _positions.window(
        config, lambda depth: has_one and depth >= config.take("max_window_layers", float, 28)
    )
    require(is_used or not found, "layer_types has a window, and use_sliding_window not. Mend it.")
    return found


def read(config: Config) -> Decoder:
    kind = Decoder if "max_position_embeddings" in config.given else _WithNoContextGiven
    # transformers cannot run its own default with other numbers of heads.
    key_heads = None if config.take("num_attention_heads", int) % 32 else 32
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=key_heads)
    return kind(**vars(llama.decoder(config, biased=("qkv",), window=window(config))))
