# SHIM
from trace_analysis.signals.study import (
    POINT_KINDS,  # noqa: F401
    Points,  # noqa: F401
    PointSettings,  # noqa: F401
    States,  # noqa: F401
    choose_points,  # noqa: F401
    hidden_names,  # noqa: F401
    hidden_points,  # noqa: F401
    in_sample_order,  # noqa: F401
    map_layers,  # noqa: F401
    repeatable_jit,  # noqa: F401
    states_of,  # noqa: F401
    token_points,  # noqa: F401
)
