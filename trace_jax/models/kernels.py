# SHIM
from trace_jax.models.layout import (
    NO_MATRIX,  # noqa: F401
    Kernel,  # noqa: F401
    kernels_of,  # noqa: F401
    matrices_of,  # noqa: F401
)
