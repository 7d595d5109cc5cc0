# SHIM
from trace_data.absynth.grammar import SIZES  # noqa: F401
