# SHIM
from trace_experiments.manifest import (
    model_program,  # noqa: F401
    optimiser_program,  # noqa: F401
    statistics_of,  # noqa: F401
)
