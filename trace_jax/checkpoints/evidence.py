# SHIM
from trace_jax.checkpoints.optimisers import (
    Witness,  # noqa: F401
    is_misplaced,  # noqa: F401
)
