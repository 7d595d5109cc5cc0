# SHIM
from trace_analysis.replay.run import (
    LiveLog,  # noqa: F401
    LiveSignals,  # noqa: F401
)
