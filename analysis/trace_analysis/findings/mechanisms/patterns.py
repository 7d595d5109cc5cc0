# SHIM
from trace_analysis.findings.explanations import Patterns  # noqa: F401
from trace_analysis.findings.roles import (
    highest_scores,  # noqa: F401
    patterns_of,  # noqa: F401
)
