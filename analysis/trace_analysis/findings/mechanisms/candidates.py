# SHIM
from trace_analysis.findings.explanations import (
    suspects,  # noqa: F401
    suspicion,  # noqa: F401
)
