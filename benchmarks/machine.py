"""The machine that figures are measured on."""

import platform

import jax

from trace_jax import devices
from trace_jax.host import cores


def described() -> str:
    processor = f"{platform.machine()}, {cores()} cores"
    return f"{processor}, {devices.described()}, jax {jax.__version__}"


if __name__ == "__main__":
    print(described())
