# SHIM
from trace_analysis.analysing import Monitor  # noqa: F401
