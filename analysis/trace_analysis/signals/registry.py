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

BUILT_IN = tuple(
    module.name for module in pkgutil.iter_modules(built_in.__path__) if module.name[0] != "_"
)
DEFAULT = ("performance", "curvature", "dimension", "probes", "weights")
SECOND_ORDER = ("curvature", "curvature_detail", "density", "sharpness")  # use Hessian products
# Released programs may have signals of their own by these names.
_OPEN_NAMES = ("heads", "refined_coefficient", "tokens", "weights")
_MEASURE_ARGUMENTS = 5


def is_ours(signal: Signal) -> bool:
    """Whether it is built in. A user's may bear the name of one that a later release added."""
    module = getattr(signal.measure, "__module__", None)
    return signal.name in BUILT_IN and module == f"{built_in.__name__}.{signal.name}"


def find(spec: str) -> Callable[..., Any]:
    if ":" in spec:
        return import_function(spec)
    if spec not in BUILT_IN:
        raise unknown("signal", spec, BUILT_IN)
    return getattr(importlib.import_module(f"{built_in.__name__}.{spec}"), spec)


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
    require(
        spec in BUILT_IN or signal.name in _OPEN_NAMES or signal.name not in BUILT_IN,
        f"A built-in signal is named {signal.name!r}. Rename yours.",
    )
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
