# SHIM
from trace_analysis.store.journal import Index  # noqa: F401
from trace_analysis.store.schemas import LIVE  # noqa: F401
