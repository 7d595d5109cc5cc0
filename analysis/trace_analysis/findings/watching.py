# SHIM
from trace_analysis.findings.changes import (
    ENOUGH_POINTS,  # noqa: F401
    changes,  # noqa: F401
)
