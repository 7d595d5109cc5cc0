"""The machine that figures are measured on."""

import platform

import jax

from trace_jax import devices


def described() -> str:
    processor = f"{platform.machine()}, {devices.cores()} cores"
    return f"{processor}, {devices.described()}, jax {jax.__version__}"


if __name__ == "__main__":
    print(described())
