# SHIM
from trace_jax.estimators.probes import apply_mlp  # noqa: F401
