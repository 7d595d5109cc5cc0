# SHIM
from trace_jax.checkpoints.discover import TRAINER_STATE  # noqa: F401
from trace_jax.checkpoints.read import (
    CONFIG,  # noqa: F401
    is_model_folder,  # noqa: F401
    read_json,  # noqa: F401
    read_tree,  # noqa: F401
    recorded_digest,  # noqa: F401
    stamp,  # noqa: F401
)
from trace_jax.errors import DamagedCheckpoint  # noqa: F401
