# SHIM
from trace_analysis.store.export import array_names, data_array  # noqa: F401
