# SHIM
from trace_jax.estimators.lanczos import histogram, quadrature, spectrum_summary  # noqa: F401
