# SHIM
from trace_data.absynth import PAPERS_TOKENS  # noqa: F401
