# SHIM
from trace_jax.batches.sampling import Stream  # noqa: F401
