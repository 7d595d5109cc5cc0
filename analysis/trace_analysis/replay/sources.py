# SHIM
from trace_analysis.replay.fingerprint import watching_files  # noqa: F401
