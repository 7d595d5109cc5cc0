"""Gemma 3: Gemma 2, with Qwen3's norms of queries and keys in place of the cap on scores.

Five layers of six have a window, and a rotary scheme of their own.
"""

import dataclasses

from trace_jax.models.decoder import Decoder, Names
from trace_jax.models.families import Config, _positions, gemma2, llama, qwen3
from trace_jax.models.families._positions import FULL, SLIDING

# Inside a multimodal config, every option that has its default is left out, even a size.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(qwen3.NormedAttention, gemma2.CappedAttention):
    pass


def read(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    config.only("attn_logit_softcapping", None)  # transformers takes one, and does not apply it
    period = config.take("sliding_window_pattern", int, 6)
    if window := _positions.window(config, lambda depth: (depth + 1) % period != 0):
        base = config.take("rope_local_base_freq", float, 10_000)
        sliding = _positions.of_layer_type(config, SLIDING, base)
        window = window._replace(rotary=llama.rotary(sliding))
    full = _positions.of_layer_type(config, FULL, config.take("rope_theta", float, 1_000_000))
    plain = gemma2.decoder(full.changed(attn_logit_softcapping=None), window)
    return dataclasses.replace(
        plain,
        attention=_Attention(**vars(plain.attention), norm=plain.norm),
        names=Names(llama.NORMED_ATTENTION | llama.FEED_FORWARD | gemma2.NORMS),
    )
