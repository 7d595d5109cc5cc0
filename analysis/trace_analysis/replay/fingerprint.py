"""What can be told of a user's function without running it.

Its fingerprint is a hash of its bytecode and of the values that it reads. Its sources are what it
may depend on besides: the user's files, and the installed packages. Keys hold fingerprints, so the
way that one is taken is part of the format.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from absl import flags

from trace_jax import trees

PACKAGES = "installed packages"  # the one source that is no file
_OUR_PACKAGES = ("trace_jax", "trace_data", "trace_analysis", "trace_experiments")
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic, np.dtype)
_is_watching = contextvars.ContextVar("is_watching", default=False)
_opened: set[str] = set()


def fingerprint(value: Any) -> str:
    """A hash of a value and of all that it is made of, the same in every process."""
    hasher = hashlib.sha256()
    places: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id from being reused
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, _ATOMS):
            hasher.update(f"{item!r};".encode())
        elif id(item) in places:
            hasher.update(f"@{places[id(item)][0]};".encode())
        else:
            # Equal tuples may or may not be one object, and cannot hold themselves.
            if not isinstance(item, tuple | frozenset):
                places[id(item)] = len(places), item
            parts = _parts(item)
            hasher.update(f"{len(parts)}:".encode())
            waiting += parts
    return hasher.hexdigest()[:16]


def _is_library_file(file: str, module_name: str) -> bool:
    """A library's code is taken as fixed, and is known by its name."""
    return (
        module_name.partition(".")[0] in (*_OUR_PACKAGES, *sys.builtin_module_names)
        or bool({"site-packages", "dist-packages"} & set(Path(file).parts))
        or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
        or file.startswith("<frozen")
    )


def _is_library(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return module_name != "__main__" and _is_library_file(file, module_name)


def _names_used(code: CodeType) -> set[str]:
    """Globals and attributes alike, also in the functions that it defines."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_used, inner))


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the enclosing function never assigned it
        return None


def _with_members(values: list[Any], names: list[str]) -> list[Any]:
    """`values`, and whichever of `names` they hold, as in `config.SCALE` or `FLAGS.scale`."""
    found = list(values)
    for value in found:  # it grows as submodules turn up
        if isinstance(value, flags.FlagValues):
            found += [value[name].value for name in names if name in value]
        elif isinstance(value, ModuleType) and not _is_library(value.__name__):
            members = [vars(value)[name] for name in names if name in vars(value)]
            found += [
                m for m in members if not any(m is seen for seen in found if inspect.ismodule(m))
            ]
    return found


def _function_parts(function: FunctionType) -> list[Any]:
    captured = [_cell_value(cell) for cell in function.__closure__ or ()]
    defaults = [function.__defaults__, function.__kwdefaults__]
    if _is_library_file(function.__code__.co_filename, function.__globals__.get("__name__", "")):
        return [function.__qualname__, defaults, captured]
    names = sorted(_names_used(function.__code__))
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    if {"environ", "getenv"}.intersection(names):
        texts = [text for text in function.__code__.co_consts if isinstance(text, str)]
        read += [os.environ[text] for text in texts if text in os.environ]
    return [function.__code__, defaults, vars(function), _with_members([*captured, *read], names)]


def _class_parts(kind: type) -> list[Any]:
    if _is_library(kind.__module__):
        return [kind.__qualname__]
    members = {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    }
    return [kind.__name__, kind.__bases__, members]


def _state_parts(value: Any) -> list[Any]:
    """Any other object, as Python would copy it. A `repr` may leave most of a table out."""
    try:
        recipe = value.__reduce_ex__(2)
    except TypeError:  # it cannot be copied, as a lock or a file cannot
        return [type(value), repr(value).partition(" at 0x")[0], getattr(value, "__dict__", None)]
    if isinstance(recipe, str):
        return [recipe]
    # The parts of a recipe after the first three are iterators.
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]


def _parts(value: Any) -> list[Any]:
    """What `value` is made of."""
    if inspect.ismodule(value):
        return [value.__name__ if _is_library(value.__name__) else "module"]
    # These hold the command line and the global random state, which differ in every process.
    if isinstance(value, flags.FlagValues) or value is np.random.random.__self__:  # type: ignore[attr-defined]
        return []
    if inspect.isclass(value):
        return _class_parts(value)
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return [getattr(value, part, None) for part in ("fun", "jvp", "fwd", "bwd")]
    if isinstance(value, np.ma.MaskedArray):
        return [value.data, np.ma.getmaskarray(value)]
    if isinstance(value, staticmethod | classmethod) or (
        callable(value) and hasattr(value, "__wrapped__")
    ):
        return [value.__wrapped__]
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(trees.without_keys(value))
        return [array.tolist() if array.dtype == object else trees.digest(array)]
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return [type(value), fields | getattr(value, "__dict__", {})]
    if isinstance(value, Mapping):
        return [type(value), *(part for item in value.items() for part in item)]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value) in (list, tuple):
        return list(value)
    if isinstance(value, list | tuple):
        return [*value, type(value)]
    return _state_parts(value)


def source_digest(source: str) -> str | None:
    """None for a file that is not on this machine, or that only describes a running process."""
    if source == PACKAGES:
        names = sorted(path.name for path in Path(sysconfig.get_path("purelib")).glob("*-info"))
        return hashlib.sha256(repr(names).encode()).hexdigest()[:16]
    if source.startswith(("/proc/", "/sys/")) or not Path(source).is_file():
        return None
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def users_sources() -> dict[str, str]:
    """The digest of each, for the user's files that were imported or that a signal has read."""
    modules = list(sys.modules.items())
    files = {getattr(module, "__dict__", {}).get("__file__"): name for name, module in modules}
    files |= {path: "" for path in list(_opened) if not path.endswith(".pyc")}
    own = [x for x, name in files.items() if isinstance(x, str) and not _is_library_file(x, name)]
    return {source: digest for source in (*own, PACKAGES) if (digest := source_digest(source))}


@contextlib.contextmanager
def watching_files() -> Iterator[None]:
    """Note the files that this thread reads, as a user's signal does a list of words."""
    _listen()
    token = _is_watching.set(True)
    try:
        yield
    finally:
        _is_watching.reset(token)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note_opening)


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _is_watching.get():
        path, _, flags = arguments
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            _opened.add(str(Path(os.fsdecode(path)).absolute()))
