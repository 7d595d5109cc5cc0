# SHIM
from trace_jax.estimators.numerics import after, dot, length, plus, random_signs, times  # noqa: F401
