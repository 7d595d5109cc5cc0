"""Phi-3 and Phi-4: Llama, with joined projections, a window, and LongRoPE on part of each head."""

import dataclasses

from trace_jax.models.decoder import Decoder, Holds, Names
from trace_jax.models.families import Config, _positions, llama

# The published configs name these in `auto_map`. transformers runs its own in their place.
PUBLISHED_CODE = ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")
_MODULES = {
    "self_attn.o_proj": Holds(["attention/out"], transposed=True),
    "self_attn.qkv_proj": Holds(["attention/query", "attention/key", "attention/value"]),
    "mlp.gate_up_proj": Holds(["feed_forward/gate", "feed_forward/up"]),
    "mlp.down_proj": Holds(["feed_forward/down"], transposed=True),
    **llama.NORMS,
}


def read(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=4096, pad_token_id=32_000)
    rope = _positions.rope_of(config)
    if _positions.rope_type(rope) in ("su", "yarn"):  # its earlier names in this family
        rope = rope.changed(rope_type="longrope")
    rope = rope.changed(**{_positions.ORIGINAL: config.take(_positions.ORIGINAL, int, 4096)})
    plain = llama.decoder(
        config.changed(rope_scaling=rope.given),
        biased=(),
        epsilon=1e-5,
        window=_positions.window_in_every_layer(config),
        share=config.take("partial_rotary_factor", float, 1),
    )
    dropout = config.take("resid_pdrop", float, 0)  # transformers never applies `embd_pdrop`
    return dataclasses.replace(plain, names=Names(_MODULES), update_dropout=dropout)
