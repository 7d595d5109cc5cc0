"""Llama: RMS norms, a gated feed-forward block, rotary positions, and keys that heads may share.

Most later families are this with a few changes.
"""

from trace_jax.errors import require
from trace_jax.models.decoder import (
    Attention,
    Decoder,
    GatedFeedForward,
    Holds,
    Names,
    RMSNorm,
    Window,
)
from trace_jax.models.families import Config, _positions
from trace_jax.models.rotary import Rotary

ATTENTION = {
    "self_attn.q_proj": Holds(["attention/query"]),
    "self_attn.k_proj": Holds(["attention/key"]),
    "self_attn.v_proj": Holds(["attention/value"]),
    "self_attn.o_proj": Holds(["attention/out"], transposed=True),
}
NORMED_ATTENTION = ATTENTION | {
    "self_attn.q_norm": Holds(["attention/query_norm"]),
    "self_attn.k_norm": Holds(["attention/key_norm"]),
}
FEED_FORWARD = {
    "mlp.gate_proj": Holds(["feed_forward/gate"]),
    "mlp.up_proj": Holds(["feed_forward/up"]),
    "mlp.down_proj": Holds(["feed_forward/down"], transposed=True),
}
NORMS = {
    "input_layernorm": Holds(["attention_norm"]),
    "post_attention_layernorm": Holds(["feed_forward_norm"]),
}


def attention_bias(config: Config) -> tuple[str, ...]:
    return ("qkv", "out") if config.take("attention_bias", bool, False) else ()


def _head_width(config: Config) -> int:
    usual = config.take("hidden_size", int) // config.take("num_attention_heads", int)
    return config.take("head_dim", int, usual)


def rotary(config: Config, share: float | None = None) -> Rotary:
    base = config.take("rope_theta", float, 10_000)
    return _positions.rotary(config, _head_width(config), base, share)


def decoder(
    config: Config,
    biased: tuple[str, ...],
    epsilon: float = 1e-6,
    window: Window | None = None,
    share: float | None = None,
) -> Decoder:
    """`biased` is of `qkv`, `out` and `ffn`.

    `epsilon` is for a config that gives none. So is `share`, the part of each head that turns, in a
    family that lets it vary.
    """
    heads, padding = config.take("num_attention_heads", int), config.given.get("pad_token_id")
    require(isinstance(padding, int | None), f"pad_token_id is {padding!r}. Give one id, or null.")
    return Decoder(
        **config.common(),
        attention=Attention(
            heads=heads,
            key_heads=config.take("num_key_value_heads", int, heads),
            head_width=_head_width(config),
            rotary=rotary(config, share),
            biased=tuple(name for name in biased if name != "ffn"),
            dropout=config.take("attention_dropout", float, 0),
            window=window,
        ),
        feed_forward=GatedFeedForward(
            config.take("intermediate_size", int),
            config.activation("hidden_act", "silu"),
            biased="ffn" in biased,
        ),
        norm=RMSNorm(config.take("rms_norm_eps", float, epsilon)),
        names=Names(ATTENTION | FEED_FORWARD | NORMS),
        padding=padding,
    )


def read(config: Config) -> Decoder:
    biased = attention_bias(config)
    return decoder(config, (*biased, "ffn") if config.take("mlp_bias", bool, False) else biased)
