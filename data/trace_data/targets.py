# SHIM
from trace_data.descriptions import (
    Word,  # noqa: F401
    in_context,  # noqa: F401
    passage,  # noqa: F401
    token_text,  # noqa: F401
)
from trace_data.task import (
    REPETITION,  # noqa: F401
    Labels,  # noqa: F401
    inherited_annotations,  # noqa: F401
    predicts_next_token,  # noqa: F401
    target_annotations,  # noqa: F401
    target_labels,  # noqa: F401
    token_inputs,  # noqa: F401
)
