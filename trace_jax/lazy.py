"""A package's public names, imported when they are first used.

Importing JAX takes seconds, and commands such as `--help` need only a few of the modules.
"""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def exported(
    package: str, names: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__getattr__` and `__dir__`, from the `names` in each of its modules."""
    homes = {name: module for module, own in names.items() for name in own}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find, lambda: sorted({*vars(sys.modules[package]), *homes})
