# SHIM
from trace_analysis.findings.records import (
    Explanation,  # noqa: F401
    Moment,  # noqa: F401
)
