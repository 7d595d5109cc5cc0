# SHIM
from trace_data.alchemy.episodes import chemistries  # noqa: F401
