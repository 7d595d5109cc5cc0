"""A path that the user gave."""

import re
from pathlib import Path

from trace_jax.errors import require


def local_path(path: str | Path) -> Path:
    """`Path` would take `gs://bucket` for a folder named `gs:`."""
    require(
        not re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)),
        f"{path} is a URL, and only folders on this machine are read and written. Mount the "
        "storage, or give a local folder and copy it.",
    )
    return Path(path).expanduser().resolve()
