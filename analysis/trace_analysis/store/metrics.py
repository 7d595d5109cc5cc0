# SHIM
from trace_analysis.store.results import Array, Key, Measured, Metrics, Result, Row, Series, collect  # noqa: F401
