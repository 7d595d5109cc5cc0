# SHIM
from trace_analysis.replay.compile import Runner  # noqa: F401
