# SHIM
from trace_data.descriptions import (
    described,  # noqa: F401
    event_meanings,  # noqa: F401
)
