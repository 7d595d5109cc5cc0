# SHIM
from trace_experiments.spec import Schedule  # noqa: F401
