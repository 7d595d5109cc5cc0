# SHIM
from trace_analysis.selection import scaled_settings  # noqa: F401
