"""Finding a signal: a built-in one by its name, and a user's function by `module:function`.

A user's signal may bear any name. One with a built-in's name takes that one's place in the call
that gives it, so adding a built-in signal breaks no program.
"""

import functools
import hashlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from trace_analysis.signals import built_in
from trace_analysis.signals.on_skill import on_skill
from trace_analysis.signals.signal import Signal, with_settings
from trace_analysis.signals.study import Unavailable
from trace_data import Event, Skill, Split, Task
from trace_data.task import EXACT
from trace_jax.errors import TraceError, require, unknown

SignalSpec = str | Signal | Callable[..., Any]

DEFAULT = ("performance", "curvature", "dimension", "probes", "weights")
_MEASURE_ARGUMENTS = 5
_USED_FOLDERS: set[Path] = set()


def _built_in_makers() -> dict[str, Callable[[Task], Signal]]:
    """A built-in signal `x` is a function `x(task)` that its module names in `SIGNALS`."""
    makers: dict[str, Callable[[Task], Signal]] = {}
    for found in pkgutil.iter_modules(built_in.__path__):
        module = importlib.import_module(f"{built_in.__name__}.{found.name}")
        makers |= {name: getattr(module, name) for name in getattr(module, "SIGNALS", ())}
    return dict(sorted(makers.items()))


_MAKERS = _built_in_makers()
BUILT_IN = tuple(_MAKERS)


def is_ours(signal: Signal) -> bool:
    """Whether it is built in. Its name cannot tell, since a user's signal may bear any name."""
    module = getattr(signal.measure, "__module__", None) or ""
    return signal.name in BUILT_IN and module.startswith(f"{built_in.__name__}.")


def _import_from(folder: Path) -> None:
    """Put `folder` first on the import path, as running a script in it would.

    `v1/net.py` and `v2/net.py` may each import a `layers.py` of their own, and Python would give
    the first one's to both. So a module from another such folder is forgotten if this has its name.
    """
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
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
    """The module is a dotted name, looked for in the working directory first, or a `.py` path.

    Only what a user types is ever imported, never what a run folder names.
    """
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


def find(spec: str) -> Callable[..., Any]:
    if ":" not in spec and "@" in spec:
        name, _, skill = spec.partition("@")
        return functools.partial(on_skill, find(name), skill)
    if ":" in spec:
        return import_function(spec)
    if spec not in BUILT_IN:
        raise unknown("signal", spec, BUILT_IN)
    return _MAKERS[spec]


def _build(spec: SignalSpec, task: Task) -> Signal:
    source = find(spec) if isinstance(spec, str) else spec
    if isinstance(source, Signal):
        return source
    if len(inspect.signature(source).parameters) == _MEASURE_ARGUMENTS:
        return Signal(source.__name__, source)
    signal = source(task)
    require(isinstance(signal, Signal), f"{spec} must return a trace_analysis.Signal.")
    return signal


def default_signal(name: str) -> Signal:
    """A built-in signal, as it is made for a task that has all that any of them needs."""
    split = Split(np.zeros((1, 1), int), np.zeros(1, int), annotations={"label": np.zeros(1)})
    task = Task(
        {"train": split, "val": split},
        labels={"label": [""]},
        events=[Event(EXACT, EXACT)],
        skills=[Skill("skill", split)],
    )
    return _build(name, task)


def default_settings(name: str) -> Any:
    return default_signal(name).settings


def configured(signal: Signal, settings: Mapping[str, Any]) -> Signal:
    """With those of `settings`, from `signal.field` to value, that are its own."""
    prefix = f"{signal.name}."
    own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
    return with_settings(signal, own)


def resolve(
    specs: Sequence[SignalSpec], task: Task, settings: Mapping[str, Any]
) -> tuple[list[Signal], dict[str, str]]:
    """The signals with `settings` applied, and why any are skipped."""
    signals, skipped, sources = {}, {}, dict[str, SignalSpec]()
    for spec in specs:
        try:
            signal = _build(spec, task)
        except Unavailable as reason:
            skipped[spec if isinstance(spec, str) else getattr(spec, "__name__", "")] = str(reason)
            continue
        first = sources.setdefault(signal.name, spec)
        require(
            first == spec and getattr(first, "data", None) is getattr(spec, "data", None),
            f"Two of the signals are named {signal.name!r}. Rename one.",
        )
        signals[signal.name] = configured(signal, settings)
    return list(signals.values()), skipped
