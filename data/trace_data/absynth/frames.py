# SHIM
from trace_data.absynth.grammar import (
    FRAMES,  # noqa: F401
    Frame,  # noqa: F401
    read_frames,  # noqa: F401
)
