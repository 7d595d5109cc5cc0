# SHIM
from trace_jax.models import decoder  # noqa: F401
