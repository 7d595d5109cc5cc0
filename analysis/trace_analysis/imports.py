"""A user's function from `module:function`. Only what a user types is ever imported."""

import importlib
import sys
from pathlib import Path
from typing import Any

from trace_jax.errors import TraceError, require, unknown


def import_function(spec: str) -> Any:
    """The module is a dotted name, looked for in the working directory first, or a `.py` path."""
    name, _, function = spec.rpartition(":")
    require(name and function, f"{spec!r} must read module:function or path/to/file.py:function.")
    folder = Path.cwd()
    if name.endswith(".py"):
        require(Path(name).is_file(), f"{spec}: there is no file {name}. Check the path.")
        folder, name = Path(name).resolve().parent, Path(name).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TraceError(
            f"{spec}: {error}. Install it, run from the folder that holds it, or give the "
            "file's path."
        ) from error
    if not hasattr(module, function):
        raise unknown(f"function in {name}", function, [n for n in vars(module) if n[0] != "_"])
    return getattr(module, function)
