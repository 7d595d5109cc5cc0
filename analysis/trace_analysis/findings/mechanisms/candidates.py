# SHIM
from trace_analysis.findings.explanations import (
    by_need,  # noqa: F401
    suspects,  # noqa: F401
    suspicion,  # noqa: F401
)
from trace_analysis.findings.roles import key_of  # noqa: F401
