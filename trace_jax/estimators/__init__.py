"""One module for each mathematical idea. They take arrays, losses or matrix-vector products."""

from trace_jax.estimators.numerics import at_least_float32, full_precision, norm  # noqa: F401  # SHIM
from trace_jax.estimators.sampling import Estimate, mean_and_stderr  # noqa: F401  # SHIM
