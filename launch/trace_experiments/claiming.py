# SHIM
from trace_experiments.manifest import (
    check_record,  # noqa: F401
    check_training,  # noqa: F401
    claim,  # noqa: F401
    remember_checkpoints,  # noqa: F401
)
