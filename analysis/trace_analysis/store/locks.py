# SHIM
from trace_analysis.store.folder import replaying  # noqa: F401
