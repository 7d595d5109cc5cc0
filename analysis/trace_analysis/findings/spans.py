# SHIM
from trace_analysis.findings.phases import (
    Span,  # noqa: F401
    gathered,  # noqa: F401
)
