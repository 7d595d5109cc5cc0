# SHIM
from trace_jax.checkpoints.huggingface import is_hub  # noqa: F401
