"""The machine that figures are measured on."""

import platform
import re
from pathlib import Path

from trace_jax.host import cores


def described() -> str:
    """JAX is imported only here, so that the driver holds no device while contenders run."""
    import jax

    from trace_jax import devices

    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text() if details.exists() else "")
    processor = f"{named[1] if named else platform.machine()}, {cores()} cores"
    return f"{processor}, {devices.described()}, jax {jax.__version__}"


if __name__ == "__main__":
    print(described())
