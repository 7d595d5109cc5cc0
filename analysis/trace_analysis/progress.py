# SHIM
from trace_data.progress import progress_bar, say_beside_progress  # noqa: F401
