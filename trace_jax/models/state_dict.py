# SHIM
from trace_jax.models.model import (
    PyTorchModel,  # noqa: F401
    StateDict,  # noqa: F401
    is_built_in,  # noqa: F401
    starts_saved,  # noqa: F401
)
