"""From the names and functions that a user gives to `Signal`s with their settings."""

import dataclasses
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trace_analysis.signals import built_in
from trace_analysis.signals.imports import import_function
from trace_analysis.signals.signal import Signal, Unavailable
from trace_data import Event, Split, Task
from trace_data.task import EXACT
from trace_jax.errors import require, unknown
from trace_jax.settings import parse_like

SignalSpec = str | Signal | Callable[..., Any]


def _built_in_makers() -> dict[str, Callable[[Task], Signal]]:
    """The functions in each module's `SIGNALS`, or else the one that has the module's name."""
    makers = []
    for found in pkgutil.iter_modules(built_in.__path__):
        module = importlib.import_module(f"{built_in.__name__}.{found.name}")
        namesake = getattr(module, found.name, None)
        if hasattr(module, "SIGNALS"):
            makers += [getattr(module, x) if isinstance(x, str) else x for x in module.SIGNALS]
        elif getattr(namesake, "__module__", None) == module.__name__:
            makers.append(namesake)
    return dict(sorted({maker.__name__: maker for maker in makers}.items()))


_MAKERS = _built_in_makers()
BUILT_IN = tuple(_MAKERS)
DEFAULT = ("performance", "curvature", "dimension", "probes", "weights")
SECOND_ORDER = ("curvature", "curvature_detail", "density", "sharpness")  # use Hessian products
_MEASURE_ARGUMENTS = 5


def is_ours(signal: Signal) -> bool:
    """Whether it is built in. Its name cannot tell, since a user's signal may bear any name."""
    module = getattr(signal.measure, "__module__", None) or ""
    return signal.name in BUILT_IN and module.startswith(f"{built_in.__name__}.")


def find(spec: str) -> Callable[..., Any]:
    if ":" in spec:
        return import_function(spec)
    if spec not in BUILT_IN:
        raise unknown("signal", spec, BUILT_IN)
    return _MAKERS[spec]


def default_settings(name: str) -> Any:
    """Of a built-in signal, as it is made for a task that has all that any of them needs."""
    split = Split(np.zeros((1, 1), int), np.zeros(1, int), annotations={"label": np.zeros(1)})
    task = Task(
        {"train": split, "val": split}, labels={"label": [""]}, events=[Event(EXACT, EXACT)]
    )
    return find(name)(task).settings


def _build(spec: SignalSpec, task: Task) -> Signal:
    source = find(spec) if isinstance(spec, str) else spec
    if isinstance(source, Signal):
        signal = source
    elif len(inspect.signature(source).parameters) == _MEASURE_ARGUMENTS:
        signal = Signal(source.__name__, source)
    else:
        signal = source(task)
    require(isinstance(signal, Signal), f"{spec} must return a trace_analysis.Signal.")
    return signal


def _configured(signal: Signal, changes: Mapping[str, Any]) -> Signal:
    if not changes:
        return signal
    require(
        dataclasses.is_dataclass(signal.settings), f"The signal {signal.name!r} has no settings."
    )
    defaults = {
        f.name: getattr(signal.settings, f.name) for f in dataclasses.fields(signal.settings)
    }
    for name in changes.keys() - defaults.keys():
        raise unknown(f"{signal.name} setting", name, defaults)
    parsed = {k: parse_like(defaults[k], f"{signal.name}.{k}", v) for k, v in changes.items()}
    return dataclasses.replace(signal, settings=dataclasses.replace(signal.settings, **parsed))


def resolve(
    specs: Sequence[SignalSpec], task: Task, settings: Mapping[str, Any]
) -> tuple[list[Signal], dict[str, str]]:
    """The signals with `settings` (`signal.field` to value) applied, and why any are skipped."""
    signals, skipped, sources = {}, {}, dict[str, SignalSpec]()
    for spec in specs:
        try:
            signal = _build(spec, task)
        except Unavailable as reason:
            skipped[spec if isinstance(spec, str) else getattr(spec, "__name__", "")] = str(reason)
            continue
        prefix = f"{signal.name}."
        own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
        require(
            sources.setdefault(signal.name, spec) == spec,
            f"Two of the signals are named {signal.name!r}. Rename one.",
        )
        signals[signal.name] = _configured(signal, own)
    return list(signals.values()), skipped


def check_settings(settings: Mapping[str, Any], signals: Sequence[Signal], task: Task) -> None:
    """Also those of built-in signals that are not measured now, since a run remembers them."""
    known = [*BUILT_IN, *(signal.name for signal in signals)]
    for key in settings:
        require("." in key, f"The setting {key!r} must read signal.field, as in curvature.k.")
        if key.partition(".")[0] not in known:
            raise unknown("signal", key.partition(".")[0], known)
    named = {key.partition(".")[0] for key in settings} - {signal.name for signal in signals}
    resolve(sorted(named), task, settings)
