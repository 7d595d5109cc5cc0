# SHIM
from trace_analysis.findings.description import (
    About,  # noqa: F401
    about,  # noqa: F401
    settings_of,  # noqa: F401
)
