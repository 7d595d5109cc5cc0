# SHIM
from trace_jax.training.optimiser import (
    TrainState,  # noqa: F401
    Updater,  # noqa: F401
)
