# SHIM
from trace_jax.checkpoints.huggingface import (
    Source,  # noqa: F401
    beside_weights,  # noqa: F401
    config_of,  # noqa: F401
    configs_in,  # noqa: F401
    located,  # noqa: F401
    required_config,  # noqa: F401
)
