# SHIM
from trace_data.absynth import generate_corpus  # noqa: F401
