# SHIM
from trace_jax.devices import (
    ACCELERATOR,  # noqa: F401
    CPU,  # noqa: F401
    Hardware,  # noqa: F401
    described,  # noqa: F401
    platform,  # noqa: F401
)
from trace_jax.devices import HARDWARE_VARIABLE as VARIABLE  # noqa: F401
from trace_jax.devices import current_hardware as current  # noqa: F401
