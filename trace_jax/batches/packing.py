# SHIM
from trace_jax.batches.layout import (
    Batch,  # noqa: F401
    Examples,  # noqa: F401
    Layout,  # noqa: F401
    Packed,  # noqa: F401
    Plan,  # noqa: F401
    Table,  # noqa: F401
    make_layout,  # noqa: F401
    one_to_a_row,  # noqa: F401
)
from trace_jax.batches.sampling import (
    fixed_batches,  # noqa: F401
    fold_batches,  # noqa: F401
)
from trace_jax.devices import split_evenly  # noqa: F401
