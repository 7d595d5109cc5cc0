# SHIM
from trace_jax.trees import (
    free_part,  # noqa: F401
    is_free,  # noqa: F401
    of_free_part,  # noqa: F401
    with_free_part,  # noqa: F401
)
