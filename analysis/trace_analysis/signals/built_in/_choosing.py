# SHIM
from trace_analysis.signals.built_in import undefined_if  # noqa: F401
