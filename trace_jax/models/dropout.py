# SHIM
from trace_jax.models.layers import (
    dropout,  # noqa: F401
    hashed_bits,  # noqa: F401
    mix,  # noqa: F401
)
