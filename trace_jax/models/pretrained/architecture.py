# SHIM
from trace_jax.models.families import architecture_of  # noqa: F401
