# SHIM
from trace_analysis.store.schemas import ALWAYS_KEYED, keyed_settings, result_key  # noqa: F401
