# SHIM
from trace_analysis.findings.records import (
    Candidate,  # noqa: F401
    Example,  # noqa: F401
    Explanation,  # noqa: F401
    Gain,  # noqa: F401
    LabelShare,  # noqa: F401
    Moment,  # noqa: F401
    Passage,  # noqa: F401
    Shift,  # noqa: F401
    Token,  # noqa: F401
    TokenGroup,  # noqa: F401
    TokenGroups,  # noqa: F401
)
