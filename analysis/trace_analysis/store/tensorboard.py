# SHIM
from trace_analysis.store.export import write_tensorboard  # noqa: F401
