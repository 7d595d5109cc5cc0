# SHIM
from trace_analysis.findings.description import (
    Wording,  # noqa: F401
    wording_of,  # noqa: F401
)
