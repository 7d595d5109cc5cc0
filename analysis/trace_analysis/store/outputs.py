# SHIM
from trace_analysis.store.export import Outputs, figure_file, page_of  # noqa: F401
