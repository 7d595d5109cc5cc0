# SHIM
from trace_jax.estimators.learning_coefficient import Sampler, refined_coefficients  # noqa: F401
