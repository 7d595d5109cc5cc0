# SHIM
from trace_data.token_ids import induction_task  # noqa: F401
