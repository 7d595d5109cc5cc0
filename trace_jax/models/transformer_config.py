"""The settings of the built-in transformer."""

import dataclasses

from trace_jax.errors import require
from trace_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class TransformerConfig(Settings):
    """The defaults are TRACE's small model."""

    layers: int = setting(1, "Transformer layers.", least=1)
    width: int = setting(64, "Size of a hidden state.", least=2)
    heads: int = setting(2, "Attention heads.", least=1)
    ffn: int = setting(128, "Feed-forward width; 0 removes the block.", least=0)
    dropout: float = setting(0.1, "Dropout rate in training.", least=0, below=1)
    embedding_scale: float = setting(1.0, "Factor on the N(0, 1) embeddings.", above=0)
    identical_layers: bool = setting(False, "Start every layer from the same weights.")
    mask: str = setting(
        "causal",
        "'inverted' is a control that leaks: positions see later tokens, not earlier ones.",
        choices=("causal", "inverted"),
    )
    precision: str = setting(
        "float32",
        "Of the products in training. On a recent GPU, float32 rounds their factors to TF32's 10 "
        "bits, and full_float32 does not. Weights and measurements are always in full float32.",
        choices=("float32", "full_float32", "bfloat16"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width % self.heads == 0 and self.width % 2 == 0,
            f"width {self.width} must be even and a multiple of heads ({self.heads}).",
        )
