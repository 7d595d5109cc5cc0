# SHIM
from trace_jax.checkpoints.torch import (
    NeedsTorch,  # noqa: F401
    as_numpy,  # noqa: F401
    import_torch,  # noqa: F401
)
