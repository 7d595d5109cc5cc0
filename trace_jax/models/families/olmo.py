"""OLMo 1: Llama, with layer norms that have no weights, and clipped queries, keys and values."""

import dataclasses
from typing import Any

import jax

from trace_jax.models.decoder import Attention, Decoder, LayerNorm, Names, Shapes
from trace_jax.models.families import Config, llama
from trace_jax.models.parts import Groups
from trace_jax.trees import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClippedAttention(Attention):
    clip: float | None

    def projected(self, weights: Tree, name: str, x_ND: jax.Array) -> jax.Array:
        found = super().projected(weights, name, x_ND)
        return found.clip(-self.clip, self.clip) if self.clip else found

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"clip": self.clip}


class _Norm(LayerNorm):
    def __call__(self, weights: Tree, x: jax.Array) -> jax.Array:
        return super().__call__({"scale": 1, "bias": 0}, x)

    def shapes(self, width: int) -> Shapes:
        return {}


class _Decoder(Decoder):
    def groups(self) -> Groups:
        groups = {kind: dict(members) for kind, members in super().groups().items()}
        groups["layer"]["head"] = groups["component"]["head"]
        del groups["component"]["norm"]
        return groups


def read(config: Config) -> Decoder:
    plain = llama.decoder(config.with_defaults(pad_token_id=1), llama.attention_bias(config))
    return dataclasses.replace(
        _Decoder(**vars(plain)),
        attention=ClippedAttention(**vars(plain.attention), clip=config.limit("clip_qkv")),
        norm=_Norm(1e-5),
        names=Names(llama.ATTENTION | llama.FEED_FORWARD),
    )
