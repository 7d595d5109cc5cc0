# SHIM
from trace_jax.checkpoints.trainer import BASE_STAMP as STAMP  # noqa: F401
from trace_jax.checkpoints.trainer import with_base  # noqa: F401
