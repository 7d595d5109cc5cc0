# SHIM
from trace_analysis.findings.changes import controlled  # noqa: F401
