# SHIM
from trace_analysis.findings.landmarks.search import Kind  # noqa: F401
