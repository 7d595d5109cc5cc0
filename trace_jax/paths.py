# SHIM
from trace_jax.errors import local_path  # noqa: F401
