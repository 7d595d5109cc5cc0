# SHIM
from trace_analysis.findings.roles import token_losses  # noqa: F401
