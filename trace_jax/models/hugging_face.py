# SHIM
from trace_jax.models.huggingface import (
    PretrainedModel,  # noqa: F401
    from_pretrained,  # noqa: F401
    measured_alike,  # noqa: F401
    model_of,  # noqa: F401
    token_ids,  # noqa: F401
)
