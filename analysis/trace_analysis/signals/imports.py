"""A user's function from `module:function`. Only what a user types is ever imported."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trace_jax.errors import TraceError, require, unknown

_USED_FOLDERS: set[Path] = set()


def _import_from(folder: Path) -> None:
    """Put `folder` first on the import path, as running a script in it would.

    `v1/net.py` and `v2/net.py` may each import a `layers.py` of their own, and Python would give
    the first one's to both. So a module from another such folder is forgotten if this has its name.
    """
    for name, module in list(sys.modules.items()):
        top, file = (
            name.partition(".")[0],
            Path(getattr(module, "__dict__", {}).get("__file__") or ""),
        )
        if any(
            file == other / f"{top}.py" or file.is_relative_to(other / top)
            for other in _USED_FOLDERS - {folder}
        ) and ((folder / f"{top}.py").exists() or (folder / top).is_dir()):
            del sys.modules[name]
    _USED_FOLDERS.add(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _module_of_file(path: Path) -> ModuleType:
    """Named by its path and text, so two files of one name, or one edited, are never confused."""
    _import_from(path.parent)
    text = path.read_bytes()
    name = f"_{hashlib.sha256(bytes(path) + text).hexdigest()[:12]}_{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up here
        module.__file__ = str(path)
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_function(spec: str) -> Any:
    """The module is a dotted name, looked for in the working directory first, or a `.py` path."""
    name, _, function = spec.rpartition(":")
    require(name and function, f"{spec!r} must read module:function or path/to/file.py:function.")
    try:
        if name.endswith(".py"):
            require(Path(name).is_file(), f"{spec}: there is no file {name}. Check the path.")
            module = _module_of_file(Path(name).resolve())
        else:
            _import_from(Path.cwd())
            module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TraceError(
            f"{spec}: {error}. Install it, run from the folder that holds it, or give the "
            "file's path."
        ) from error
    if not hasattr(module, function):
        raise unknown(f"function in {name}", function, [n for n in vars(module) if n[0] != "_"])
    return getattr(module, function)
