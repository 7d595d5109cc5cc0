# SHIM
from trace_jax.estimators.hessian import AGREES, ProductCheck, rounding_warning  # noqa: F401
