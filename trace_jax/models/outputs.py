# SHIM
from trace_jax.models.model import (
    described,  # noqa: F401
    is_array,  # noqa: F401
    logits_in,  # noqa: F401
    required_logits,  # noqa: F401
)
