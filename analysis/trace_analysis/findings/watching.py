# SHIM
from trace_analysis.findings.changes import changes  # noqa: F401
