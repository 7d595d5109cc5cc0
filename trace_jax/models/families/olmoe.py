"""OLMoE: Llama, with a mixture of experts, OLMo 2's norms of queries and keys, and OLMo's clip."""

import dataclasses

from trace_jax.models.decoder import Decoder, FeedForward, Names
from trace_jax.models.experts import ROUTER, Experts
from trace_jax.models.families import Config, llama, olmo, olmo2


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(olmo.ClippedAttention, olmo2.NormedAttention):
    """It clips what the norms give."""


def experts(config: Config, each: FeedForward, usual: int) -> Experts:
    """`usual` is how many there are in a config that does not say. That has two names."""
    count = config.take("num_experts", int, config.take("num_local_experts", int, usual))
    config.only("num_local_experts", count)
    return Experts(
        **vars(each),
        experts=count,
        chosen=config.take("num_experts_per_tok", int, 8),
        renormalised=config.take("norm_topk_prob", bool, False),
    )


def read(config: Config) -> Decoder:
    config = config.with_defaults(pad_token_id=1, max_position_embeddings=4096)
    config.only("sliding_window", None)  # only flash attention would heed it
    plain = llama.decoder(config, llama.attention_bias(config), epsilon=1e-5)
    attention = _Attention(**vars(plain.attention), norm=plain.norm, clip=config.limit("clip_qkv"))
    mixture = experts(config, plain.feed_forward, usual=64)
    names = Names(llama.NORMED_ATTENTION | ROUTER | mixture.modules() | llama.NORMS)
    return dataclasses.replace(plain, attention=attention, feed_forward=mixture, names=names)
