# SHIM
from trace_jax.checkpoints.trajectory import read_live  # noqa: F401
