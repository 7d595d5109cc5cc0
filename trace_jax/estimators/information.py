# SHIM
from trace_jax.estimators.similarity import MIN_ROWS, mutual_information  # noqa: F401
