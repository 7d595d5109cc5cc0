# SHIM
from trace_data.formats import (
    FORMATS,  # noqa: F401
    TOKENS,  # noqa: F401
    Files,  # noqa: F401
    check_openings,  # noqa: F401
    files_with_splits,  # noqa: F401
    is_parquet,  # noqa: F401
    read_corpus,  # noqa: F401
)
