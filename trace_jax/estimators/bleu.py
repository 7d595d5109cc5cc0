# SHIM
from trace_jax.estimators.sampling import bleu  # noqa: F401
