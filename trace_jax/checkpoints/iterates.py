# SHIM
from trace_jax.checkpoints.optimisers import (
    copies_in,  # noqa: F401
    evaluated,  # noqa: F401
    with_frozen_copies,  # noqa: F401
)
