# SHIM
from trace_data.alchemy import (
    ENCODINGS,  # noqa: F401
    SUPPORT_ORDERS,  # noqa: F401
    alchemy_task,  # noqa: F401
)
