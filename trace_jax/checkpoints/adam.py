# SHIM
from trace_jax.checkpoints.optimisers import (
    AdamState,  # noqa: F401
    NotAdam,  # noqa: F401
    adam_in,  # noqa: F401
)
