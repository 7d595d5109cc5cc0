# SHIM
from trace_analysis.findings.seeds import (
    Event,  # noqa: F401
    turn_name,  # noqa: F401
)
