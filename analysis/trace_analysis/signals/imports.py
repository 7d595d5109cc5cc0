# SHIM
from trace_analysis.signals.registry import import_function  # noqa: F401
