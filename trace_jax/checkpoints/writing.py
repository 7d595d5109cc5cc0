# SHIM
from trace_jax.checkpoints.write import StepWriter  # noqa: F401
