# SHIM
from trace_jax.estimators.attention import Ablations, ablated, ablations_of, head_names, summed  # noqa: F401
