# SHIM
from trace_jax.estimators.numerics import largest_singular_value, squared_distance  # noqa: F401
