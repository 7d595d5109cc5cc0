# SHIM
from trace_analysis.replay.provenance import (
    PROBE_EXAMPLES,  # noqa: F401
    code_of,  # noqa: F401
    declaration_for,  # noqa: F401
    declare_after_use,  # noqa: F401
    identify_model,  # noqa: F401
    needs_correcting,  # noqa: F401
    version_of,  # noqa: F401
)
