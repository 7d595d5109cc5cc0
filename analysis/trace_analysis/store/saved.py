# SHIM
from trace_analysis.store.folder import (  # noqa: F401  # noqa: F401
    has_checkpoints,
    own_checkpoints,
    read_state,
    state_steps,
    state_tree,
)
