# SHIM
from trace_launch.config import (
    PRESETS,  # noqa: F401
    preset,  # noqa: F401
)
