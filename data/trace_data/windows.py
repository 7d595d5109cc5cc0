# SHIM
from trace_data.token_ids import (
    AS_WRITTEN,  # noqa: F401
    NOT_ITS_SPLITS,  # noqa: F401
    OPENED,  # noqa: F401
    SAMPLED,  # noqa: F401
    WINDOW,  # noqa: F401
)
