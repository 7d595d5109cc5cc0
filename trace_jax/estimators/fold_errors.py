# SHIM
from trace_jax.estimators.operators import curvature_influences  # noqa: F401
from trace_jax.estimators.sampling import mean_and_influences, over_folds  # noqa: F401
