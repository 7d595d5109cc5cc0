# SHIM
from trace_analysis.replay.meter import Meters  # noqa: F401
