# SHIM
from trace_analysis.findings.tokens import (
    are_learned,  # noqa: F401
    falls_of,  # noqa: F401
    groups_of,  # noqa: F401
)
