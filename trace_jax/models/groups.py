# SHIM
from trace_jax.models.parts import (
    DECLARABLE,  # noqa: F401
    KINDS,  # noqa: F401
    Groups,  # noqa: F401
    guess_component,  # noqa: F401
    layer_names,  # noqa: F401
    leaves_of_layer,  # noqa: F401
    owners_of,  # noqa: F401
    piece_shapes,  # noqa: F401
    pieces_of,  # noqa: F401
)
