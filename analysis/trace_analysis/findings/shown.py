# SHIM
from trace_analysis.findings.glossary import (
    PLACE,  # noqa: F401
    belongs,  # noqa: F401
    keys_named,  # noqa: F401
    references_of,  # noqa: F401
)
from trace_analysis.findings.roles import (
    plots_of,  # noqa: F401
    scores_of,  # noqa: F401
    undrawn_metrics,  # noqa: F401
)
