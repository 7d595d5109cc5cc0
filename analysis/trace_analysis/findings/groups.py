# SHIM
from trace_analysis.findings.comparison import (
    Group,  # noqa: F401
    Names,  # noqa: F401
    declared_group,  # noqa: F401
    found_groups,  # noqa: F401
)
