# SHIM
from trace_jax.checkpoints.discover import (
    numbered_folders,  # noqa: F401
    step_called,  # noqa: F401
)
